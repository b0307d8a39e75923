"""A bundle: the user's code, this dist_train and the pinned requirements, in one archive."""

import gzip
import hashlib
import importlib.metadata
import io
import os
import re
import shlex
import tarfile

from packaging.requirements import Requirement

from dist_train.cluster import code_files
from dist_train.cluster.launch import Launch
from dist_train.cluster.process import PACKAGE
from dist_train.errors import UsageError
from dist_train.host import console, provenance
from dist_train.storage import files

# A machine that has a GPU adds `gpu` by itself.
_EXTRAS = ("grain", "hub", "mlflow", "s3", "search", "wandb")
_MOST_BYTES = 200 * 2**20


class Bundle:
    """The same files give the same bytes, so `digest` names the content."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.digest = hashlib.sha256(content).hexdigest()[:16]
        self.folder = f".cache/dist_train/bundles/{self.digest}"  # Under the home folder there.

    @classmethod
    def pack(cls, launch: Launch) -> "Bundle":
        code = os.path.join(launch.folder, launch.settings.code)
        if not os.path.isdir(code):
            raise UsageError(f"--code={launch.settings.code} is not a folder.")
        required = requirements(launch) if launch.settings.installs else ""
        # A requirement may be a wheel, or another list of them.
        named = [word for word in required.split() if os.path.isfile(f"{code}/{word}")]
        sent, left = code_files.chosen(code, [*launch.settings.include, *named])
        members = {f"code/{name}": os.path.join(code, name) for name in sent}
        if sum(map(os.path.getsize, members.values())) > _MOST_BYTES:
            raise UsageError(
                f"{os.path.normpath(code)} holds over 200 MB. Point --code at your code alone, "
                "and keep data on storage that the workers share."
            )
        if launch.source and f"code/{launch.source}" not in members:
            raise UsageError(
                f"The file {launch.source} would not be sent. Put it under --code, and name it "
                "with --include if it is hidden or ignored by git."
            )
        if left:
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            console.say(f"Not sent: {', '.join(left[:5])}{more}. --include=PATTERN sends a file.")
        members |= {
            f"lib/dist_train/{name}": os.path.join(PACKAGE, name)
            for name in code_files.visible(PACKAGE)
        }
        members["bootstrap.py"] = os.path.join(PACKAGE, "cluster", "bootstrap.py")

        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            folder = tarfile.TarInfo("code")
            folder.type, folder.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(folder)
            for name, path in sorted(members.items()):
                _add(tar, name, files.read(path), os.access(path, os.X_OK))
            if commit := provenance.commit(code):
                _add(tar, "commit.txt", commit.encode(), False)
            if launch.settings.installs:
                _add(tar, "requirements.txt", required.encode(), False)
        return cls(gzip.compress(archive.getvalue(), mtime=0))

    @classmethod
    def load(cls, launch: Launch) -> "Bundle":
        return cls(files.read(launch / "bundle.tar.gz"))

    def store(self, launch: Launch) -> None:
        """Restarts then run the code as it was launched, whatever is edited meanwhile."""
        files.write(launch / "bundle.tar.gz", self.content)

    def install_command(self, python: str, archive: str = "-") -> str:
        """Returns a shell command that unpacks the bundle once, and sets up its environment."""
        folder, bootstrap = self.folder, shlex.join([python, f"{self.folder}/bootstrap.py"])
        unpack = (
            f"tar -xzmf {archive} -C {folder}.$$ && "
            f"{{ mv -T {folder}.$$ {folder} 2>/dev/null || rm -r {folder}.$$; }}"
        )
        return shlex.join(["sh", "-c", f"mkdir -p {folder}.$$ && {unpack} && exec {bootstrap}"])

    def run_command(self, python: str, module: str) -> str:
        return shlex.join([python, f"{self.folder}/bootstrap.py", module])


def requirements(launch: Launch) -> str:
    """Lists our dependencies at the versions installed here, and the user's requirements.

    Where the user pins one of ours, the user's version wins.
    """
    settings = launch.settings
    path = os.path.join(
        launch.folder, settings.requirements or os.path.join(settings.code, "requirements.txt")
    )
    if settings.requirements and not os.path.isfile(path):
        raise UsageError(f"--requirements={settings.requirements} does not exist.")
    theirs = files.read(path).decode("utf-8-sig").splitlines() if os.path.isfile(path) else []
    if any(re.search(r"://(?!git@|\$\{)[^/\s]+@", line) for line in theirs):
        raise UsageError(
            f"{path} has a password in a URL. Write ${{TOKEN}} there, and set TOKEN on the workers."
        )
    ours = installed()
    if settings.on == "tpu":
        listed = files.read(os.path.join(PACKAGE, "cluster", "requirements-tpu.txt")).decode()
        of_extras = {_project(line) for line in installed(with_core=False)}
        ours = [line for line in ours if _project(line) in of_extras]
        ours += [line for line in listed.splitlines() if _project(line) not in of_extras]
        if "keras-hub" in map(_project, ours + theirs):  # It must match the TPU's TensorFlow.
            ours.append("tensorflow-text==2.20.*")
        theirs = [line for line in theirs if _project(line) != "tensorflow"]
    theirs = [line for line in theirs if _project(line) != "dist-train"]  # The bundle has it.
    named = set(map(_project, theirs))
    return "\n".join([line for line in ours if _project(line) not in named] + theirs) + "\n"


def installed(with_core: bool = True) -> list[str]:
    """Pins dist_train's dependencies, and those of each extra that is installed here."""
    declared = [Requirement(line) for line in importlib.metadata.requires("dist-train") or ()]
    chosen = [each for each in declared if with_core and not each.marker]
    for extra in _EXTRAS:
        of_extra = [
            each for each in declared if each.marker and each.marker.evaluate({"extra": extra})
        ]
        chosen += of_extra if all(_version(each.name) for each in of_extra) else []
    versions = {each.name: _version(each.name) for each in chosen}
    return [f"{name}=={version}" if version else name for name, version in versions.items()]


def _project(line: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", line.strip())[0].lower())


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _add(tar: tarfile.TarFile, name: str, content: bytes, executable: bool) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755 if executable else 0o644
    tar.addfile(entry, io.BytesIO(content))
