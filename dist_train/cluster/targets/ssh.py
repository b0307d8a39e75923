"""Workers on other hosts, through the user's own ssh."""

import concurrent.futures
import os
import shlex
from collections.abc import Sequence

from dist_train.cluster import process
from dist_train.cluster.bundle import Bundle
from dist_train.cluster.targets.base import Target, Unreachable
from dist_train.errors import UsageError
from dist_train.host import console
from dist_train.storage import files

CONNECTION_LOST = 255
_REFUSALS = ("Host key verification failed", "Permission denied", "Could not resolve hostname")


class Ssh(Target):
    _installed = False

    @property
    def _hosts(self) -> list[str]:
        listed = (self.settings.hosts or "").split(",")
        return [host for host in listed for _ in range(self.launch.workers // len(listed))]

    @property
    def _python(self) -> str:
        return self.settings.python or "python3"

    def check(self) -> None:
        self.settings.require("hosts")
        if len(self._hosts) != self.launch.workers:
            raise UsageError("--workers must be a multiple of the number of --hosts.")

    def plan(self) -> str:
        bundle = Bundle.pack(self.launch)
        install = bundle.install_command(self._python)
        lines = [
            shlex.join(self._ssh(host, install)) + " < bundle.tar.gz"
            for host in dict.fromkeys(self._hosts)
        ]
        specs = self.specs(self.addresses([host.rpartition("@")[2] for host in self._hosts]))
        run = bundle.run_command(self._python, process.AGENT)
        return "\n".join(
            lines
            + [self.describe(self._ssh(h, run), s) for h, s in zip(self._hosts, specs, strict=True)]
        )

    def submit(self) -> int | None:
        Bundle.pack(self.launch).store(self.launch)
        return super().submit()

    def start(self) -> list[process.Worker]:
        bundle = Bundle.load(self.launch)
        hosts = list(dict.fromkeys(self._hosts))
        if not self._installed:
            console.say(f"Setting up {', '.join(hosts)}.")
            with concurrent.futures.ThreadPoolExecutor(16) as pool:
                list(pool.map(lambda host: self._install(host, bundle), hosts))
            self._installed = True
        names = {host: self._host_name(host) for host in hosts}
        specs = self.specs(self.addresses([names[host] for host in self._hosts]))
        run = bundle.run_command(self._python, process.AGENT)
        return [
            process.Worker(self._ssh(host, run), spec, self.log(index))
            for index, (host, spec) in enumerate(zip(self._hosts, specs, strict=True))
        ]

    def was_preempted(self, codes: Sequence[int]) -> bool:
        if CONNECTION_LOST in codes:
            console.say("A connection was lost. Waiting until its worker is sure to have ended.")
            self.pause(self.settings.hang_timeout)
        return super().was_preempted(codes)

    def _ssh(self, host: str, *command: str, options: Sequence[str] = ()) -> list[str]:
        config = self.settings.ssh_config
        chosen = (
            ["-F", files.absolute(os.path.join(self.launch.folder, os.path.expanduser(config)))]
            if config
            else []
        )
        # Nobody is there to answer a prompt, so an unknown host key is a refusal.
        fixed = (
            "BatchMode=yes",
            "StrictHostKeyChecking=yes",
            "ConnectTimeout=20",
            "ServerAliveInterval=10",
            "ServerAliveCountMax=3",
        )
        return [
            "ssh",
            *chosen,
            "-T",
            *(f"-o{option}" for option in fixed),
            *options,
            "--",
            host,
            *command,
        ]

    def _host_name(self, host: str) -> str:
        """Resolves an alias in the ssh config to a name that the other workers can use."""
        lines = process.call(self._ssh(host, options=["-G"])).stdout.splitlines()
        return next((line.split()[1] for line in lines if line.startswith("hostname ")), host)

    def _install(self, host: str, bundle: Bundle) -> None:
        done = process.call(
            self._ssh(host, bundle.install_command(self._python)), bundle.content, timeout=3600
        )
        said = done.stderr[-2000:]
        if done.returncode == CONNECTION_LOST and not any(refusal in said for refusal in _REFUSALS):
            raise Unreachable(f"{host} cannot be reached: {said}")
        if done.returncode == CONNECTION_LOST:
            raise UsageError(
                f"ssh to {host} was refused: {said}\nMake `ssh {host}` work with no prompt, "
                "host key included."
            )
        if done.returncode:
            raise UsageError(
                f"Setting up {host} failed: {said}\nCheck --python and --requirements."
            )
