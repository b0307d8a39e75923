"""What is sent to other machines, and what a dry run shows."""

import io
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest
from processes import ROOT

from dist_train.cluster import bootstrap, bundle
from dist_train.cluster.launch import Launch, Settings
from dist_train.errors import UsageError


def launch(on="ssh", **settings):
    return Launch.new(Settings(on=on, **settings), ["train"], "/runs/a", None)


def sent(**settings):
    packed = bundle.Bundle.pack(launch(**settings))
    assert bundle.Bundle.pack(launch(**settings)).digest == packed.digest
    with tarfile.open(fileobj=io.BytesIO(packed.content)) as tar:
        names = tar.getnames()
    assert "lib/dist_train/recipes/uci_digits/digits.csv.gz" in names
    return [name.removeprefix("code/") for name in names if name.startswith("code/")]


def test_a_bundle_has_sources_and_what_is_tracked_or_asked_for(project, capsys):
    secrets = "id_rsa", "kaggle.json", "client_secret_1.json", "credentials.yaml", "secrets/db.py"
    others = "runs/a/run.json", "env/pyvenv.cfg", "env/x.py", "ignored.py", "conf/a.yaml", "my.txt"
    for name in (*secrets, *others, "pkg/model.py", "conf/.hidden.yaml"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    assert sent() == ["ignored.py", "pkg/model.py", "tasks.py"]
    assert "Not sent: client_secret_1.json, conf/a.yaml, " in capsys.readouterr().err
    (project / ".gitignore").write_text("ignored.py")
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "add", "my.txt", ".env", *secrets], check=True)
    assert sent() == ["my.txt", "pkg/model.py", "tasks.py"]
    assert sent(include=("conf/", "kaggle.*"))[:3] == ["conf/a.yaml", "kaggle.json", "my.txt"]
    with pytest.raises(UsageError, match=r"--include=\*\.csv matches no file"):
        sent(include=("*.csv",))


def test_requirements_are_pinned_and_the_users_win(project, monkeypatch):
    monkeypatch.setattr(bundle, "_EXTRAS", ("search",))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    expected = {re.split("[<>=]", line)[0].lower() for line in declared} | {"optuna"}
    (project / "requirements.txt").write_bytes(
        b"\xef\xbb\xbfNumPy==2.0.0\r\ntensorflow==2.21.0\r\n"
    )
    lines = bundle.requirements(launch()).splitlines()
    assert sorted(line.split("==")[0].lower() for line in lines) == sorted(expected)
    assert all("==" in line for line in lines) and "NumPy==2.0.0" in lines
    on_tpu = bundle.requirements(launch("tpu"))
    assert "libtpu==0.0.14" in on_tpu and "tensorflow==" not in on_tpu
    (project / "requirements.txt").write_text(
        "thing @ https://me:hunter2@example.invalid/thing.whl"
    )
    with pytest.raises(UsageError, match="password"):
        bundle.requirements(launch())


@pytest.mark.extras
def test_a_tpu_gets_kerashub_with_the_keras_that_it_imports_on(project):
    lines = bundle.requirements(launch("tpu")).splitlines()
    assert {"keras==3.15.1", "keras-hub==0.32.0", "tensorflow-tpu==2.20.0"} <= set(lines)
    assert "keras==3.16.0" not in lines and "tensorflow-text==2.20.*" in lines


@pytest.mark.parametrize(
    ("listed", "last"),
    [
        ("tensorflow==2.22.0", "tensorflow[and-cuda]"),
        ("tensorflow-tpu==2.20.0\nkeras-hub", "tensorflow-tpu==2.20.0"),
    ],
)
def test_each_machine_ends_with_the_tensorflow_for_its_devices(listed, last, tmp_path, monkeypatch):
    commands = []

    def run(*command, folder):
        commands.append(command)
        if "venv" in command:
            os.makedirs(f"{command[-1]}/lib/python3/site-packages/tensorflow-2.20.0.dist-info")

    (tmp_path / "requirements.txt").write_text(listed)
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(bootstrap, "run", run)
    bootstrap.environment_for(str(tmp_path))
    assert "install" in commands[-1] and commands[-1][-1] == last


def test_the_bootstrap_installs_requirements_once(tmp_path, project, monkeypatch):
    with zipfile.ZipFile(project / "marker-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("marker.py", "import importlib.util as u; print(u.find_spec('dist_train'))")
        wheel.writestr(
            "marker-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: marker\nVersion: 1\n"
        )
        wheel.writestr(
            "marker-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        wheel.writestr("marker-1.dist-info/RECORD", "")
    (project / "requirements.txt").write_text("--no-index\n./marker-1-py3-none-any.whl")
    monkeypatch.setattr(bundle, "installed", list)
    packed = bundle.Bundle.pack(launch())
    options = {
        "shell": True,
        "check": True,
        "cwd": tmp_path,
        "env": {"PATH": os.defpath, "HOME": str(tmp_path)},
    }
    for _ in range(2):
        subprocess.run(packed.install_command(sys.executable), input=packed.content, **options)
    ran = subprocess.run(
        packed.run_command(sys.executable, "marker"), capture_output=True, text=True, **options
    )
    assert f"{packed.folder}/lib/dist_train" in ran.stdout
    assert os.listdir(tmp_path / ".cache/dist_train/bundles") == [packed.digest]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("gpu_host", "TF_CONFIG="),
        ("ssh", "StrictHostKeyChecking=yes"),
        ("slurm", "--signal=B:USR1@"),
        ("kubernetes", "kind: Job"),
        ("tpu", "queued-resources create"),
    ],
)
def test_each_example_has_a_dry_run_that_needs_no_client_and_shows_no_secret(
    project, cli, monkeypatch, target, expected
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TOKEN", "hunter2")
    secret = ["--env=TOKEN"] * (target != "kubernetes")
    workdir = {"kubernetes": "/mnt/shared/a", "tpu": "gs://bucket/a"}.get(target, project / "run")
    train = "train", f"--flagfile={ROOT}/launch/train.flags", f"--workdir={workdir}"
    output = cli(
        "launch", f"--flagfile={ROOT}/launch/{target}.flags", "--dry_run", *secret, "--", *train
    )
    assert expected in output and "hunter2" not in output
    assert sorted(os.listdir(project)) == [".env", "tasks.py"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--on=ssh"], "needs --hosts"),
        (["--on=ssh", "--hosts=-oProxyCommand=x"], "not valid"),
        (["--zone=a"], "is for --on=tpu"),
        (["--env=TOKEN=hunter2"], "a name alone"),
        (
            ["--on=ssh", "--hosts=a", "--code=..", "--workers=1", "--requirements=none.txt"],
            "does not exist",
        ),
    ],
)
def test_launch_mistakes_are_named(project, cli, flags, message):
    output = cli(
        "launch",
        "--dry_run",
        *flags,
        "--",
        "train",
        "--task=tasks.py:small",
        f"--workdir={project}/a",
        code=2,
    )
    assert message in output and "hunter2" not in output
