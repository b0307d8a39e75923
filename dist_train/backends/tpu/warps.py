"""Computes ImageProjectiveTransformV3, which has no XLA kernel, from coordinates and gathers.

Keras's `RandomRotation`, `RandomZoom`, `RandomTranslation` and `RandomShear` use that op. Each step
here is that of TensorFlow's kernel, in core/kernels/image/image_ops.h.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from dist_train.compat.patching import wrapped


def as_gathers(is_wanted: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Makes the block trace `warp` in the op's place, wherever `is_wanted` says so."""

    def choose(
        original: Callable[..., tf.Tensor], name: str | None = None, **arguments: tf.Tensor
    ) -> tf.Tensor:
        if not is_wanted():
            return original(name=name, **arguments)
        with tf.name_scope(name or "warp"):
            return warp(**arguments)

    return wrapped(tf.raw_ops, "ImageProjectiveTransformV3", choose)


def warp(
    images: tf.Tensor,
    transforms: tf.Tensor,
    output_shape: tf.Tensor,
    fill_value: tf.Tensor | float,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> tf.Tensor:
    """Returns what the op does. Its gradient is the op's too: the inverse warp of the errors."""
    images, fill = tf.convert_to_tensor(images), tf.convert_to_tensor(fill_value, tf.float32)
    transforms = tf.stop_gradient(tf.convert_to_tensor(transforms, tf.float32))
    size, fill = tf.convert_to_tensor(output_shape, tf.int32), tf.stop_gradient(fill)

    def with_gradient(given: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def backward(errors: tf.Tensor) -> tf.Tensor:
            own_size = tf.shape(given)[1:3]
            return warp(errors, _inverse(transforms), own_size, 0.0, interpolation, fill_mode)

        pixels = tf.stop_gradient(given)
        return _sampled(pixels, transforms, size, fill, interpolation, fill_mode), backward

    if not images.dtype.is_floating:
        return with_gradient(images)[0]
    return tf.custom_gradient(with_gradient)(images)


def _sampled(
    images: tf.Tensor,
    transforms: tf.Tensor,
    size: tf.Tensor,
    fill: tf.Tensor,
    interpolation: str,
    fill_mode: str,
) -> tf.Tensor:
    rows, height, width, channels = tf.unstack(tf.shape(images), 4)
    flat, fill = tf.reshape(images, [rows, height * width, channels]), tf.cast(fill, images.dtype)
    x, y, is_finite = _coordinates(tf.broadcast_to(transforms, [rows, 8]), size)
    right, bottom = tf.cast(width, tf.float32), tf.cast(height, tf.float32)
    x, y = _folded(x, right, fill_mode), _folded(y, bottom, fill_mode)

    def read(y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        is_inside = (y >= 0) & (y < bottom) & (x >= 0) & (x < right)
        row, column = (tf.cast(tf.where(is_inside, each, 0.0), tf.int32) for each in (y, x))
        pixels = tf.gather(flat, row * width + column, batch_dims=1)
        return tf.where(is_inside[..., None], pixels, fill)

    if interpolation == "NEAREST":
        values = read(_rounded(y), _rounded(x))
    else:
        blend = _between(y, lambda v: _between(x, lambda u: tf.cast(read(v, u), tf.float32)))
        values = tf.cast(blend, images.dtype)
    return tf.where(is_finite[..., None], values, fill)


def _coordinates(transforms: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the x and y that each pixel is read from, and whether it has any, as [row, y, x]."""
    t = tf.unstack(transforms[:, :, None, None], 8, axis=1)
    y, x = (tf.cast(tf.range(size[axis]), tf.float32) for axis in (0, 1))
    across, down, depth = (t[n] * x + t[n + 1] * y[:, None] for n in (0, 3, 6))
    depth += 1
    return (across + t[2]) / depth, (down + t[5]) / depth, tf.not_equal(depth, 0)


def _folded(at: tf.Tensor, length: tf.Tensor, fill_mode: str) -> tf.Tensor:
    """Moves the coordinates that lie outside an axis to where the fill mode reads them."""
    if fill_mode == "CONSTANT":
        return at
    last, below, above = length - 1, at, at
    if fill_mode == "REFLECT":
        period = 2 * length
        whole = period * tf.floor(tf.abs(at) / period)
        below, above = at + whole, at - whole
        below = tf.where(below < -length, below + period, -below - 1)
        above = tf.where(above >= length, period - above - 1, above)
    elif fill_mode == "WRAP":
        turns = tf.floor(tf.abs(at) / tf.maximum(last, 1))
        below, above = at + length * (turns + 1), at - length * turns
    return tf.clip_by_value(tf.where(at < 0, below, tf.where(at > last, above, at)), 0.0, last)


def _rounded(at: tf.Tensor) -> tf.Tensor:
    """Rounds halves away from zero, where `tf.round` would go to the even number."""
    whole = tf.floor(tf.abs(at))
    return tf.sign(at) * tf.where(tf.abs(at) - whole >= 0.5, whole + 1, whole)


def _between(at: tf.Tensor, read: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Blends what `read` gives at the whole numbers on both sides of `at`."""
    low = tf.floor(at)
    return (low + 1 - at)[..., None] * read(low) + (at - low)[..., None] * read(low + 1)


def _inverse(transforms: tf.Tensor) -> tf.Tensor:
    """Inverts each 3 × 3 matrix, which is given without its last entry of 1."""
    a, b, c, d, e, f, g, h = tf.unstack(transforms, 8, axis=1)
    adjugate = [e - f * h, c * h - b, b * f - c * e, f * g - d, a - c * g, c * d - a * f]
    adjugate += [d * h - e * g, b * g - a * h]
    return tf.stack(adjugate, 1) / (a * e - b * d)[:, None]
