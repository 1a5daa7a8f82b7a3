"""The entry point: signals, the standard streams, and the exit status."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO

from codebrim_tools.cli.arguments import validate_report_paths
from codebrim_tools.cli.parser import build_parser
from codebrim_tools.storage.output_directory import format_output_path
from codebrim_tools.system.errors import CodebrimError


class _TerminationSignal(BaseException):
    """SIGTERM or SIGHUP as an exception, so that temporary files and child processes are cleaned up."""


def _raise_termination(signal_number: int, _frame: object) -> None:
    raise _TerminationSignal(signal_number)


class _ConsoleStream:
    """A standard stream that discards output once its reader has exited (`| head`), so the command finishes."""

    def __init__(self, stream: TextIO, description: str) -> None:
        self._stream, self._description = stream, description

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise CodebrimError(f"{self._description}: cannot be written: {error.strerror}") from error
        return len(text)


def _run_command(argv: Sequence[str] | None) -> int:
    try:
        arguments = build_parser().parse_args(argv)
        from codebrim_tools.cli.log_handler import install_log_handler

        install_log_handler()
        validate_report_paths(arguments)
        return arguments.handler(arguments)
    except (CodebrimError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{format_output_path(error.filename2 or error.filename)}: {error.strerror}"
        print("error:", " ".join(message.splitlines()), file=sys.stderr)
        return 2
    except (KeyboardInterrupt, _TerminationSignal) as interruption:
        signal_number = interruption.args[0] if interruption.args else signal.SIGINT
        print(f"Stopped by {signal.Signals(signal_number).name}.", file=sys.stderr)
        return 128 + signal_number


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 for success, 1 for unreadable files or errors in `check`, 2 for invalid input."""
    gc.set_threshold(200_000)  # labels are many small acyclic objects; frequent scans take 10% of the run time
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:  # not under nohup
            signal.signal(getattr(signal, name), _raise_termination)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    stdout: Any = _ConsoleStream(sys.stdout, "standard output")
    stderr: Any = _ConsoleStream(sys.stderr, "standard error")
    with redirect_stdout(stdout), redirect_stderr(stderr):
        return _run_command(argv)
