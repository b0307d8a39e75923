"""A way to compute a pass faster or in less memory, with the same result."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dist_train.update.context import UpdateContext

Pass = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """engine/rewrites.py lists them, and engine/audit.py compares each with the plain pass.

    Attributes:
        name: Names it in messages. For one that the user asks for, it is the setting's name.
        applies: Whether it is switched on, and is exact and worthwhile for an update.
        wrap: Rewrites the function that runs one micro-batch. Without it, the code that the
            rewrite changes asks `UpdateContext.uses`.
        is_asked_for: Whether the user has switched it on, and may depend on the memory it saves.
        is_essential: Whether the run cannot go on without it, once it has been set up.
    """

    name: str
    applies: "Callable[[UpdateContext], bool]"
    wrap: "Callable[[UpdateContext, Pass], Pass] | None" = None
    is_asked_for: bool = False
    is_essential: bool = False
