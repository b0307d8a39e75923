"""What the recipes on pretrained weights share."""

import os
from typing import Any

from dist_train.errors import UsageError

ON_PRETRAINED = ("lora", "pretrained_classifier")


def from_preset(kind: str, preset: str, **options: int | str) -> Any:
    """Loads a KerasHub task of the class named `kind` from a preset."""
    try:
        import keras_hub
    except ImportError as error:
        raise UsageError(
            f'This recipe needs KerasHub ({error}). Run `pip install ".[hub]"` in the clone.'
        ) from None
    preset = os.path.expanduser(preset)
    if preset.startswith((".", os.sep)) and not os.path.isdir(preset):
        raise UsageError(f"preset={preset} is no folder. Name one, or a preset of KerasHub's.")
    return getattr(keras_hub.models, kind).from_preset(preset, **options)
