"""Resuming after damage to a run's files, after a failure, and with changed options."""

import shutil

import pytest
from builders import write_labelled_image

from codebrim_tools import api
from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.commands import run as run_workflow
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.training.detector import trainer

pytestmark = pytest.mark.usefixtures("skip_correction_trials")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for index in range(10):
        write_labelled_image(directory, f"i{index}", seed=index)
    return directory


def train_until_failure(data, output_directory, cfg, checkpoint_count):
    """A run of 7 iterations and 7 checkpoints that runs out of memory after `checkpoint_count` of them."""
    train = trainer.iter_checkpoints

    def train_with_failure(*arguments):
        checkpoints = train(*arguments)
        for _ in range(checkpoint_count):
            yield next(checkpoints)
        raise api.CodebrimError("cuda:0 ran out of memory; train with a smaller --batch or --size")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(api.CodebrimError, match="out of memory"):
        patch.setattr(trainer, "iter_checkpoints", train_with_failure)
        api.train(data, output_directory, api.TrainOptions(model=str(cfg), iterations=7, device="cpu"))
    return RunDirectory(output_directory)


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory, data, small_cfg):
    return train_until_failure(data, tmp_path_factory.mktemp("failed") / "run", small_cfg, 5).path


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, data, small_cfg):
    options = api.TrainOptions(model=str(small_cfg), iterations=7, device="cpu")
    return api.train(data, tmp_path_factory.mktemp("finished") / "run", options).path


def truncate(content):
    return content[: len(content) // 2]


def zero_bytes(content):
    return content[:-400] + bytes(400)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoints/5.weights", truncate),
        ("checkpoints/5.state", truncate),
        ("checkpoints/5.state", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("model.weights", zero_bytes),
        ("loss.csv", lambda _: b""),
    ],
)
def test_a_damaged_file_does_not_change_the_result(tmp_path, data, failed_run, finished_run, name, damage):
    run = shutil.copytree(failed_run, tmp_path / "run")
    (run / name).write_bytes(damage((run / name).read_bytes()))
    api.train(data, run, api.TrainOptions(device="cpu"), resume=True)
    for file in ("model.weights", "last.weights", "history.csv"):
        assert (run / file).read_bytes() == (finished_run / file).read_bytes()


def test_without_an_intact_checkpoint_nothing_is_overwritten(tmp_path, data, failed_run, run_failing_command):
    run = RunDirectory(shutil.copytree(failed_run, tmp_path / "run"))
    for path in run.checkpoints.glob("*.state"):
        path.write_bytes(b"")
    assert "no intact checkpoint" in run_failing_command("train", data, "--out", run.path, "--resume")
    assert len(run.read_record().history) == 5
    assert run.weights.read_bytes() == (failed_run / "model.weights").read_bytes()


def test_a_damaged_tuning_file_is_rebuilt(tmp_path, data, finished_run):
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    run.tuning.write_bytes(truncate(run.tuning.read_bytes()))
    api.train(data, run.path, resume=True)
    assert run.tuning.read_bytes() == (finished_run / "tuning.json").read_bytes()


@pytest.mark.parametrize("checkpoint_count", [0, 2])
def test_the_advised_flags_are_accepted_after_running_out_of_memory(tmp_path, data, small_cfg, checkpoint_count):
    run = train_until_failure(data, tmp_path / "run", small_cfg, checkpoint_count)
    previous_history = run.read_record().history
    record = api.train(data, run.path, api.TrainOptions(batch=2, size=32), resume=True).record
    assert (record.state, record.settings.batch, record.settings.iterations) == ("finished", 2, 7)
    assert record.history[:checkpoint_count] == previous_history
    assert read_model(run.weights).graph.size == (32, 32)
    assert len(run.read_losses()) == 7


def test_options_that_change_nothing_are_accepted(tmp_path, data, finished_run, small_cfg, run_failing_command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    size, moved_cfg = read_model(run / "model.weights").graph.size[0], shutil.copy(small_cfg, tmp_path)
    options = api.TrainOptions(model=moved_cfg, size=size, split="70/10/20", split_seed=0)
    assert api.train(data, run, options, resume=True).record.state == "finished"
    assert "another split" in run_failing_command("train", data, "--out", run, "--resume", "--split", "50/20/30")
    assert "--split-seed was 0" in run_failing_command("train", data, "--out", run, "--resume", "--split-seed", 1)
    assert "--batch was" in run_failing_command("train", data, "--out", run, "--resume", "--batch", 2)


def test_run_applies_changed_verifier_options(tmp_path, synthetic_dataset, verified_run, monkeypatch):
    run, requests = RunDirectory(shutil.copytree(verified_run, tmp_path / "run")), []
    monkeypatch.setattr(run_workflow, "write_run_report", lambda *_: None)

    def record_request(_, **options):
        requests.append(options)
        raise KeyboardInterrupt

    monkeypatch.setattr(run_workflow, "train_verifier", record_request)
    before = CropModelFile.read(run.verifier).metadata.verifying
    api.run(synthetic_dataset, run.path, resume=True, recall=0.3)
    thresholds = CropModelFile.read(run.verifier).metadata.verifying.thresholds
    assert thresholds == list(api.load(verified_run, recall=0.3)._predictor.thresholds) != before.thresholds
    for options in ({"verifier_minutes": 3}, {}):  # the second call resumes the first
        with pytest.raises(KeyboardInterrupt):
            api.run(synthetic_dataset, run.path, resume=True, **options)
    assert [(request["minutes"], request["recall"]) for request in requests] == [(3, 0.3)] * 2
