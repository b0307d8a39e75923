"""The levels at which a run can train. docs/keras.md says what each one means."""

import enum
import re

from dist_train.errors import UsageError
from dist_train.inspection import blame


class Level(enum.StrEnum):
    """From the best to the last resort. A workdir records the value."""

    CUT = "cut"
    GATHERED = "gathered"
    UNCUT = "uncut"
    KERAS = "keras"


class Uncuttable(UsageError):
    """Cutting a batch would change the result, and gathering its outputs would not help.

    Args:
        cause: A clause, such as "the layer lstm is stateful".
        edit: What would let the batch be cut, as a sentence.
        line: Of the user's code, as `file:line`. Otherwise it is the line that started the run.
    """

    def __init__(self, cause: str, edit: str, line: str | None = None) -> None:
        line = line or blame.of_caller()
        self.cause, self.edit = cause + (f" ({line})" if line else ""), edit
        super().__init__(f"A batch cannot be cut, since {self.cause}. {edit}.")


def summary(error: BaseException) -> str:
    """Returns an error's kind and the start of its message, on one line."""
    # A graph's error begins with the stack that made the op, and Keras sets its cause in bold.
    text = re.sub(r"(?s).*\n\n(?=.*\[\[\{\{node)|\x1b\[\d*m", "", str(error))
    text = " ".join(text.split())
    return f"{type(error).__name__}: {text[:200]}".rstrip(".")
