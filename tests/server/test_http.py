"""The server without a browser: who is refused, what is served, and invalid input."""

import io
import json
import shutil
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
from builders import read_csv_rows, write_text
from PIL import Image
from review_driver import read_items, read_stored_survey, send_request

from codebrim_tools import api
from codebrim_tools.server.serving import start_server

DECK = {"number": "12", "name": "Deck", "material": "RC", "quantity": 20, "unit": "m2"}


def build_review(directory, **values):
    survey = read_stored_survey(directory)
    image, item = survey.items_by_number[2]
    decision = {"image": image.name, "digest": image.digest, "status": "rejected", "time": 1}
    decisions = {item.id: decision | {"xyxy": item.xyxy, "labels": item.labels} | values}
    return {"format": 1, "survey": survey.record.id, "decisions": decisions}


def send_command(server, command_type, **fields):
    status, content = send_request(f"{server.url}api/command", {"type": command_type} | fields)
    return status, json.loads(content)


def test_request_without_the_token_or_with_a_foreign_header_is_refused(server, directory):
    address, review = urlsplit(server.url), build_review(directory)
    origin = f"http://{address.netloc}"
    assert address.hostname == "127.0.0.1"
    for root, headers in (
        (f"{origin}/", {}),
        (f"{server.url[:-2]}/", {}),
        (f"{origin}/%C3%A9/", {}),
        (server.url, {"Host": f"foreign.invalid:{address.port}"}),
        (server.url, {"Origin": "http://foreign.invalid"}),
        (server.url, {"Origin": f"{origin}0"}),
        (server.url, {"Origin": "null"}),
    ):
        requests = (root, None), (f"{root}api/index", None), (f"{root}api/review", review)
        assert [send_request(url, body, **headers)[0] for url, body in requests] == [403] * 3
    assert read_items(directory)[2].status == "open"
    assert send_request(f"{server.url}api/review", review, Origin=origin)[0] == 200
    assert [send_request(server.launch_url)[0] for _ in range(2)] == [200, 403]


def test_only_the_surveys_images_are_served(server, directory):
    image = read_stored_survey(directory).record.photos[0]
    root = f"{server.url}images/{image.digest}"
    tile = np.asarray(Image.open(io.BytesIO(send_request(f"{root}/512,300,1024,500/512,200.jpg")[1])), int)
    original = np.asarray(Image.open(directory.with_name("photos") / image.name))[300:500, 512:1024]
    assert np.abs(tile - original).mean() < 1 and tile[99:101].max() < 50  # the crack of 2 pixels is sharp
    write_text(directory / "pictures/notes.jpg", "private")
    paths = ["pictures/notes.jpg", "pictures/..%2Fsurvey.sqlite", "0,0,1201,900/9,9.jpg", "0,0,9,9/9999,9.jpg"]
    urls = [f"{root}/{path}" for path in paths] + [f"{server.url}survey.sqlite", f"{server.url}images/0/preview.jpg"]
    assert [send_request(url)[0] for url in urls] == [404] * 6

    other = read_stored_survey(directory).record.photos[1]
    shutil.rmtree(directory.with_name("photos"))
    status, message = send_request(f"{server.url}images/{other.digest}/0,0,9,9/9,9.jpg")
    assert (status, b"the original has moved" in message) == (400, True)
    assert send_request(f"{server.url}images/{other.digest}/preview.jpg")[0] == 200


def test_invalid_decisions_change_nothing(server, directory):
    for values in (
        {"xyxy": [0, 0, 5000, 9]},
        {"labels": []},
        {"status": "fine"},
        {"shape": {"kind": "polygon", "points": [[110, 90], [120, 100]]}},
        {"shape": {"kind": "line", "points": [[0, 0], [1e9, 0]]}},
        {"conflicts": [{"field": "geometry", "version": {"time": 1}}]},
    ):
        assert send_request(f"{server.url}api/review", build_review(directory, **values))[0] == 400, values
    assert send_request(f"{server.url}api/review", build_review(directory) | {"survey": "another"})[0] == 400
    assert send_command(server, "Merge", numbers=[1, 99])[0] == 400
    assert read_stored_survey(directory).review.decisions == {}


def test_other_commands_run_meanwhile_and_tables_follow_after_a_restart(directory):
    with start_server(directory, port=0) as server:
        index = json.loads(send_request(f"{server.url}api/index")[1])
        api.assess_findings(directory, [3], state=2)
        changes = json.loads(send_request(f"{server.url}api/changes/{index['revision']}")[1])
        assert [decision["condition"] for decision in changes["review"]["decisions"].values()] == [2]
        api.remove_images(directory, "pier.jpg")
        assert json.loads(send_request(f"{server.url}api/changes/0")[1])["layout"] != index["layout"]
        send_request(f"{server.url}api/review", build_review(directory))
    with start_server(directory, port=0) as server:
        server.jobs.update_tables()
    assert [row["finding"] for row in read_csv_rows(directory, "rejected.csv")] == ["2"]


def test_renamed_element_keeps_its_images_and_findings(server, directory):
    send_command(server, "SaveElement", id=None, cells=DECK)
    assert "exists already" in send_command(server, "SaveElement", id=None, cells=DECK)[1]
    send_command(server, "AssignImages", names=["pier.jpg"], element="12 Deck")
    api.assess_findings(directory, [5], element="12")
    assert send_command(server, "SaveElement", id="12 Deck", cells=DECK | {"name": "Slab"})[0] == 200
    assessment = api.write_condition_report(directory).assessment
    assert (assessment.image_elements, assessment.defects[-1].element.id) == ({"pier.jpg": "12 Slab"}, "12 Slab")
    assert "finding 5 belongs to" in send_command(server, "SaveElement", id="12 Slab", cells=None)[1]


@pytest.mark.parametrize("case", ["port", "previous", "file", "directory"])
def test_usage_errors(case, directory, run_failing_command):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        arguments, expected = {
            "port": ([directory, "--port", occupied.getsockname()[1]], "is in use"),
            "previous": ([directory, "--previous", directory], "is the survey itself"),
            "file": ([directory, "review.json", "--author", "Ben"], "apply to the served application"),
            "directory": ([directory.parent], "is not the --out"),
        }[case]
        assert expected in run_failing_command("review", *arguments, "--no-browser")


def test_files_that_are_not_this_surveys_review_change_nothing(tmp_path, directory, run_failing_command):
    previous_contents = [(directory / name).read_bytes() for name in ("findings.csv", "review.json")]
    foreign = json.dumps({"format": 1, "survey": "x", "checked": {"0": {"done": True, "time": 1}}})
    for content, expected in ((foreign, "another survey"), (foreign[:30], "damaged"), ("image,finding", "damaged")):
        assert expected in run_failing_command("review", directory, write_text(tmp_path / "r.json", content))
    assert previous_contents == [(directory / name).read_bytes() for name in ("findings.csv", "review.json")]
    review = json.dumps(build_review(directory) | {"survey": "a copy"})
    assert api.review(directory, write_text(tmp_path / "r.json", review, "utf-8-sig")).decision_count == 1


def test_help_imports_no_web_framework():
    program = "import sys; from codebrim_tools.cli.parser import build_parser; build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "argparse" in modules and {"flask", "waitress"}.isdisjoint(modules)
