"""PyTorch DDP or FSDP2 over gloo: a process and a core per replica, `no_sync`, and fused Adam."""

import contextlib
import multiprocessing
import os
import tempfile

import torch
import workloads
from torch import distributed
from torch.distributed import fsdp
from torch.nn import functional

PROCESSES = workloads.REPLICAS


class Network(torch.nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.name = workload.network
        shapes = workloads.weight_shapes(workload)
        values = list(map(torch.from_numpy, workloads.first_weights(shapes)))
        self.blocks = torch.nn.Sequential()
        for _ in range(workload.blocks if self.name == "transformer" else 0):
            self.blocks.append(Block(values[1:13]))
            del values[1:13]
        self.weights = torch.nn.ParameterList(
            v.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
            if v.ndim == 4
            else v
            for v in values
        )

    def forward(self, x):
        weights = list(self.weights)
        if self.name == "cnn":
            x = x.permute(0, 3, 1, 2)
            for _ in range(2):
                x = functional.max_pool2d(
                    functional.conv2d(x, weights.pop(0), weights.pop(0)).relu(), 2
                )
            x = x.permute(0, 2, 3, 1).flatten(1)
        elif self.name == "embedding":
            x = functional.embedding(x, weights.pop(0)).flatten(1)
        elif self.name == "transformer":
            x = self.blocks(functional.embedding(x, weights.pop(0)))
        while len(weights) > 2:
            x = functional.linear(x, weights.pop(0).T, weights.pop(0)).relu()
        return functional.linear(x, weights[0].T, weights[1])


class Block(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.weights = torch.nn.ParameterList(values)

    def forward(self, x):
        return self._block(x, *self.weights)

    def _block(
        self, x, gain, shift, query, key, value, out, gain_2, shift_2, up, up_bias, down, down_bias
    ):
        normal = functional.layer_norm(x, x.shape[-1:], gain, shift, 1e-3)
        heads = [
            (normal @ w.flatten(1)).unflatten(-1, w.shape[1:]).transpose(1, 2)
            for w in (query, key, value)
        ]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ out.flatten(0, 1)
        normal = functional.layer_norm(x, x.shape[-1:], gain_2, shift_2, 1e-3)
        return x + functional.linear(
            functional.linear(normal, up.T, up_bias).relu(), down.T, down_bias
        )


def _network(workload):
    if not workload.is_real:
        return Network(workload)
    from peers.torch_real_models import NETWORKS

    return NETWORKS[workload.network]()


def _sharded(network):
    mesh = distributed.init_device_mesh("cpu", (PROCESSES,))
    for module in (*network.blocks, network):
        fsdp.fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    return network


def _replica(workload, rank, meeting, jit=False, bucket=None, sharded=False, sorts=False):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, os.cpu_count() // PROCESSES))
    distributed.init_process_group("gloo", f"file://{meeting}", world_size=PROCESSES, rank=rank)
    network = _network(workload).train()
    if sharded:
        model = _sharded(network)
    else:
        model = torch.nn.parallel.DistributedDataParallel(
            network, gradient_as_bucket_view=True, bucket_cap_mb=bucket
        )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained, workload.learning_rate, eps=workloads.EPSILON, fused=True)

    def score(x, y, weights=None):
        with torch.autocast("cpu", torch.bfloat16, enabled=workload.precision != "float32"):
            if not workload.classifies:
                return functional.mse_loss(model(x), y)
            logits, labels = model(x).flatten(0, -2), y.flatten().long()
            if weights is None:
                return functional.cross_entropy(logits, labels)
            return (
                functional.cross_entropy(logits, labels, reduction="none")
                @ weights.flatten()
                / len(x)
            )

    score = torch.compile(score) if jit else score
    shares = [list(map(torch.from_numpy, each)) for each in workload.shares(sorts)[rank::PROCESSES]]
    done = 0

    def train(updates):
        nonlocal done
        total = torch.zeros([])
        for _ in range(updates * workload.micro_batches):
            share = shares[done % len(shares)]
            done += 1
            last = done % workload.micro_batches == 0
            with contextlib.nullcontext() if last else model.no_sync():
                loss = score(*share)
                (loss / workload.micro_batches).backward()
            total += loss.detach()
            if last:
                optimizer.step()
                optimizer.zero_grad()
        distributed.all_reduce(total)
        return total / (updates * workload.micro_batches * PROCESSES)

    return train


def _follow(workload, rank, meeting, options, orders):
    train = _replica(workload, rank, meeting, **options)
    with contextlib.suppress(EOFError):
        while True:
            train(orders.recv())


def build(workload, our_settings=True, **options):
    import runtime_settings

    if our_settings:  # Not required of a peer outside TensorFlow, but they make this one faster.
        runtime_settings.apply()
    meeting = os.path.join(tempfile.mkdtemp(), "meeting")
    pipes = []
    for rank in range(1, PROCESSES):
        theirs, ours = multiprocessing.Pipe(duplex=False)
        multiprocessing.get_context("fork").Process(
            target=_follow, args=(workload, rank, meeting, options, theirs), daemon=True
        ).start()
        pipes.append(ours)
    own = _replica(workload, 0, meeting, **options)

    def train(updates):
        for pipe in pipes:
            pipe.send(updates)
        return own(updates)

    return train
