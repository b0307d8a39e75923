"""A restart finds the programs that the last start compiled."""

import pytest
from helpers import assert_identical
from processes import SMALL, final_tensors, run

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_a_resumed_run_compiles_nothing_and_ends_as_one_without_a_cache(tmp_path):
    flags = "train", SMALL, "--cpu_devices=2", "--jit_compile"
    cached = {"XDG_CACHE_HOME": tmp_path / "my cache"}

    def programs():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "my cache").rglob("*.pb")}

    run(*flags, f"--workdir={tmp_path / 'run'}", "--steps=6", env=cached)
    first = programs()
    assert first
    (next(iter(first)).parent / "cut by a power failure.pb").write_bytes(
        next(iter(first)).read_bytes()[:999]
    )
    run(*flags, f"--workdir={tmp_path / 'run'}", "--steps=10", env=cached)
    assert programs() == first

    (tmp_path / "no folder").touch()
    uncached = {"XDG_CACHE_HOME": tmp_path / "no folder"}
    run(*flags, f"--workdir={tmp_path / 'whole'}", "--steps=10", env=uncached)
    assert_identical(final_tensors(tmp_path / "run"), final_tensors(tmp_path / "whole"))
