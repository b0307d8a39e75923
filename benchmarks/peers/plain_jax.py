"""`cnn` and `transformer` in plain JAX on one device, with each update as one program."""

import functools

import jax
import workloads
from jax import numpy as jnp


def _convolve(x, kernel, bias):
    layout = "NHWC", "HWIO", "NHWC"
    x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
    window = 1, 2, 2, 1
    return jax.lax.reduce_window(
        jax.nn.relu(x + bias), -jnp.inf, jax.lax.max, window, window, "VALID"
    )


def _normalise(x, gain, shift):
    return jax.nn.standardize(x, epsilon=1e-3) * gain + shift


def _block(x, gain, shift, query, key, value, out, gain_2, shift_2, up, up_bias, down, down_bias):
    normal = _normalise(x, gain, shift)
    heads = [jnp.einsum("btw,whd->bthd", normal, weight) for weight in (query, key, value)]
    x += jnp.einsum("bthd,hdw->btw", jax.nn.dot_product_attention(*heads, is_causal=True), out)
    return x + jax.nn.relu(_normalise(x, gain_2, shift_2) @ up + up_bias) @ down + down_bias


def _loss(name, weights, x, y):
    if name == "cnn":
        x = _convolve(_convolve(x, *weights[:2]), *weights[2:4]).reshape(len(x), -1)
        x = jax.nn.relu(x @ weights[4] + weights[5])
    else:
        x = weights[0][x]
        for first in range(1, len(weights) - 2, 12):
            x = _block(x, *weights[first : first + 12])
    likelihoods = jax.nn.log_softmax(x @ weights[-2] + weights[-1])
    return -jnp.take_along_axis(likelihoods, y[..., None], -1).mean()


def updater(workload, batches):
    weights = jax.device_put(workloads.first_weights(workloads.weight_shapes(workload)))
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros([])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        weights, first, second, count = state

        def add(sums, micro_batch):
            found = jax.value_and_grad(functools.partial(_loss, workload.network))(
                weights, *micro_batch
            )
            return jax.tree.map(lambda s, f: s + f / workload.micro_batches, sums, found), None

        zeros = jnp.zeros([]), jax.tree.map(jnp.zeros_like, weights)
        (loss, gradients), _ = jax.lax.scan(add, zeros, batch)
        count += 1
        rate = workload.learning_rate * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        first = jax.tree.map(lambda m, g: m + 0.1 * (g - m), first, gradients)
        second = jax.tree.map(lambda v, g: v + 0.001 * (g * g - v), second, gradients)
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + workloads.EPSILON), weights, first, second
        )
        return (weights, first, second, count), loss

    def update(number):
        nonlocal state
        state, loss = step(state, batches[number])
        return loss.item

    return update
