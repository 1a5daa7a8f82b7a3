"""`review` without a file: starting and stopping the server."""

import logging
import socket
import sqlite3
import sys
import threading
import time
import webbrowser
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from waitress import create_server, wasyncore

from codebrim_tools.commands.survey_outputs import ReviewResult
from codebrim_tools.server.access import AccessGuard
from codebrim_tools.server.jobs import SurveyJobs
from codebrim_tools.server.routes import create_application
from codebrim_tools.server.session import ReviewSession
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.output_directory import DirectoryLockedError
from codebrim_tools.survey.opening import open_store
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger

_HOST = "127.0.0.1"
_DEFAULT_PORTS = range(20_000, 30_000)
_PUBLISH_INTERVAL_SECONDS = 2
_SWITCH_INTERVAL_SECONDS = 0.0005  # a request waits this long for the GIL, each time, while tables are written


class RunningServer(NamedTuple):
    url: str
    launch_url: str  # valid once
    jobs: SurveyJobs


def _listen(port: int | None, survey_id: str) -> socket.socket:
    """A survey has its own default port: a browser keeps unsaved decisions and the position for each port."""
    if port is None:
        with suppress(OSError):
            return socket.create_server((_HOST, _DEFAULT_PORTS[zlib.crc32(survey_id.encode()) % len(_DEFAULT_PORTS)]))
    try:
        return socket.create_server((_HOST, port or 0))
    except (OSError, OverflowError) as error:
        raise CodebrimError(f"--port {port}: is in use or not available; give another, or leave it out") from error


def _read_survey_id(directory: Path) -> str:
    with open_store(directory) as store:  # also migrates the survey
        return str(store.get_setting("id"))


@contextmanager
def start_server(
    directory: Path, previous: Path | None = None, port: int | None = None, author: str | None = None
) -> Iterator[RunningServer]:
    """Serve the survey in background threads. The caller runs `jobs.update_tables`."""
    survey_id = _read_survey_id(directory)
    if previous:
        if previous.resolve() == directory.resolve():
            raise CodebrimError(f"--previous {previous}: is the survey itself; name the earlier survey's directory")
        _read_survey_id(previous)
    session = ReviewSession(directory.resolve(), author)
    jobs = SurveyJobs(session.reader, previous)
    guard = AccessGuard(create_application(session, jobs, ReviewSession(previous.resolve()) if previous else None))
    channels: dict[int, Any] = {}
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a queue of tiles is no fault
    server = create_server(guard, channels, sockets=[_listen(port, survey_id)], threads=8)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        origin = f"http://{_HOST}:{server.effective_port}"
        yield RunningServer(f"{origin}/{guard.token}/", f"{origin}/{guard.launch_token}", jobs)
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))
        thread.join()


def _update_tables_forever(jobs: SurveyJobs) -> None:
    """It pauses for at least as long as it works, so a large survey's tables take at most half a core."""
    previous_message = ""
    while True:
        start_time, message = time.monotonic(), ""
        try:
            with suppress(DirectoryLockedError):  # another command is at work
                jobs.update_tables()
        except (CodebrimError, OSError, sqlite3.Error) as error:
            if (message := str(error)) != previous_message:
                logger.warning("The tables are not up to date: %s", message)
        previous_message = message
        time.sleep(max(_PUBLISH_INTERVAL_SECONDS, time.monotonic() - start_time))


def serve_review(
    survey: PathLike,
    *,
    previous: PathLike | None = None,
    port: int | None = None,
    author: str | None = None,
    open_browser: bool = True,
    on_start: Callable[[str], object] | None = None,
) -> ReviewResult:
    """Serve the review application for the directory `survey` until Ctrl+C, and then update every derived file.

    `on_start` is called with the page's URL, which contains its access token. `previous` is an earlier survey.
    """
    switch_interval = sys.getswitchinterval()
    with start_server(Path(survey), Path(previous) if previous else None, port, author) as server:
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        try:
            if on_start:
                on_start(server.url)
            if open_browser:  # in a thread, since some browsers block the call
                threading.Thread(target=webbrowser.open, args=[server.launch_url], daemon=True).start()
            _update_tables_forever(server.jobs)
        except KeyboardInterrupt:
            logger.info("Every decision is saved. Updating the derived files.")
        finally:
            sys.setswitchinterval(switch_interval)
            server.jobs.update_tables()  # also if the terminal is closed
    return server.jobs.publish_all()
