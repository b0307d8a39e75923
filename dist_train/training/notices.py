"""Tells the user, once each, what a run does that costs time or that they might not expect."""

from dist_train.engine.program import Program
from dist_train.host import console, secrets


class Notices:
    """Shows notices on the chief's console, and holds them for the workdir.

    Attributes:
        unrecorded: Those that have been shown, and are not in the workdir yet.
    """

    def __init__(self, is_chief: bool, quiet: bool) -> None:
        self.unrecorded: list[str] = []
        self._is_chief, self._quiet = is_chief, quiet
        self._shown: set[str] = set()

    def warn(self, text: str) -> None:
        if self._is_new(f"warning: {text}"):
            console.warn(text)

    def note(self, text: str) -> None:
        if self._is_new(text) and not self._quiet:
            console.say(text)

    def of_program(self, program: Program) -> None:
        if program.fallback:
            self.warn(program.fallback)
        while program.notes:
            self.note(program.notes.pop(0))

    def _is_new(self, text: str) -> bool:
        if not self._is_chief or text in self._shown:
            return False
        self._shown.add(text)
        self.unrecorded.append(secrets.redacted(text))
        return True
