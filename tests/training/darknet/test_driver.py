"""The driver. Tests that take `darknet` run against a double, and against the real program if $DARKNET is set."""

import csv
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import pytest
from builders import write_text

from codebrim_tools import api
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.darknet_cfg.schedule import read_schedule
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.training import engine_selection
from codebrim_tools.training.darknet.binary import parse_build_info, probe_darknet
from codebrim_tools.training.darknet.log import TrainingLog
from codebrim_tools.training.detector import orchestration


@pytest.fixture
def build_command(tmp_path, synthetic_dataset, small_cfg):
    def build(darknet, *flags):
        output_directory = tmp_path / "My Drive" / "run 1 (é); touch pwned"
        engine_flags = ["--engine", "darknet", "--darknet", darknet]
        return output_directory, [
            "train",
            synthetic_dataset,
            "--out",
            output_directory,
            *engine_flags,
            "--model",
            small_cfg,
            *flags,
        ]

    return build


def read_learning_rates(run):
    """The rate of each iteration, in the log of either fork."""
    matches = re.findall(r"avg loss, (\S+) rate|, rate=(\S+),", (run / "darknet.log").read_text())
    return [float("".join(groups)) for groups in matches]


def list_scored_iterations(run):
    return [scored.iteration for scored in RunDirectory(run).read_record().history]


@pytest.mark.parametrize("chunk_size", [1 << 30, 997])
def test_logs_of_gpu_builds(shared_data, chunk_size):
    def parse_log(name):
        log, output = TrainingLog(), (shared_data / "darknet-logs" / name).read_text()
        for start in range(0, len(output), chunk_size):
            log.feed(output[start : start + chunk_size])
        return log

    assert parse_log("gpu_train.log").losses[218] == 1.880431
    resumed = parse_log("gpu_train_resumed.log")
    assert (list(resumed.losses), resumed.failure, resumed.saves_checkpoints) == (list(range(201, 218)), None, False)
    assert "pic_077.txt" in parse_log("gpu_map_missing_labels.log").failure
    assert parse_log("gpu_map_3_classes.log").failure is None
    assert parse_build_info("darknet", 0, (shared_data / "darknet-logs/gpu_map_3_classes.log").read_text()).cuda


@pytest.mark.parametrize("loss", ["1.2v3", "1.8.5", "-", "1.2/data/#4.jpg", "1.2maintenance.jpg"])
def test_a_line_with_a_garbled_loss_is_skipped(loss):
    log = TrainingLog()
    log.feed(f" 1: 2.5, 2.5 avg loss, 0.001 rate\n 2: {loss}, 2.4 avg loss, 0.001 rate\n")
    log.feed(f"3: loss=2.0, avg loss={loss}, last=none\n 4: 2.0, 2.3 avg loss, 0.001 rate\n")
    assert (log.losses, log.failure) == ({1: 2.5, 4: 2.3}, None)


@pytest.mark.parametrize("loss", ["nan", "-nan", "-nan(ind)", "-1.#IND00", "inf"])
def test_a_loss_that_is_not_finite_is_a_failure(loss):
    log = TrainingLog()
    log.feed(f" 2: {loss}, {loss} avg loss, 0.001 rate\n")
    assert "NaN at iteration 2" in log.failure


def test_log_of_hank_ai():
    """The lines follow version 5.1's CPU build; the second has its colors and window title."""
    log = TrainingLog()
    log.feed(
        "1: loss=8.549, avg loss=8.549, last=none, best=none, mAP=DISABLED, rate=0.00006250, load 4=28.0 milliseconds\n"
        "\x1b]2;2/30: loss=8.8 time=2.1 minutes\x07\x1b[1;37m2\x1b[0m: loss=\x1b[0;36m8.757\x1b[0m, "
        "avg loss=8.570, last=none\n"
    )
    assert (log.losses, log.failure) == ({1: 8.549, 2: 8.57}, None)
    log.feed("3: loss=-nan, avg loss=-nan, last=none\n* Error message:  CUDA memory allocation failed (1.2 GiB).\n")
    assert "NaN at iteration 3" in log.failure and log.out_of_memory
    assert log.error_message == "CUDA memory allocation failed (1.2 GiB)."


def test_1500_iterations_give_seven_scored_checkpoints(build_command, darknet, run_cli):
    run, arguments = build_command(darknet)
    assert run_cli(*arguments)[0] == 0
    rows = list(csv.DictReader((run / "history.csv").read_text().splitlines()))
    assert [int(row["iteration"]) for row in rows] == [300, 500, 700, 900, 1100, 1300, 1500]
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert sorted(path.name for path in run.rglob("*.weights")) == ["last.weights", "model.weights"]
    log = (run / "darknet.log").read_text()
    assert re.search(r"^ ?1500: ", log, re.MULTILINE) and "My Drive" not in log
    assert len((run / "loss.csv").read_text().splitlines()) == 1501


def test_real_darknet_learns(build_command, real_darknet, run_cli, synthetic_dataset):
    run, arguments = build_command(real_darknet, "--iterations", 700)
    run_cli(*arguments)
    assert api.evaluate(synthetic_dataset, model=run).map > 0.8


def test_real_darknet_trains_a_generated_network_with_cosine_decay(tmp_path, real_darknet, synthetic_dataset):
    options = api.TrainOptions("darknet", "yolov4-resnet18", 64, 30, batch=4, lr=0.001, darknet=real_darknet)
    api.train(synthetic_dataset, tmp_path / "run", options)
    rates = read_learning_rates(tmp_path / "run")
    for iteration in (5, 15, 30):
        expected = 0.0005 * (1 + math.cos(math.pi * iteration / 33))
        assert rates[iteration - 1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("suffix", "expected_text"), [(".txt", "label file"), (".jpg", "load the image")])
def test_a_deleted_file_stops_the_run(build_command, darknet, run_failing_command, monkeypatch, suffix, expected_text):
    def copy_and_delete(staged, run, copy=orchestration.copy_into_run):
        copy(staged, run)
        for path in (run.data / "train").glob("*" + suffix):
            path.unlink()

    monkeypatch.setattr(orchestration, "copy_into_run", copy_and_delete)
    assert expected_text in run_failing_command(*build_command(darknet)[1])


def test_a_nan_loss_stops_the_run_and_it_may_then_start_again(build_command, darknet, run_failing_command, run_cli):
    run, arguments = build_command(darknet, "--lr", 1e9)
    assert "NaN" in run_failing_command(*arguments)
    assert not (run / "model.weights").exists()
    assert run_cli(*build_command(darknet, "--iterations", 7)[1])[0] == 0


@pytest.mark.parametrize(
    ("failure", "expected_text", "expected_iterations"),
    [
        ("nan", "NaN at iteration 751", [300, 500, 700]),
        ("segfault", "SIGSEGV", [300, 500, 700]),
        ("zero", "after 0 iterations", []),
        ("crash", "status 1: Error: l.outputs == params.inputs (its output", []),
        ("short_file", "half-written", []),
        ("old", "too old", []),
        ("memory999", "even with one image", []),
    ],
)
def test_failures_stop_the_run_with_their_cause(
    build_command, darknet_double, run_failing_command, monkeypatch, failure, expected_text, expected_iterations
):
    monkeypatch.setenv("DOUBLE", failure)
    run, arguments = build_command(darknet_double)
    assert expected_text in run_failing_command(*arguments)
    assert list_scored_iterations(run) == expected_iterations


@pytest.mark.parametrize(
    ("failure", "expected_text"),
    [
        ("debian", "Debian"),
        ("hank_v2", "version 2 of hank-ai"),
        ("no_driver", "libcuda"),
        ("no_gpu", "no CUDA-capable device"),
        ("cudnn_init", "CUDNN_STATUS_NOT_INITIALIZED"),
    ],
)
def test_other_programs_are_refused_and_auto_logs_why_it_skips_them(
    build_command, darknet_double, run_failing_command, run_cli, monkeypatch, failure, expected_text
):
    monkeypatch.setenv("DOUBLE", failure)
    run, arguments = build_command(darknet_double, "--iterations", 1)
    assert expected_text in run_failing_command(*arguments)
    assert not run.exists()
    _, _, errors = run_cli(*arguments, "--engine", "auto")
    assert re.search(f"Engine: built-in PyTorch .*{expected_text}", errors)


def test_a_program_that_is_not_darknet(build_command, run_failing_command):
    assert "does not answer like darknet" in run_failing_command(*build_command(shutil.which("true"))[1])


@pytest.mark.parametrize(("failure", "engine"), [("", "darknet"), ("cpu", "torch")])
@pytest.mark.parametrize("variable", ["DARKNET", "PATH"])
def test_auto_takes_darknet_only_with_cuda(
    tmp_path, synthetic_dataset, small_cfg, darknet_double, monkeypatch, failure, engine, variable
):
    monkeypatch.setenv("DOUBLE", failure)
    monkeypatch.setenv(
        variable, darknet_double if variable == "DARKNET" else f"{Path(darknet_double).parent}:{os.environ['PATH']}"
    )
    result = api.train(synthetic_dataset, tmp_path / "run", api.TrainOptions(model=str(small_cfg), iterations=2))
    assert result.record.settings.engine == engine


def test_out_of_memory_is_retried_with_more_subdivisions(build_command, darknet_double, run_cli, monkeypatch):
    monkeypatch.setenv("DOUBLE", "memory4")
    run, arguments = build_command(darknet_double, "--iterations", 14, "--batch", 12)
    status, _, errors = run_cli(*arguments)
    assert (status, re.findall(r"subdivisions=(\d+)", errors)) == (0, ["3", "4"])
    assert list_scored_iterations(run)[-1] == 14


def test_without_opencv_there_is_no_mosaic(tmp_path, build_command, darknet_double, small_cfg, run_cli, monkeypatch):
    monkeypatch.setenv("DOUBLE", "no_opencv")
    cfg = write_text(tmp_path / "m.cfg", small_cfg.read_text().replace("[net]", "[net]\nmosaic=1"))
    status, _, errors = run_cli(*build_command(darknet_double, "--iterations", 2, "--model", cfg)[1])
    assert (status, "without mosaic" in errors) == (0, True)


def test_several_gpus_give_the_nearest_checkpoints(build_command, darknet_double, run_cli):
    run, arguments = build_command(darknet_double, "--gpus", "0,1,2,3,4,5,6")
    assert run_cli(*arguments)[0] == 0
    assert list_scored_iterations(run) == pytest.approx([300, 500, 700, 900, 1100, 1300, 1500], abs=50)
    assert read_used_learning_rate(run) == pytest.approx(RunDirectory(run).read_record().settings.lr) == 0.01


def read_used_learning_rate(run):
    return float(re.search(r"Learning Rate: (\S+),", (run / "darknet.log").read_text())[1])


def test_two_gpus_use_the_recorded_learning_rate(build_command, darknet, run_cli, monkeypatch):
    """AlexeyAB's CPU build also multiplies the rate by the length of `-gpus`."""
    monkeypatch.setattr(engine_selection, "probe_darknet", lambda path, *_: replace(probe_darknet(path), cuda=True))
    run, arguments = build_command(darknet, "--gpus", "0,1", "--iterations", 4, "--lr", 0.002)
    assert run_cli(*arguments)[0] == 0
    assert read_used_learning_rate(run) == RunDirectory(run).read_record().settings.lr == 0.002


@pytest.mark.parametrize(("engine", "device"), [("darknet", "cuda:1"), ("auto", "1")])
def test_darknet_trains_on_the_requested_gpu(build_command, darknet_double, run_cli, monkeypatch, engine, device):
    monkeypatch.setattr(orchestration, "select_device", lambda _: "cpu")  # for scoring the checkpoints
    run, arguments = build_command(darknet_double, "--iterations", 1, "--engine", engine, "--device", device)
    assert run_cli(*arguments)[0] == 0
    assert re.findall(r"(\d+) : compute_capability", (run / "darknet.log").read_text()) == ["1"]


@pytest.mark.parametrize(("build", "device"), [("", "cpu"), ("", "mps"), ("cpu", "cuda:1")])
def test_a_device_that_the_build_cannot_use_is_refused(
    build_command, darknet_double, run_failing_command, monkeypatch, build, device
):
    monkeypatch.setenv("DOUBLE", build)
    monkeypatch.setattr(orchestration, "select_device", lambda _: "cpu")
    assert f"cannot train on --device {device}" in run_failing_command(
        *build_command(darknet_double, "--device", device)[1]
    )


def test_cudnn_9_out_of_memory_is_retried(build_command, darknet_double, run_cli, monkeypatch):
    monkeypatch.setenv("DOUBLE", "cudnn9_memory")
    status, _, errors = run_cli(*build_command(darknet_double, "--iterations", 1)[1])
    assert (status, re.findall(r"subdivisions=(\d+)", errors)) == (0, ["2"])


def test_real_darknet_error_is_reported_without_its_backtrace(
    tmp_path, build_command, real_darknet, small_cfg, run_failing_command
):
    cfg = write_text(tmp_path / "m.cfg", small_cfg.read_text().replace("[net]", "[net]\nmax_batches=2\npolicy=steps"))
    message = run_failing_command(*build_command(real_darknet, "--iterations", 2, "--model", cfg)[1])
    assert ": STEPS policy must have steps and scales in cfg file (its output" in message


@pytest.mark.parametrize(
    "keys",
    [
        "policy=constant burn_in=8 power=2",
        "policy=steps burn_in=5 steps=10,20 scales=.5,.2",
        "policy=step step=7 scale=.5",
        "policy=exp gamma=.9",
        "policy=poly power=2",
        "policy=sigmoid gamma=.3 step=12",
        "policy=sgdr sgdr_cycle=6 sgdr_mult=3 learning_rate_min=.002",
    ],
)
def test_learning_rates_equal_those_of_real_darknet(tmp_path, build_command, real_darknet, small_cfg, run_cli, keys):
    content = small_cfg.read_text().replace("[net]", "\n".join(["[net]", "max_batches=30", *keys.split()]))
    run, arguments = build_command(real_darknet, "--iterations", 30, "--model", write_text(tmp_path / "m.cfg", content))
    assert run_cli(*arguments)[0] == 0
    expected = read_learning_rates(run)
    schedule = read_schedule(parse_cfg(content)[0])
    assert [schedule.compute_rate(0.01, iteration) for iteration in range(1, 31)] == pytest.approx(expected, abs=1e-6)


def test_a_disk_that_fills_up(build_command, darknet_double, run_failing_command, monkeypatch):
    monkeypatch.setenv("DOUBLE_DELAY", "0.01")
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(0 if Path(path).name == "darknet" else 1 << 40))
    assert "no disk space" in run_failing_command(*build_command(darknet_double)[1])


def list_processes_in(directory):
    links = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            links += [link] if link.readlink() == directory else []
        except OSError:
            continue
    return links


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_orphan(build_command, darknet, signal_number):
    run, arguments = build_command(darknet, "--iterations", 10**6)
    process = subprocess.Popen(
        [sys.executable, "-m", "codebrim_tools", *map(str, arguments)],
        env=os.environ | {"DOUBLE_DELAY": "0.01"},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not ((run / "darknet.log").exists() and "avg loss" in (run / "darknet.log").read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    assert list_processes_in(run / "darknet")
    process.send_signal(signal_number)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    deadline = time.monotonic() + 10
    while list_processes_in(run / "darknet"):
        assert time.monotonic() < deadline


def test_malformed_labels_and_lists_are_normalized_for_darknet(
    tmp_path, synthetic_dataset, small_cfg, darknet, run_cli
):
    data = tmp_path / "data"
    api.convert(synthetic_dataset, data)
    for path in (data / "train").glob("*.txt"):
        write_text(path, "\ufeff1.0 0 0 0.5 0.5\n" + path.read_text().replace("\n", " 0.9\r\n"))
    write_text(data / "train.txt", "\n\n" + (data / "train.txt").read_text())
    write_text(data / "obj.names", (data / "obj.names").read_text() + "\n")
    flags = ["--engine", "darknet", "--darknet", darknet, "--model", small_cfg, "--iterations", 7]
    assert run_cli("train", data / "obj.data", "--out", tmp_path / "run", *flags)[0] == 0
    assert "Wrong annotation" not in (tmp_path / "run/darknet.log").read_text()
    assert (tmp_path / "run/data/train/000015.txt").read_text().startswith("1 0.125000 0.125000 0.250000 0.250000\n")


def test_a_list_of_blank_lines_is_refused(
    tmp_path, synthetic_dataset, build_command, darknet_double, run_failing_command
):
    api.convert(synthetic_dataset, tmp_path / "data")
    write_text(tmp_path / "data/train.txt", "\n\n")
    assert "train split holds no" in run_failing_command(
        "train", tmp_path / "data", *build_command(darknet_double)[1][2:]
    )


@pytest.mark.parametrize(("build", "flags"), [("cpu", []), ("memory2", ["--gpus", "0,1"])])
def test_hank_ai_saves_the_planned_checkpoints(build_command, darknet_double, run_cli, monkeypatch, build, flags):
    monkeypatch.setenv("DOUBLE_FORK", "hank-ai")
    monkeypatch.setenv("DOUBLE", build)
    run, arguments = build_command(darknet_double, "--iterations", 14, *flags)
    assert run_cli(*arguments)[0] == 0
    assert list_scored_iterations(run) == [2, 4, 6, 8, 10, 12, 14]
    assert read_used_learning_rate(run) == RunDirectory(run).read_record().settings.lr


def test_a_hank_ai_abort_is_reported_by_its_message(build_command, darknet_double, run_failing_command, monkeypatch):
    monkeypatch.setenv("DOUBLE_FORK", "hank-ai")
    monkeypatch.setenv("DOUBLE", "crash")
    message = run_failing_command(*build_command(darknet_double)[1])
    assert "darknet failed: Error: l.outputs == params.inputs (its output" in message
