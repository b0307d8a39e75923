"""Hands a child process's work to a fork of a server that has imported TensorFlow and Keras.

The process that was started stays behind as a proxy, so its parent needs no change. The fork gets
the proxy's arguments, environment, folder and standard streams. The proxy passes signals on to the
fork, and ends as the fork does. SIGKILL for either ends both, and a stopped fork stops the proxy.
Only SIGSTOP and SIGCONT have to be sent to the fork itself. fork_server.py is the other end.

A process starts cold, as a user's would, unless a server has everything that can influence the
imports in common with it.
"""

import hashlib
import importlib.machinery
import json
import os
import resource
import signal
import socket
import sys
import threading

FOLDER = "TESTS_FORK_SERVERS"  # Names the folder of the servers' sockets. Empty: start cold.
# There is a server for each of these hash seeds, so that processes can still order sets unalike.
HASH_SEEDS = "0", "1"

_COMMANDS = "train", "run", "eval", "predict", "export", "sweep", "check", "selftest"
_IMPORTED = "tensorflow", "keras", "numpy", "libtpu"
# These variables, and those that start with these prefixes, have no influence on the imports.
_READ_LATER = {
    *("PATH", "PWD", "PYTHONHASHSEED", "PYTHONPATH", "PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST"),
    *("TF_CONFIG", "TF_FORCE_GPU_ALLOW_GROWTH", "TFDS_DATA_DIR"),
    *("ACT", "KILL_AT", "NOTE_FILE", "TOKEN"),
}
_PREFIXES_READ_LATER = "DIST_TRAIN_", "TESTS_", "XDG_"
_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1}


def fingerprint(environment, path):
    """Digests whatever a fork cannot take over from its proxy once the imports have run."""
    variables = {
        name: value
        for name, value in environment.items()
        if name not in _READ_LATER and not name.startswith(_PREFIXES_READ_LATER)
    }
    specs = [importlib.machinery.PathFinder.find_spec(name, path) for name in _IMPORTED]
    facts = [
        sorted(variables.items()),
        [spec and spec.origin for spec in specs],
        [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "user")],
        [resource.getrlimit(kind) for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE)],
        [sys.executable, os.getuid(), sorted(os.sched_getaffinity(0))],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def hand_over_if_possible():
    """Returns if this process has to start cold. Otherwise it ends when its fork has ended."""
    if not os.environ.get(FOLDER) or not _imports_tensorflow(sys.orig_argv[1:]):
        return
    path = [os.getcwd(), *sys.path]  # Python has yet to add the current folder, as `-m` asks.
    name = f"{fingerprint(os.environ, path)}-{os.environ.get('PYTHONHASHSEED', HASH_SEEDS[-1])}"
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(os.path.join(os.environ[FOLDER], name))
        except (FileNotFoundError, ConnectionRefusedError):
            return
        _end_with(_stand_in_for_fork(server, path))


def _imports_tensorflow(arguments):
    """Returns whether the arguments are those of a command that works with a model."""
    match arguments:
        case ["-m", "dist_train", "run", *_]:  # Without a hash seed, it first restarts itself.
            return "PYTHONHASHSEED" in os.environ
        case ["-m", "dist_train", command, *_]:
            return command in _COMMANDS
    return arguments[:2] == ["-m", "dist_train.sweeps.trial"]


def _stand_in_for_fork(server, path):
    """Asks for a fork and passes signals on to it. Returns its exit code, or minus its signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    request = {
        "proxy": os.getpid(),
        "arguments": sys.orig_argv,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "path": path,
        "umask": os.umask(0),
        "ignored": [n for n in _FORWARDED if signal.getsignal(n) == signal.SIG_IGN],
    }
    socket.send_fds(server, [b"\0"], [0, 1, 2])
    server.sendall(json.dumps(request).encode() + b"\n")
    answers = server.makefile()
    threading.Thread(target=_forward_signals, args=[int(answers.readline())], daemon=True).start()
    return int(answers.readline())


def _forward_signals(pid):
    while True:
        number = signal.sigwait(_FORWARDED)
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            return


def _end_with(code):
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)
