"""Task files and their neighbours, and parameters as people type them."""

import pathlib
import sys

from dist_train.task import loading, params


def test_each_task_gets_its_own_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    for name, imports in (
        ("a", "import own_settings"),
        ("b", "import own_settings"),
        ("c", "from . import own_settings"),
    ):
        (folder := tmp_path / name).mkdir()
        (folder / "own_settings.py").write_text(f"NAME = {name!r}")
        (folder / "own_task.py").write_text(f"{imports}\ndef f(): return own_settings.NAME")
        function = loading.load(f"{folder}/own_task.py:f")
        assert function() == name
        assert loading.reference(function) == f"{folder}/own_task.py:f"
    (folder / "colorsys.py").write_text("NAME = 'mine'")
    (folder / "shadows.py").write_text("import colorsys\ndef f(): return colorsys.NAME")
    assert loading.load(f"{folder}/shadows.py:f")() == "mine"
    del sys.modules["colorsys"]


def test_paths_switches_and_a_trailing_comma():
    def task(data: pathlib.Path = pathlib.Path("a"), bn: bool = True):
        pass

    assert params.parse(task, "data", "~/d") == pathlib.Path.home() / "d"
    assert params.complete(task, params.revive(params.encode({"data": pathlib.Path("b")})))[
        "data"
    ] == pathlib.Path("b")
    assert params.parse(task, "bn", "no") is False
    assert params.split("1,2,") == ["1", "2"]
