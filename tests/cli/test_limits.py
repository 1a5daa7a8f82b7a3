"""The limits of docs/limits.md that are not a label format's, closed pipes and disk errors."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import write_image, write_labelled_image, write_text

from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.system.errors import CodebrimError


def test_an_image_side_over_the_limit_is_reported(tmp_path, run_cli):
    write_labelled_image(tmp_path / "in")
    write_image(tmp_path / "in/images/long.png", pixels=np.zeros((100, 70_000, 3), np.uint8))
    status, _, stderr = run_cli("convert", tmp_path / "in", tmp_path / "out", "--negatives")
    assert (status, "long.png: a side exceeds the limit of 65,500 pixels" in stderr) == (1, True)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--size", 32000), ("--seed", 10**22), ("--batch", 10**8), ("--iterations", 10**400)],
    ids=range(4),
)
def test_an_option_over_its_limit_is_refused(tmp_path, synthetic_dataset, run_failing_command, flag, value):
    message = run_failing_command("train", synthetic_dataset, "--out", tmp_path / "run", flag, value)
    assert f"{flag} {value}: exceeds the limit" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[net]\nwidth=1000000\nheight=64", "line 2: `width=1000000` exceeds the limit"),
        ("[net]\nwidth=64\nheight=64\n[convolutional]\nfilters=1000000000", "line 4: more than the limit"),
        ("[net]\nwidth=64\nheight=64\n[upsample]\nstride=8000", "line 4: more than the limit"),
        ("[net]\n" + "[dropout]\n" * 10_000, "limit of 10,000 sections"),
    ],
    ids=["width", "filters", "upsample", "sections"],
)
def test_a_cfg_over_a_limit_is_refused(text, expected):
    with pytest.raises(CodebrimError, match=expected):
        build_graph(parse_cfg(text))


@pytest.mark.parametrize("name", ["run.json", "tuning.json"])
def test_deeply_nested_stored_json_is_refused(release_files, run_failing_command, name):
    write_text(Path("run", name), '{"a":' + "[" * 100_000 + "]" * 100_000 + "}")
    assert f"{name}: damaged (JSON is nested too deeply)" in run_failing_command(
        "detect", "run", "images", "--out", "o"
    )


def test_a_deeply_nested_image_list_is_refused(release_files):
    write_text(Path("run/photos.json"), '[{"a":' + "[" * 100_000 + "]" * 100_000 + "}]")
    with pytest.raises(CodebrimError, match=r"photos.json: missing or damaged"):
        RunDirectory(Path("run")).read_images()


def test_a_closed_pipe_is_no_error(tmp_path):
    write_labelled_image(tmp_path / "in")
    read_end, write_end = os.pipe()
    os.close(read_end)
    script = "import sys; from codebrim_tools.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "convert", tmp_path / "in", tmp_path / "out"]
    process = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert (process.returncode, "pipe" in process.stderr) == (0, False)
    assert (tmp_path / "out/train/a.txt").exists()


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("function", ["write_file", "format_csv"])
def test_a_full_disk_names_the_output_path(tmp_path, monkeypatch, run_failing_command, function, exists):
    def raise_disk_error(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_image(tmp_path / "a.jpg")
    if exists:
        (tmp_path / "out").mkdir()
    target = "pathlib.Path.write_bytes" if function == "write_file" else f"codebrim_tools.commands.enhance.{function}"
    monkeypatch.setattr(target, raise_disk_error)
    message = run_failing_command("enhance", tmp_path / "a.jpg", "--out", tmp_path / "out")
    assert message.split(": ")[1] == str(tmp_path / ("out/a.jpg" if function == "write_file" else "out"))
    assert message.endswith("No space left on device")
