import multiprocessing
import random
import shutil
import time

import pytest
from builders import write_image, write_text

from codebrim_tools import api
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.darknet_cfg.schedule import list_checkpoint_iterations
from codebrim_tools.training import history, tuning

pytestmark = pytest.mark.usefixtures("skip_correction_trials")

KILL_COUNT = 8  # one after each possible checkpoint count


def _train(data, output_directory, options, started):
    tuning._measure_degraded_gain = lambda *_: 0.0  # it takes a third of the run time, and writes nothing
    started.set()
    api.train(data, output_directory, options, resume=True)


@pytest.fixture(scope="module")
def forkserver():
    """Processes that start with the libraries already imported, so that kills interrupt the training."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["codebrim_tools.commands.train", "torch._dynamo", "onnx", "pandas"])
    return context


@pytest.mark.parametrize("engine", ["torch", "darknet_double", "real_darknet"])
def test_kills_at_random_moments(request, tmp_path, synthetic_dataset, small_cfg, forkserver, engine):
    darknet = None if engine == "torch" else request.getfixturevalue(engine)
    device = None if darknet else "cpu"
    options = api.TrainOptions(
        "darknet" if darknet else "torch", str(small_cfg), iterations=35, darknet=darknet, device=device
    )

    def read_history(run):
        return run.read_record().history if run.exists() else []

    def run_training(run, checkpoints=None, seconds=None):
        """Train to the end, or kill `seconds` after that many checkpoints have been scored."""
        started = forkserver.Event()
        process = forkserver.Process(target=_train, args=(synthetic_dataset, run.path, options, started))
        process.start()
        started.wait()
        while checkpoints and process.is_alive() and len(read_history(run)) < checkpoints:
            time.sleep(0.005)
        process.join(seconds)
        process.kill()
        process.join()

    uninterrupted, rng, checkpoint_counts = RunDirectory(tmp_path / "uninterrupted"), random.Random(0), set()
    run_training(uninterrupted)
    for index in range(KILL_COUNT):
        run = RunDirectory(tmp_path / str(index))
        run_training(run, index, rng.uniform(0, 0.2))
        previous_history = read_history(run)
        checkpoint_counts.add(len(previous_history))
        run_training(run)
        record = run.read_record()
        assert record.state == "finished"
        assert record.history[: len(previous_history)] == previous_history
        assert [scored.iteration for scored in record.history] == list_checkpoint_iterations(35)
        assert len((run.path / "history.csv").read_text().splitlines()) == 8
        assert int.from_bytes(run.weights.read_bytes()[12:20], "little") == 8 * record.best.iteration
        assert not list(run.path.rglob("*.partial"))
        if not darknet:
            for name in ("model.weights", "last.weights", "history.csv", "loss.csv"):
                assert (run.path / name).read_bytes() == (uninterrupted.path / name).read_bytes()
    assert len(checkpoint_counts) >= 3


@pytest.fixture
def interrupted_run_data(tmp_path, synthetic_dataset, small_cfg, monkeypatch):
    data, cfg = shutil.copytree(synthetic_dataset, tmp_path / "data"), shutil.copy(small_cfg, tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(history, "publish_checkpoints", interrupt)
        api.train(data, tmp_path / "run", api.TrainOptions(model=cfg, iterations=14, seed=3))
    return data


def test_a_moved_run_resumes_without_its_flags(tmp_path, interrupted_run_data, run_cli):
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    status, _, errors = run_cli("train", interrupted_run_data, "--out", moved, "--resume")
    assert (status, "resuming at iteration 2" in errors) == (0, True)
    assert RunDirectory(moved).read_record().history[-1].iteration == 14


@pytest.mark.parametrize(
    ("change", "flags", "expected"),
    [
        (None, ["--seed", 4], "--seed was 3, and is now 4"),
        (None, ["--iterations", 99], "--iterations was 14"),
        (None, ["--classes", "Crack"], "classes were"),
        ("image", [], "images have changed: images/p005.jpg"),
        ("label", [], "labels have changed: images/p005.jpg"),
        ("removed", [], "images were removed: images/p005.jpg"),
        ("cfg", [], "small.cfg has changed"),
    ],
)
def test_changes_are_refused_by_name(tmp_path, interrupted_run_data, run_failing_command, change, flags, expected):
    label, cfg = interrupted_run_data / "annotations/p005.xml", tmp_path / "small.cfg"
    if change == "image":
        write_image(interrupted_run_data / "images/p005.jpg", (128, 96))
    elif change == "label":
        write_text(label, label.read_text().replace("<Efflorescence>0", "<Efflorescence>1"))
    elif change == "removed":
        label.unlink()
    elif change == "cfg":
        write_text(cfg, cfg.read_text().replace("mish", "relu"))
    assert expected in run_failing_command("train", interrupted_run_data, "--out", tmp_path / "run", "--resume", *flags)
