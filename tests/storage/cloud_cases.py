"""Runs under TensorFlow's own gs:// client. Each line of input is a command to run and answer."""

import contextlib
import io
import json
import sys

from dist_train.cli.main import main

for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        code = main(["dist-train", *json.loads(line)])
    print(json.dumps([code, said.getvalue()]), flush=True)
