"""A darknet process that never outlives this one."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1


@contextmanager
def run_process(command: list[str], directory: Path, log_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Both streams go straight to the end of `log_path`, so darknet never waits while a checkpoint is scored."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    with log_path.open("ab") as output:
        process = subprocess.Popen(
            command,
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),  # even if this one is killed
        )
    try:
        assert process.stdin
        with suppress(OSError), process.stdin:  # the pipe is broken if darknet has exited already
            process.stdin.write(b"yes\n")  # hank-ai's CPU build asks whether to train
        yield process
    finally:
        if process.poll() is None:
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)  # the group: `darknet` may be a script that starts it
        process.wait()
