"""ResNet-18, DistilBERT and LoRA on distilgpt2 as KerasHub builds them, on pretrained weights.

Dropout is off, so that every contestant's loss can be compared.
"""

import keras
import keras_hub
import workloads
from workloads import LENGTH, PRESETS, RANK, SIDE


def build(workload):
    make = {"resnet18": _resnet, "distilbert": _distilbert, "lora": _lora}[workload.network]
    model, new = make(f"hf://{PRESETS[workload.network]}", workload)
    for weight, value in zip(new, workloads.first_weights([w.shape for w in new]), strict=True):
        weight.assign(value)
    return model


def _with_head(inputs, features):
    head = keras.layers.Dense(10)
    return keras.Model(inputs, head(features)), head.weights


def _through(backbone, workload):
    tokens = keras.Input((None if workload.is_text else LENGTH,), dtype="int32")
    mask = keras.ops.not_equal(tokens, 0) if workload.is_text else keras.ops.ones_like(tokens)
    return tokens, backbone({"token_ids": tokens, "padding_mask": keras.ops.cast(mask, "int32")})


def _resnet(preset, _):
    images = keras.Input((SIDE, SIDE, 3))
    features = keras_hub.models.Backbone.from_preset(preset)(images)
    return _with_head(images, keras.layers.GlobalAveragePooling2D()(features))


def _distilbert(preset, workload):
    tokens, states = _through(keras_hub.models.Backbone.from_preset(preset, dropout=0.0), workload)
    return _with_head(tokens, states[:, 0])


def _lora(preset, workload):
    backbone = keras_hub.models.Backbone.from_preset(preset, dropout=0.0)
    backbone.enable_lora(RANK)
    for weight in backbone.trainable_weights:
        weight.trainable = "lora_kernel" in weight.name
    tokens, states = _through(backbone, workload)
    model = keras.Model(tokens, backbone.token_embedding(states, reverse=True))
    return model, [weight for weight in model.trainable_weights if weight.name.endswith("_a")]
