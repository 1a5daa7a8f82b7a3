"""`codebrim review` as a process that is killed, and started again."""

import http.client
import json
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from builders import read_csv_rows
from playwright.sync_api import expect
from review_driver import get_button, press_keys, read_items, read_stored_survey, send_request, wait_until_saved

from codebrim_tools import api


@contextmanager
def start_process(directory):
    command = [sys.executable, "-m", "codebrim_tools", "review", directory, "--no-browser"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def test_no_confirmed_decision_is_lost(directory):
    rng, keys, confirmed_keys = random.Random(0), (f"drawn {index}" for index in count()), set()
    record = read_stored_survey(directory).record
    decision = {"image": record.photos[0].name, "digest": record.photos[0].digest, "status": "accepted", "time": 1}
    decision |= {"xyxy": [0, 0, 9, 9], "labels": ["Spallation"]}
    for _ in range(4):
        with start_process(directory) as (process, url), suppress(OSError, http.client.HTTPException):
            for index, key in enumerate(keys):
                if send_request(f"{url}api/review", {"survey": record.id, "decisions": {key: decision}})[0] == 200:
                    confirmed_keys.add(key)
                if index == 1:
                    threading.Timer(rng.uniform(0, 0.1), process.kill).start()
    assert len(confirmed_keys) >= 8
    assert confirmed_keys <= {item.id for item in read_items(directory).values()}


def test_page_keeps_decisions_while_the_server_is_gone(tmp_path, directory, open_page):
    with start_process(directory) as (_, first_url):
        page = open_page(first_url)
        press_keys(page, "a")
        wait_until_saved(page)
    press_keys(page, "x", "4")
    expect(page.get_by_role("alert")).to_contain_text("The server is not running. 2 unsaved changes")
    with page.expect_download() as download:
        get_button(page, "Download changes").click()
    download.value.save_as(tmp_path / "rescued.json")

    with start_process(directory) as (process, url):
        expect(page.get_by_role("alert")).to_contain_text("The server was restarted")
        wait_until_saved(open_page(url, beside=page))
        process.send_signal(signal.SIGINT)
        assert ("holds 3 decisions" in process.stdout.read(), process.wait()) == (True, 0)
    rows = [(row["status"], row["condition_state"]) for row in read_csv_rows(directory)]
    assert rows == [("accepted", ""), ("accepted", "4"), ("open", ""), ("open", "")]
    stored = json.loads((directory / "review.json").read_text())
    api.review(directory, tmp_path / "rescued.json")
    assert json.loads((directory / "review.json").read_text()) == stored
