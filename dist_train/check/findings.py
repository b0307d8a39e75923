"""What a check has found, printed as it goes."""


class Findings:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self.lines: list[str] = []

    def ok(self, topic: str, text: str) -> None:
        self._show("ok", topic, text)

    def note(self, topic: str, text: str) -> None:
        """Worth knowing, but no reason to fail."""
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
        self._print(f"{verdict:6}{topic:12}{text}")

    def _print(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
