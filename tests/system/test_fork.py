"""Each case runs in a new interpreter, since the test process has threads and so never forks."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks on Linux only")
PRELUDE = """
import os, sys, threading
from codebrim_tools.system import fork
fork.count_cores = lambda: 2
parent = os.getpid()
"""


def run_script(script):
    return subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("setup", "task", "expected"),
    [
        ("", "os.getpid() == parent", "False"),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", "os.getpid() == parent", "True"),
        ("sys.modules['openvino'] = os", "os.getpid() == parent", "True"),
        ("", "os.getpid() == parent or os._exit(1)", "True"),
        ("", "os.getpid() == parent or 1 / 0", "True"),
    ],
)
def test_the_parent_runs_the_task_if_it_has_threads_or_the_worker_dies(setup, task, expected):
    result = run_script(f"{setup}\nwith fork.run_in_background(lambda: {task}, True) as get: print(get())")
    assert (result.stdout.strip(), result.stderr) == (expected, "")


def test_the_worker_exits_when_its_parent_is_killed():
    # A surviving worker would keep stdout open, and `run_script` would raise TimeoutExpired.
    assert run_script("with fork.run_in_background(os.getpid, True) as get: get(), os.kill(parent, 9)").returncode == -9
