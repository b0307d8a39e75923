"""Transfer learning in eager PyTorch, on the MobileNetV2 of Transformers with channels last."""

import runtime_settings
import torch
import transfer_learning as work
import transformers
import workloads
from torch.nn import functional

_FIRST_TUNED = 34  # The first convolution after Keras's layer 100.


def _networks(workload):
    body = transformers.MobileNetV2Model(transformers.MobileNetV2Config()).requires_grad_(False)
    convolutions = [each for each in body.modules() if isinstance(each, torch.nn.Conv2d)]
    # Keras keeps a depthwise kernel as [height, width, channels, 1].
    orders = [(2, 3, 0, 1) if each.groups > 1 else (2, 3, 1, 0) for each in convolutions]
    shapes = [c.weight.permute(order).shape for c, order in zip(convolutions, orders, strict=True)]
    *kernels, last = map(torch.from_numpy, work.kernels([*map(tuple, shapes), (1280, 2)]))
    for n, (convolution, order) in enumerate(zip(convolutions, orders, strict=True)):
        convolution.weight.permute(order).copy_(kernels[n])
        convolution.requires_grad_(workload.name == "mobilenet-top" and n >= _FIRST_TUNED)
    head = torch.nn.Linear(1280, 2)
    head.load_state_dict({"weight": last.T, "bias": torch.zeros(2)})
    return body.eval().to(memory_format=torch.channels_last), head


def build(workload):
    runtime_settings.apply()
    body, head = _networks(workload)
    trained = [each for each in (*body.parameters(), *head.parameters()) if each.requires_grad]
    optimizer = torch.optim.Adam(trained, work.LEARNING_RATE, eps=workloads.EPSILON, fused=True)
    training, validation = (
        list(zip(*(torch.from_numpy(x).split(workload.batch_size) for x in each), strict=True))
        for each in work.data()
    )

    def loss(x, y):
        return functional.cross_entropy(head(body(x.permute(0, 3, 1, 2)).pooler_output), y.long())

    def train(epochs):
        for _ in range(epochs):
            for batch in training:
                loss(*batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                total = sum(loss(x, y) * len(y) for x, y in validation)
        return total / work.VALIDATED

    return train
