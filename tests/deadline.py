"""A pytest plugin that ends the process when a test has outlived its timeout.

pytest-timeout fails a test from a signal handler, and Python runs no handler while its main thread
is deadlocked inside TensorFlow. faulthandler's watchdog needs neither that thread nor the GIL. It
prints every thread's stack and exits, and xdist then reports the test and starts another process.
"""

import faulthandler
import os

import pytest

_GRACE = 1.1  # The ordinary timeout comes first, since it lets the test's fixtures clean up.
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # While a test runs, pytest captures descriptor 2.


def pytest_timeout_set_timer(item, settings):
    stderr = item.config.stash[_STDERR]
    faulthandler.dump_traceback_later(_GRACE * settings.timeout, exit=True, file=stderr)


def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()
