"""A run knows its data: splits, duplicates, digests, scale, and a cache that it does not depend on."""

import json
import shutil
from pathlib import Path

import pytest
from builders import SMALL_CFG, write_labelled_image, write_text
from PIL import Image

from codebrim_tools import api
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.storage.files import compute_file_digest
from codebrim_tools.training.detector import staging, trainer
from codebrim_tools.training.detector.staging import stage_dataset

pytestmark = pytest.mark.usefixtures("skip_correction_trials")


@pytest.fixture
def unsplit_dataset(tmp_path):
    for index in range(10):
        write_labelled_image(tmp_path / "data", f"i{index}", size=(400, 200), seed=index)
    return tmp_path / "data"


def train_one_iteration(data, output_directory, cfg, **options):
    api.train(data, output_directory, api.TrainOptions(model=str(cfg), iterations=1, device="cpu", **options))
    return RunDirectory(output_directory)


def test_resized_copies_of_training_images_are_left_out_and_counted(tmp_path, small_cfg):
    for index, split in enumerate(["train"] * 5 + ["val", "test"]):
        write_labelled_image(tmp_path / "data" / split, f"i{index}", size=(400, 200), seed=index)
    for index, split in enumerate(["val", "test", "test"]):
        write_labelled_image(tmp_path / "data" / split, f"copy{index}", size=(300, 150), seed=index)
    options = api.TrainOptions(model=str(small_cfg), iterations=1)
    for resume in (False, True):
        evaluation = api.run(tmp_path / "data", tmp_path / "run", options, verify=False, resume=resume).evaluation
        assert [Path(sample.name).name for sample in evaluation.dataset.samples] == ["i6.jpg"]
        assert evaluation.excluded["trained_on"] == 2
    assert len(RunDirectory(tmp_path / "run").read_dataset().select_split("val").samples) == 1
    assert len(api.evaluate(tmp_path / "data", model=tmp_path / "run").dataset.samples) == 1


def test_only_the_split_seed_changes_the_split(tmp_path, unsplit_dataset, small_cfg):
    default, other_seed, other_split = (
        train_one_iteration(unsplit_dataset, tmp_path / str(index), small_cfg, **options).read_digests("test")
        for index, options in enumerate([{}, {"seed": 5}, {"split_seed": 5}])
    )
    assert default == other_seed != other_split


def test_a_run_without_a_split_seed_resumes_on_the_split_of_its_seed(tmp_path, unsplit_dataset, small_cfg):
    run = train_one_iteration(unsplit_dataset, tmp_path / "run", small_cfg, seed=5, split_seed=5)
    expected, record = run.read_digests("test"), json.loads((run.path / "run.json").read_text())
    del record["settings"]["split_seed"], record["data"]
    write_text(run.path / "run.json", json.dumps(record))
    assert run.read_digests("test") == expected
    api.train(unsplit_dataset, run.path, resume=True)
    assert set(run.read_record().data.digests["test"]) == expected


def test_a_run_records_the_digests_and_scale_of_originals(tmp_path, unsplit_dataset, small_cfg):
    api.convert(unsplit_dataset, tmp_path / "small", max_side=100)
    run = train_one_iteration(tmp_path / "small", tmp_path / "run", small_cfg)
    recorded = set().union(*map(run.read_digests, ("train", "val", "test")))
    assert recorded == {
        compute_file_digest(path) for root in ("data", "small") for path in (tmp_path / root).rglob("*.jpg")
    }
    assert run.read_trained_size() == 400


def test_a_run_is_usable_without_its_image_names_and_annotations(tmp_path, synthetic_dataset, trained_run):
    copy = shutil.copytree(trained_run, tmp_path / "copy", ignore=shutil.ignore_patterns("photos.json", "data"))
    assert not any(b"p002" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert api.evaluate(synthetic_dataset, model=copy).map == api.evaluate(synthetic_dataset, model=trained_run).map
    assert RunDirectory(copy).read_digests("train") == RunDirectory(trained_run).read_digests("train")
    assert RunDirectory(copy).read_trained_size() == 128


@pytest.mark.parametrize("damage", [lambda data: data[:200], lambda data: data[:900] + bytes(50) + data[950:]])
def test_a_damaged_cached_image_is_rebuilt(unsplit_dataset, damage):
    path = Path(str(stage_dataset(read_dataset(unsplit_dataset), 128, None, 0).dataset.samples[0].image))
    expected = path.read_bytes()
    path.write_bytes(damage(expected))
    assert stage_dataset(read_dataset(unsplit_dataset), 128, None, 0).dataset.samples[0].image.read() == expected


def test_staging_needs_no_cache(tmp_path, unsplit_dataset, monkeypatch):
    monkeypatch.setattr(staging, "get_cache_directory", lambda _: write_text(tmp_path / "not_a_directory", ""))
    staged, run = stage_dataset(read_dataset(unsplit_dataset), 128, None, 0), RunDirectory(tmp_path / "run")
    staging.copy_into_run(staged, run)
    assert [Image.open(path).size for path in run.data.rglob("*.jpg")] == [(128, 64)] * 10


def test_the_settings_of_a_users_cfg_reach_the_built_in_engine(tmp_path, unsplit_dataset, monkeypatch):
    net, _, layers = SMALL_CFG.partition("[convolutional]")
    kept_lines = [line for line in net.splitlines() if not line.startswith(("batch", "subdivisions", "learning_rate"))]
    net = "\n".join([*kept_lines, "batch=6", "subdivisions=3", "learning_rate=0.004", ""])
    configs, train = [], trainer.iter_checkpoints
    monkeypatch.setattr(
        trainer, "iter_checkpoints", lambda config, *arguments: configs.append(config) or train(config, *arguments)
    )
    train_one_iteration(
        unsplit_dataset, tmp_path / "run", write_text(tmp_path / "m.cfg", f"{net}[convolutional]{layers}")
    )
    assert (configs[0].batch, configs[0].learning_rate, configs[0].sections[0].get_int("subdivisions")) == (6, 0.004, 3)
