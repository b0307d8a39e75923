"""A server that imports TensorFlow and Keras once, and forks for each of the tests' children.

The server never runs an op, so TensorFlow's runtime starts in each fork, with that fork's devices.
It does not import dist_train. fork_client.py is the other end, and says which processes are served.
"""

import contextlib
import gc
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

import fork_client

_KEPT_ENVIRONMENTS = 2


class Servers:
    """The servers of one pytest process. They end when this object closes, or the process dies."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="forks-")
        self._running = {}  # By fingerprint. The one that was used last comes last.

    def serve(self, environment):
        """Makes sure that there are servers for `environment`, and returns their folder."""
        name = fork_client.fingerprint(environment, sys.path)
        self._running[name] = self._running.pop(name, None) or [
            self._start(f"{name}-{seed}", environment | {"PYTHONHASHSEED": seed})
            for seed in fork_client.HASH_SEEDS
        ]
        if len(self._running) > _KEPT_ENVIRONMENTS:
            self._stop(next(iter(self._running)))
        return self._folder.name

    def close(self):
        for name in list(self._running):
            self._stop(name)
        self._folder.cleanup()

    def _start(self, name, environment):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(os.path.join(self._folder.name, name))
            listener.listen()
            return subprocess.Popen(
                [sys.executable, __file__, str(listener.fileno())],
                env=environment,
                cwd=self._folder.name,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )

    def _stop(self, name):
        for seed, server in zip(fork_client.HASH_SEEDS, self._running.pop(name), strict=True):
            os.unlink(os.path.join(self._folder.name, f"{name}-{seed}"))
            server.communicate()


def _accept_and_fork(listener):
    """Serves until the standard input closes. Returns a proxy's connection, in a child process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while 0 not in select.select([0, listener], [], [])[0]:
        if "keras" not in sys.modules:  # A server that nobody asks costs nothing.
            import keras  # noqa: F401
            import tensorflow  # noqa: F401

            gc.freeze()
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _watch(pid, proxy, connection):
    """Ties the fork `pid` and its proxy together, until either has ended."""

    def kill_when_the_proxy_is_gone():
        with contextlib.suppress(OSError):
            connection.recv(1)
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)

    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % pid)
    killer = threading.Thread(target=kill_when_the_proxy_is_gone)
    killer.start()
    with contextlib.suppress(OSError):  # The proxy has been killed.
        while True:
            _, status = os.waitpid(pid, os.WUNTRACED | os.WCONTINUED)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                break
            os.kill(proxy, signal.SIGSTOP if os.WIFSTOPPED(status) else signal.SIGCONT)
        os.kill(proxy, signal.SIGCONT)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    killer.join()


def _take_over(request, streams):
    """Makes this process what the proxy would have been after Python's start."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["environment"])
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    sys.path[:], sys.orig_argv = request["path"], request["arguments"]
    sys.argv = sys.orig_argv[2:]
    sys.path_importer_cache.clear()
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()  # Python seeds its own `random` anew after a fork.

    is_unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    for number, name in enumerate(("stdout", "stderr"), 1):
        stream = io.TextIOWrapper(
            open(number, "wb", 0 if is_unbuffered else -1, closefd=False),  # noqa: SIM115
            errors=getattr(sys, name).errors,
            line_buffering=name == "stderr" or os.isatty(number),
            write_through=is_unbuffered,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def main():
    connection = _accept_and_fork(socket.socket(fileno=int(sys.argv[1])))
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        _watch(pid, request["proxy"], connection)
        os._exit(0)
    connection.close()
    _take_over(request, streams)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
