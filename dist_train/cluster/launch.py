"""A launch: what to run and where, and the folder in which it is recorded."""

import contextlib
import dataclasses
import hashlib
import os
import re
import time
from typing import Any, Self

from dist_train.errors import UsageError
from dist_train.host import console, secrets
from dist_train.settings import check_settings, setting
from dist_train.storage import files, migrate, records
from dist_train.storage.workdir import is_locked

TARGETS = ("local", "ssh", "slurm", "kubernetes", "tpu")
_REMOTE = TARGETS[1:]
_RESIZABLE = TARGETS[:3]
# The targets that each flag means something to. Flags that are not listed serve all.
_SCOPE = {
    ("local",): ("gpu_count",),
    ("ssh",): ("hosts", "ssh_config"),
    ("slurm",): ("partition", "time", "workers_per_host"),
    ("kubernetes",): (
        *("image", "volume", "mount", "namespace", "context", "secret"),
        *("service_account", "run_as_user", "limits", "network_policy"),
        *("label", "node_selector", "toleration", "tpu_chips"),
    ),
    ("tpu",): (
        "zone",
        "project",
        "accelerator_type",
        "runtime_version",
        "spot",
        "queued",
        "keep",
        "preflight",
        "queue_timeout",
        "idle_minutes",
    ),
    ("slurm", "kubernetes"): ("gpus_per_worker", "cpus_per_worker", "memory"),
    ("slurm", "tpu"): ("option",),
    ("local", "ssh", "slurm", "tpu"): ("env", "on_exit"),
    ("ssh", "slurm", "kubernetes"): ("port",),
    _REMOTE: ("code", "include", "requirements", "python", "install"),
}


def _repeated(help: str) -> Any:
    return dataclasses.field(default=(), metadata={"help": help})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `dist-train launch`."""

    on: str = setting("local", "Where to run", words=TARGETS)
    workers: int | str | None = setting(
        None,
        "Worker processes, or MIN:MAX for as many as can be had. Unset: 1, or one for each host",
        int,
        most=4096,
        or_text=True,
        pattern=r"[1-9]\d{0,3}:[1-9]\d{0,3}",
    )
    gpu_count: int | None = setting(
        None, "local: wait for this many GPUs that no launch holds", int
    )
    on_exit: str | None = setting(None, "A shell command to run when the launch ends", str)
    detach: bool = setting(False, "Supervise in the background", bool)
    dry_run: bool = setting(False, "Print what would be run, and contact nothing", bool)
    name: str | None = setting(
        None,
        "The job's or TPU's name. Unset: made from the workdir",
        str,
        pattern="[a-z]([-a-z0-9]{0,48}[a-z0-9])?",
    )
    max_restarts: int = setting(
        5, "Restarts in a row that get no further. Preemptions are free", int, least=0
    )
    backoff: float = setting(
        1.0, "Seconds before the first restart; it doubles up to 20", float, least=0
    )
    hang_timeout: float = setting(
        45.0, "Seconds after which a frozen worker or a stuck update is hung", float
    )
    stall_timeout: float = setting(
        3600.0, "Seconds in our loop without any progress that do too", float
    )
    grace: int = setting(120, "Seconds that a stopping run has to save", int)
    env: tuple[str, ...] = _repeated(
        "The name of an environment variable to pass on, never recorded"
    )

    code: str = setting(".", "The folder to send to the workers", str)
    include: tuple[str, ...] = _repeated(
        "More files in --code to send, as a pattern such as *.yaml"
    )
    requirements: str | None = setting(
        None, "More packages. Unset: requirements.txt in --code", str
    )
    install: bool | str = setting(
        "auto",
        "Install the pinned packages there; auto does for ssh, tpu and --requirements",
        bool,
        words=("auto",),
    )
    python: str | None = setting(None, "The interpreter there", str)
    port: int | None = setting(None, "The workers' first port. Unset: a random one", int)
    gpus_per_worker: int | None = setting(None, "slurm, kubernetes: GPUs to ask for", int)
    cpus_per_worker: int | None = setting(None, "slurm, kubernetes: cores to ask for", int)
    memory: str | None = setting(
        None, "slurm, kubernetes: memory per host, as in 32G", str, pattern=r"[\d.]+\w*"
    )
    option: tuple[str, ...] = _repeated(
        "slurm, tpu: another flag for sbatch or for gcloud's create"
    )

    hosts: str | None = setting(
        None,
        "ssh: the hosts, with commas; one listed twice gets two workers",
        str,
        pattern=r"\w[^\s,]*(,\w[^\s,]*)*",
    )
    ssh_config: str | None = setting(None, "ssh: a config file in place of your own", str)

    partition: str | None = setting(None, "slurm: the partition", str)
    time: str | None = setting(
        None, "slurm: the time limit, after which the job is queued again", str
    )
    workers_per_host: int = setting(1, "slurm: workers that share a node", int)

    image: str | None = setting(None, "kubernetes: an image made from launch/Dockerfile", str)
    volume: str | None = setting(None, "kubernetes: a ReadWriteMany claim for the workdir", str)
    mount: str = setting("/mnt/shared", "kubernetes: where the volume appears", str, pattern="/.*")
    namespace: str | None = setting(None, "kubernetes: the namespace", str)
    context: str | None = setting(None, "kubernetes: kubectl's context", str)
    service_account: str | None = setting(None, "kubernetes: the pods' service account", str)
    run_as_user: int | None = setting(
        None,
        "kubernetes: a user id, with the security context that restricted namespaces need",
        int,
    )
    limits: bool = setting(False, "kubernetes: make the cores and memory limits too", bool)
    network_policy: bool = setting(True, "kubernetes: let only the job's pods reach its pods", bool)
    secret: tuple[str, ...] = _repeated("kubernetes: a Secret to take environment variables from")
    label: tuple[str, ...] = _repeated("kubernetes: KEY=VALUE for the Job and its pods")
    node_selector: tuple[str, ...] = _repeated("kubernetes: KEY=VALUE that a pod's node must have")
    toleration: tuple[str, ...] = _repeated(
        "kubernetes: a taint to accept, as KEY[=VALUE][:EFFECT]"
    )
    tpu_chips: int | None = setting(None, "kubernetes: the chips of a one-host TPU to ask for", int)

    zone: str | None = setting(None, "tpu: the zone, or several with commas to try in turn", str)
    project: str | None = setting(None, "tpu: the project. Unset: gcloud's", str)
    accelerator_type: str | None = setting(
        None, "tpu: what to create, as in v5litepod-8, or a list to try", str
    )
    runtime_version: str | None = setting(None, "tpu: the software version to create it with", str)
    spot: bool = setting(False, "tpu: create a spot TPU", bool)
    queued: bool = setting(False, "tpu: ask through a queued resource", bool)
    keep: bool = setting(False, "tpu: do not delete it at the end", bool)
    idle_minutes: int = setting(
        30, "tpu: it deletes itself after this long with no run; 0: never", int, least=0
    )
    preflight: bool = setting(True, "tpu: check the task here before making a TPU", bool)
    queue_timeout: float | None = setting(
        None, "tpu: seconds to wait for capacity. Unset: no limit", float
    )

    def __post_init__(self) -> None:
        check_settings(self)
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for targets, names in _SCOPE.items():
            for name in names:
                if self.on not in targets and (getattr(self, name) or None) != (
                    defaults[name] or None
                ):
                    raise UsageError(f"--{name} is for --on={' or '.join(targets)}, not {self.on}.")
        if isinstance(self.workers, str):
            least, most = map(int, self.workers.split(":"))
            if least > most:
                raise UsageError(f"--workers={self.workers} takes the smaller number first.")
            self.check_resizable()
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise UsageError(
                    "--env takes a name alone, so that no value is recorded. Export the value."
                )

    @property
    def installs(self) -> bool:
        if self.install == "auto":
            return self.on in ("ssh", "tpu") or bool(self.requirements)
        return bool(self.install)

    def check_resizable(self) -> None:
        if self.on not in _RESIZABLE:
            raise UsageError(
                f"Only a launch on {', '.join(_RESIZABLE)} changes its number of workers. On "
                f"{self.on}, stop the run and launch it again at the new size."
            )

    def require(self, *names: str) -> None:
        if missing := [f"--{name}" for name in names if not getattr(self, name)]:
            raise UsageError(f"--on={self.on} needs {' and '.join(missing)}.")


def default_name(workdir: str) -> str:
    stem = re.sub("[^a-z0-9]+", "-", workdir.rpartition("/")[2].lower())[:24].strip("-")
    return f"dt-{stem}-{hashlib.sha256(workdir.encode()).hexdigest()[:8]}".replace("--", "-")


def _state_folder(name: str) -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "dist_train", name)


def _private_home(workdir: str) -> str:
    return os.path.join(_state_folder("launches"), default_name(workdir))


def launched_workdirs() -> list[str]:
    """Returns the workdirs that this user has launched into from this machine."""
    folder = _state_folder("workdirs")
    names = (name for name in files.listdir(folder) if not name.endswith(".partial"))
    return sorted(os.fsdecode(files.read(os.path.join(folder, name))) for name in names)


@dataclasses.dataclass(frozen=True)
class Launch:
    """One `dist-train launch`.

    Attributes:
        arguments: What follows `dist-train` on each worker.
        gpus: The cards to divide among the workers of a host, if not all.
        home: The folder on this machine with the record, the supervisor's state and the logs.
        folder: Where `dist-train launch` was run.
        began: When, in seconds since 1970. It also tells this launch from others.
    """

    settings: Settings
    arguments: list[str]
    workdir: str
    gpus: str | None
    home: str
    folder: str
    began: float = 0.0

    @classmethod
    def new(cls, settings: Settings, arguments: list[str], workdir: str, gpus: str | None) -> Self:
        visible = settings.on in ("local", "slurm") and not files.is_remote(workdir)
        home = os.path.join(workdir, "launch") if visible else _private_home(workdir)
        return cls(settings, arguments, workdir, gpus, home, os.getcwd(), time.time())

    @classmethod
    def load(cls, home: str) -> Self:
        stored = migrate.check(files.read_json(os.path.join(home, "launch.json")), home)
        del stored["format"]
        stored |= {"settings": Settings(**stored["settings"]), "home": home}
        return cls(**stored)

    @classmethod
    def find(cls, workdir: str) -> Self | None:
        """Returns the last launch into `workdir` that this machine knows of."""
        workdir = files.absolute(workdir)
        homes = [os.path.join(workdir, "launch"), _private_home(workdir)]
        records = {home: os.path.join(home, "launch.json") for home in homes}
        made = {
            home: os.path.getmtime(path) for home, path in records.items() if os.path.exists(path)
        }
        return cls.load(max(made, key=made.__getitem__)) if made else None

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.home, name)

    def command(self, *flags: str) -> list[str]:
        """Returns `arguments` with `flags` added, before any script."""
        at = self.arguments.index("--") if "--" in self.arguments else len(self.arguments)
        return [*self.arguments[:at], *flags, *self.arguments[at:]]

    @property
    def source(self) -> str | None:
        """Returns the file of the script or of the task, if the command names one."""
        if "--" in self.arguments:
            words = self.arguments[self.arguments.index("--") + 1 :][:2]
            if self.arguments[0] == "run":
                return words[0]
            return next((word[2:] for word in words if word.startswith("./")), None)
        tasks = (each.removeprefix("--task=") for each in self.arguments if each[:7] == "--task=")
        source = next(tasks, "").rpartition(":")[0]
        return source if source.endswith(".py") else None

    @property
    def name(self) -> str:
        return self.settings.name or default_name(self.workdir)

    @property
    def workers(self) -> int:
        """Returns the size of the group, or the upper end of its range."""
        listed = self.settings.hosts.count(",") + 1 if self.settings.hosts else 1
        return int(str(self.settings.workers or listed).rpartition(":")[2])

    @property
    def is_elastic(self) -> bool:
        return isinstance(self.settings.workers, str)

    @property
    def size_asked_for(self) -> int | None:
        """Returns the size that `dist-train resize` has last asked for."""
        size: int | None = files.read_json(self / "size.json")
        return size

    def ask_for_size(self, size: int | None) -> None:
        files.write_json(self / "size.json", size)

    def sizes(self) -> range:
        """Returns the numbers of workers that the group may have now."""
        most = self.size_asked_for or self.workers
        least = int(str(self.settings.workers).partition(":")[0]) if self.is_elastic else most
        return range(min(least, most), most + 1)

    @property
    def has_network_policy(self) -> bool:
        return self.settings.network_policy and self.workers > 1

    @property
    def is_supervised(self) -> bool:
        return is_locked(self / "lock")

    def with_settings(self, **changes: Any) -> Self:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def record(self) -> dict[str, Any]:
        return {"format": migrate.FORMAT, **dataclasses.asdict(self)}

    def store(self) -> None:
        os.makedirs(self / "logs", exist_ok=True)
        files.write_json(self / "launch.json", self.record())
        for name in ("stop", "state.json", "size.json", "events.jsonl"):
            files.remove(self / name)
        with contextlib.suppress(OSError):  # Only `dist-train ls` would miss it.
            files.makedirs(folder := _state_folder("workdirs"))
            files.write(os.path.join(folder, default_name(self.workdir)), os.fsencode(self.workdir))

    def announce(self, text: str) -> None:
        """Says what has happened to the group, and keeps that for `dist-train serve`."""
        console.say(text)
        with contextlib.suppress(OSError):
            event = {"time": time.time(), "text": secrets.redacted(text)}
            files.append(self / "events.jsonl", records.as_line(event))

    def events(self) -> list[tuple[float, str]]:
        lines = (
            records.parse(line, "time", "text") for line in records.lines_of(self / "events.jsonl")
        )
        return [(event["time"], event["text"]) for event in lines if event]

    def state(self) -> dict[str, Any]:
        return files.read_json(self / "state.json") or {}

    def update_state(self, **fields: object) -> None:
        """Records facts about the supervisor. A full disk must not keep it from cleaning up."""
        with contextlib.suppress(OSError):
            files.write_json(self / "state.json", self.state() | fields, durable=False)
