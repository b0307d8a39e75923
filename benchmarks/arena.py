"""Starts contestants in their own environments, and times them in turns."""

import contextlib
import json
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import tempfile

HERE = pathlib.Path(__file__).parent
ROUNDS = 9
_CACHE = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
# The arguments of each `pip install`, by environment.
_PACKAGES = {
    # The TensorFlow that `pip install .` gives, with the newest Keras that KerasHub takes. Its
    # backbones do not need tensorflow-text, which would hold TensorFlow back.
    "backbones": [
        ["keras==3.15.1", "--editable", HERE.parent],
        [
            "huggingface_hub",
            "kagglehub",
            "regex",
            "safetensors",
            "sentencepiece",
            "tokenizers==0.23.3",
        ],
        ["--no-deps", "keras-hub==0.32.0"],
    ],
    # The newest versions that Orbit takes.
    "hub": [
        ["tensorflow==2.20.0", "tf-keras==2.20.1", "--editable", f"{HERE.parent}[hub]"],
        ["--no-deps", "tf-models-official==2.20.0"],
    ],
    "jax": [["jax==0.10.2", "keras==3.16.0", "tqdm"]],
    "torch": [["torch==2.13.0", "absl-py", "numpy", "transformers"]],
}


def interpreter(environment):
    if environment is None:
        return sys.executable
    home = _CACHE / "dist_train" / "benchmarks" / environment
    if not (home / "ready").exists():
        print(f"Setting up {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in _PACKAGES[environment]:
            subprocess.run(
                [home / "bin/python", "-m", "pip", "install", "-q", *packages], check=True
            )
        (home / "ready").touch()
    return str(home / "bin/python")


class Contestant:
    """A process that trains when asked, and is idle otherwise."""

    def __init__(self, peer, workload, environment=None, /, **options):
        self.options = options
        self.rounds = []
        variables = os.environ | {
            "KERAS_BACKEND": "jax" if environment == "jax" else "tensorflow",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": str(HERE.parent),  # For the runtime settings.
            "TF_XLA_FLAGS": "--tf_xla_persistent_cache_directory=",  # Every start is cold.
        }
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [interpreter(environment), HERE / "contestant.py", peer, workload, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=variables,
            start_new_session=True,
        )

    def train(self, updates):
        with contextlib.suppress(BrokenPipeError):
            print(updates, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            self._log.seek(0)
            raise RuntimeError(f"{self._process.args[2:]} failed:\n{self._log.read()[-3000:]}")
        self.last = json.loads(answer)
        return self.last

    def time(self, updates):
        self.rounds.append(self.train(updates)["seconds"] / updates)

    @property
    def median(self):
        return statistics.median(self.rounds)

    def close(self):
        with contextlib.suppress(ProcessLookupError):  # Some peers hang in their own teardown.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()


def take_turns(contestants, updates, rounds=ROUNDS):
    """Each round starts with another contestant, so that drift favours none."""
    for index in range(rounds):
        start = index % len(contestants)
        for contestant in contestants[start:] + contestants[:start]:
            contestant.time(updates)
