"""ResNet-18, DistilBERT and LoRA on distilgpt2 as KerasHub builds them, on pretrained weights.

Dropout is off, so that every contestant's loss can be compared.
"""

import keras
import keras_hub
import workloads
from workloads import LENGTH, PRESETS, RANK, SIDE


def build(network):
    model, new = {"resnet18": _resnet, "distilbert": _distilbert, "lora": _lora}[network](
        f"hf://{PRESETS[network]}"
    )
    for weight, value in zip(new, workloads.first_weights([w.shape for w in new]), strict=True):
        weight.assign(value)
    return model


def _with_head(inputs, features):
    head = keras.layers.Dense(10)
    return keras.Model(inputs, head(features)), head.weights


def _through(backbone):
    tokens = keras.Input((LENGTH,), dtype="int32")
    return tokens, backbone({"token_ids": tokens, "padding_mask": keras.ops.ones_like(tokens)})


def _resnet(preset):
    images = keras.Input((SIDE, SIDE, 3))
    features = keras_hub.models.Backbone.from_preset(preset)(images)
    return _with_head(images, keras.layers.GlobalAveragePooling2D()(features))


def _distilbert(preset):
    tokens, states = _through(keras_hub.models.Backbone.from_preset(preset, dropout=0.0))
    return _with_head(tokens, states[:, 0])


def _lora(preset):
    backbone = keras_hub.models.Backbone.from_preset(preset, dropout=0.0)
    backbone.enable_lora(RANK)
    for weight in backbone.trainable_weights:
        weight.trainable = "lora_kernel" in weight.name
    tokens, states = _through(backbone)
    model = keras.Model(tokens, backbone.token_embedding(states, reverse=True))
    return model, [weight for weight in model.trainable_weights if weight.name.endswith("_a")]
