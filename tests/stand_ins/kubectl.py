"""A kubectl that keeps the applied manifests in a file, and runs nothing."""

import json
import pathlib
import sys

folder = pathlib.Path(__file__).parent
applied = folder / "applied.yaml"
with open(folder / "calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
verb = next(argument for argument in sys.argv[1:] if not argument.startswith("-"))
if verb == "apply":
    applied.write_text(sys.stdin.read())
elif verb == "delete":
    applied.unlink(missing_ok=True)
elif verb == "get" and applied.exists():
    print(json.dumps({"status": {"active": 2}}))
