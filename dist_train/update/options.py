"""The settings that an update depends on."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """A few fields of `Config`, which describes them.

    Attributes:
        pack_bytes: The size up to which tensors share one buffer in a collective.
        scales_loss: Whether the precision is `mixed_float16`.
    """

    jit_compile: bool | str
    max_nonfinite: int
    recompute: bool | str
    reduce_dtype: str
    pack_bytes: int
    scales_loss: bool
