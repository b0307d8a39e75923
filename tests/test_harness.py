"""The machinery of the tests themselves. If it failed, other tests would cover less, unnoticed."""

import os
import signal

import psutil
import pytest
from helpers import config, scalar_task, trained
from processes import COLD, finish, is_alive, result_of, run, start, wait_for, wait_for_pid

DEADLOCKED = """
import ctypes

def test_deadlocked():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)  # PyDLL keeps the GIL.
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""
DESCRIBE = """
import json, os, sys
import numpy as np, psutil
from dist_train.engine import autotune

found = {
    "is_forked": "fork_server.py" in " ".join(psutil.Process().cmdline()),
    "given": [os.getcwd(), os.environ["ACT"], sys.argv[1:]],
    "is_short": autotune._is_too_short(None, 1),
}
print("RESULT", json.dumps(found))
sys.exit(7)
"""
WAIT = "import os, time\nwith open('pid', 'w') as f: f.write(str(os.getpid()))\ntime.sleep(600)"


def test_a_deadlock_in_native_code_ends_the_process(tmp_path):
    (tmp_path / "test_stuck.py").write_text(DEADLOCKED)
    output = run("-p", "deadline", "--timeout=1", program=["-m", "pytest"], cwd=tmp_path, code=1)
    assert "line 7 in test_deadlocked" in output


@pytest.mark.core
def test_a_run_gets_a_long_runs_graph_unless_the_test_asks_for_a_short_one(request):
    def pipelines_and_rewrites():
        engine = trained(scalar_task([1, 2]), config(batch_size=2)).engine
        return not engine.pipeline.is_brief, not engine.tuned.is_too_short

    assert pipelines_and_rewrites() == (True, True)
    request.getfixturevalue("short_run")
    assert pipelines_and_rewrites() == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "is_forked"), [({}, True), (COLD, False), ({"TF_ENABLE_ONEDNN_OPTS": 0}, False)]
)
def test_a_child_is_forked_unless_its_imports_could_differ(tmp_path, variables, is_forked):
    (tmp_path / "script.py").write_text(DESCRIBE)
    output = run("run", "--", "script.py", "a b", cwd=tmp_path, env={"ACT": 5, **variables}, code=7)
    given = [str(tmp_path), "5", ["a b"]]
    assert result_of(output) == {"is_forked": is_forked, "given": given, "is_short": False}


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["proxy", "fork"])
def test_a_fork_and_its_proxy_stop_and_die_together(tmp_path, victim):
    (tmp_path / "script.py").write_text(WAIT)
    proxy = start("run", "--", "script.py", cwd=tmp_path)
    fork = wait_for_pid(tmp_path / "pid")
    assert fork != proxy.pid
    os.kill(fork, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(proxy.pid).status() == psutil.STATUS_STOPPED, 30)
    os.kill({"proxy": proxy.pid, "fork": fork}[victim], signal.SIGKILL)
    finish(proxy, -signal.SIGKILL)
    wait_for(lambda: not is_alive(fork), 30)
