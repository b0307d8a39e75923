"""The networks of real_models.py in PyTorch, on the same weights. Transformers builds two."""

import huggingface_hub
import safetensors.torch
import torch
import transformers
import workloads
from torch import nn
from torch.nn import functional
from workloads import PRESETS, RANK


def _head(width):
    head = nn.Linear(width, 10)
    kernel, bias = map(torch.from_numpy, workloads.first_weights([(width, 10), (10,)]))
    head.load_state_dict({"weight": kernel.T, "bias": bias})
    return head


def _convolution(before, after, size, stride):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


class _Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1, self.bn1 = _convolution(before, after, 3, after // before)
        self.conv2, self.bn2 = _convolution(after, after, 3, 1)
        shortcut = _convolution(before, after, 1, 2) if after > before else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        inner = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2)
        for number, width in enumerate((64, 128, 256, 512), 1):
            blocks = _Block(max(64, width // 2), width), _Block(width, width)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)
        path = huggingface_hub.hf_hub_download(PRESETS["resnet18"], "model.safetensors")
        self.load_state_dict(safetensors.torch.load_file(path))
        self.fc = _head(512)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x.permute(0, 3, 1, 2))).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class DistilBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(
            PRESETS["distilbert"], dropout=0.0, attention_dropout=0.0
        )
        self.head = _head(self.body.config.dim)

    def forward(self, tokens):
        return self.head(self.body(tokens, attention_mask=tokens != 0).last_hidden_state[:, 0])


class _Adapted(nn.Module):
    """Adapts the queries and the values of each head, as KerasHub does."""

    def __init__(self, projection, downs):
        super().__init__()
        self.projection = projection
        self.downs = nn.ParameterList(map(torch.from_numpy, downs))
        self.ups = nn.ParameterList(torch.zeros(RANK, 64) for _ in downs)

    def forward(self, x):
        query, value = (
            ((x @ down.flatten(1)).unflatten(-1, down.shape[1:]) @ up).flatten(-2)
            for down, up in zip(self.downs, self.ups, strict=True)
        )
        return self.projection(x) + torch.cat([query, torch.zeros_like(query), value], -1)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.AutoModelForCausalLM.from_pretrained(
            PRESETS["lora"], resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
        ).requires_grad_(False)
        blocks = self.body.transformer.h
        downs = workloads.first_weights([(768, 12, RANK)] * 2 * len(blocks))
        for number, block in enumerate(blocks):
            block.attn.c_attn = _Adapted(block.attn.c_attn, downs[2 * number : 2 * number + 2])

    def forward(self, tokens):
        return self.body(tokens, use_cache=False).logits


NETWORKS = {"resnet18": ResNet, "distilbert": DistilBert, "lora": Lora}
