"""What a check has found, printed as it goes."""

from dist_train.host import secrets


class Findings:
    def __init__(self, topic_width: int = 11) -> None:
        self._topic_width = topic_width
        self.faults: list[str] = []
        self.lines: list[str] = []

    def ok(self, topic: str, text: str) -> None:
        self._show("ok", topic, text)

    def note(self, topic: str, text: str) -> None:
        """Prints a finding that is worth knowing, and does not fail the check."""
        self._show("note", topic, text)

    def fault(self, topic: str, text: str) -> None:
        self.faults.append(topic)
        self._show("FAULT", topic, text)

    def conclude(self) -> "Findings":
        self._print(
            f"Failed: {', '.join(dict.fromkeys(self.faults))}." if self.faults else "Passed."
        )
        return self

    def _show(self, verdict: str, topic: str, text: str) -> None:
        self._print(secrets.redacted(f"{verdict:6}{topic:{self._topic_width}} {text}"))

    def _print(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
