"""Tells the user, once each, what a run does differently from what they might expect."""

from dist_train.engine.engine import Engine
from dist_train.host import console
from dist_train.model import layers


class Notices:
    """Shows notices on the chief's console, and holds them for the workdir.

    Attributes:
        unrecorded: Those that have been shown, and are not in the workdir yet.
    """

    def __init__(self, is_chief: bool, quiet: bool) -> None:
        self.unrecorded: list[str] = []
        self._is_chief, self._quiet = is_chief, quiet
        self._shown: set[str] = set()
        self._facts: dict[str, object] = {}

    def warn(self, text: str) -> None:
        if self._is_new(f"warning: {text}"):
            console.warn(text)

    def note(self, text: str) -> None:
        if self._is_new(text) and not self._quiet:
            console.say(text)

    def of_task(self, engine: Engine) -> None:
        self.remember(engine)
        for text in engine.built.warnings:
            self.warn(text)
        for text in engine.built.notes:
            self.note(text)

    def remember(self, engine: Engine) -> None:
        """Call it before the user's code runs, and `compare` after."""
        self._facts = layers.traced_facts(engine.built.task, bool(engine.train_loop))

    def compare(self, engine: Engine) -> None:
        """Warns of changes that the compiled loop cannot see."""
        now = layers.traced_facts(engine.built.task, True)
        if changed := [name for name, old in self._facts.items() if now.get(name) != old]:
            self.warn(
                f"{', '.join(changed[:3])}{' and more' * (len(changed) > 3)} changed, but training "
                "was compiled with the old values and goes on with them. Make the change a "
                "parameter of the task and call runner.rebuild(), or keep a number in a variable"
            )

    def _is_new(self, text: str) -> bool:
        is_new = self._is_chief and text not in self._shown
        self._shown.add(text)
        self.unrecorded += [text] * is_new
        return is_new
