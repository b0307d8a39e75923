"""What runs on each host of a pod slice: TensorFlow's server, which owns that host's chips.

Google's pod runtimes stop at TensorFlow 2.18, and a server must match the process that drives
it. So each host runs `start_grpc_tpu_worker` from the tensorflow-tpu package that we install.
The arguments are the addresses of the slice's hosts, which alone may reach it.
"""

import os
import signal
import socket
import sys

from dist_train import runtime
from dist_train.host import worker_port

PORT = 8470


def main() -> None:
    with socket.socket() as probe:
        taken = probe.connect_ex(("127.0.0.1", PORT)) == 0
    if taken:
        print(
            f"A server has port {PORT} already. It is used, and left as open as it is.", flush=True
        )
        signal.pause()
    worker_port.close_to_strangers(PORT, sys.argv[1:])
    runtime.prepare_for_tpu("local")
    beside = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    os.execvpe("start_grpc_tpu_worker", ["start_grpc_tpu_worker"], os.environ | {"PATH": beside})


if __name__ == "__main__":
    main()
