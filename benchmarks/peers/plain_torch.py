"""A workload in eager PyTorch on one device, with fused Adam."""

import torch
import workloads

from peers.torch_ddp import Network


def updater(workload, stacked):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high")  # TensorFloat-32 on a GPU, as in the others.
    model = Network(workload).to(device)
    optimizer = torch.optim.Adam(
        model.parameters(), workload.learning_rate, eps=workloads.EPSILON, fused=True
    )
    inputs, labels = (torch.from_numpy(array).to(device) for array in stacked)

    def update(number):
        total = 0
        for x, y in zip(inputs[number], labels[number].long(), strict=True):
            loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
            (loss / workload.micro_batches).backward()
            total += loss.detach() / workload.micro_batches
        optimizer.step()
        optimizer.zero_grad()
        return total.item

    return update
