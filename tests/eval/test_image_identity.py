"""Images are identified by content: through `convert` and renaming, and when a model is scored."""

import hashlib
import json
import shutil

import pytest
from builders import write_labelled_image
from PIL import Image

from codebrim_tools import api
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.commands import compare
from codebrim_tools.converters.originals import identify_image
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.imaging.image_io import ImageFile
from codebrim_tools.inference.split_selection import read_split_digests
from codebrim_tools.structures.dataset import OriginalImage


def hash_bytes(data):
    return hashlib.sha256(data).hexdigest()[:32]


def get_image_indices(dataset):
    """The index in the synthetic dataset of each sample."""
    return {int(sample.name[-7:-4]) for sample in dataset.samples}


TEST_INDICES = set(range(1, 80, 6))


@pytest.mark.parametrize("output_format", ["yolo", "voc", "coco"])
def test_the_original_survives_two_conversions_and_a_zip(tmp_path, output_format):
    source = write_labelled_image(tmp_path / "in", size=(800, 600))
    expected = OriginalImage(hash_bytes((source / "images/a.jpg").read_bytes()), (800, 600))
    api.convert(source, tmp_path / "1", to=output_format, max_side=400)
    api.convert(tmp_path / "1", tmp_path / "2", to=output_format, max_side=200)
    api.convert(shutil.make_archive(tmp_path / "2", "zip", tmp_path / "2"), tmp_path / "3")
    samples = [read_dataset(tmp_path / name).samples[0] for name in ("in", "1", "2", "3")]
    assert [sample.original for sample in samples] == [None, expected, expected, expected]
    with Image.open(str(samples[-1].image)) as image:
        assert (image.size, "jfif" in image.info) == ((200, 150), True)
        assert expected.digest.encode() in image.info["comment"]


def test_tiles_in_folds_keep_their_original_when_renamed(tmp_path):
    for index in range(4):
        write_labelled_image(tmp_path / "in", f"p{index}", size=(400, 200), seed=index)
    api.convert(tmp_path / "in", tmp_path / "half", max_side=200)
    api.convert(tmp_path / "half", tmp_path / "folds", tiles=100, max_side=50, folds=2)
    expected = {}
    for index, path in enumerate(sorted(tmp_path.glob("folds/fold2/*/*.jpg"))):
        original_digest = hash_bytes((tmp_path / f"in/images/{path.name[:2]}.jpg").read_bytes())
        expected[f"{index}.jpg"] = OriginalImage(original_digest, (200, 200) if "tile" in path.name else (400, 200))
        for suffix in (".jpg", ".txt"):
            (tmp_path / "renamed").mkdir(exist_ok=True)
            shutil.copy(path.with_suffix(suffix), tmp_path / f"renamed/{index}{suffix}")
    shutil.copy(tmp_path / "folds/fold2/obj.names", tmp_path / "renamed")
    assert len(expected) == 16
    assert {sample.name: sample.original for sample in read_dataset(tmp_path / "renamed").samples} == expected
    api.convert(tmp_path / "renamed", tmp_path / "resplit", split="50/25/25")
    assert len({(s.original.digest, s.split) for s in read_dataset(tmp_path / "resplit").samples}) == 4


def test_a_cropped_copy_keeps_the_digest_but_not_the_size(tmp_path):
    api.convert(write_labelled_image(tmp_path / "in", size=(800, 600)), tmp_path / "out", max_side=400)
    (sample,) = read_dataset(tmp_path / "out").samples
    with Image.open(str(sample.image)) as image:
        image.crop((0, 0, 100, 100)).save(str(sample.image), comment=image.info["comment"])
    assert read_dataset(tmp_path / "out").samples[0].original == OriginalImage(sample.original.digest, (100, 100))


def test_a_conversion_matches_the_same_conversion_without_a_comment(tmp_path):
    (source,) = read_dataset(write_labelled_image(tmp_path / "in")).samples
    api.convert(tmp_path / "in", tmp_path / "out", max_side=50)
    expected = hash_bytes(ImageFile(source.image, source.size).as_jpeg(50))
    assert expected in identify_image((tmp_path / "out/train/a.jpg").read_bytes()).aliases


@pytest.fixture(scope="module")
def renamed_dataset(tmp_path_factory, synthetic_dataset):
    """The synthetic dataset without splits, with image N under the name of image N + 1."""
    directory = tmp_path_factory.mktemp("renamed")
    for path in [*synthetic_dataset.glob("images/*"), *synthetic_dataset.glob("annotations/*")]:
        shutil.copy(path, directory / f"p{int(path.stem[1:]) + 1:03d}{path.suffix}")
    return directory


@pytest.fixture(scope="module")
def resized_dataset(tmp_path_factory, synthetic_dataset):
    """The synthetic dataset, resized and with another split."""
    directory = tmp_path_factory.mktemp("resized") / "data"
    api.convert(synthetic_dataset, directory, max_side=96, split="25/25/50")
    return directory


def test_eval_on_unsplit_data_scores_only_unseen_images(
    tmp_path, renamed_dataset, trained_run, synthetic_dataset, run_cli
):
    status, printed, _ = run_cli("eval", renamed_dataset, "--model", trained_run, "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (status, scores["split"], scores["photos"], scores["warnings"]) == (0, "test", 14, [])
    assert scores["excluded"] == {"trained_on": 52, "tuned_on": 14}
    assert "52 images that the model was trained on are not scored" in printed
    assert scores["map"] == api.evaluate(synthetic_dataset, model=trained_run).map


@pytest.mark.parametrize("model_name", ["", "model.weights"])
def test_a_runs_split_is_selected_by_content(renamed_dataset, trained_run, model_name):
    result = api.evaluate(renamed_dataset, model=trained_run / model_name, split="test")
    assert get_image_indices(result.dataset) == {index + 1 for index in TEST_INDICES}


def test_eval_leaves_out_resized_training_images(resized_dataset, trained_run):
    source_indices = get_image_indices(read_dataset(resized_dataset).select_split("test"))
    result = api.evaluate(resized_dataset, model=trained_run)
    assert get_image_indices(result.dataset) == source_indices & TEST_INDICES
    assert sum(result.excluded.values()) == len(source_indices - TEST_INDICES) > 0
    assert "trained on 52 of these 80" in api.evaluate(resized_dataset, model=trained_run, split="all").warnings[0]


def test_data_with_only_training_images_is_refused(tmp_path, synthetic_dataset, trained_run, run_failing_command):
    for name in ("images/p002.jpg", "annotations/p002.xml"):
        shutil.copy(synthetic_dataset / name, tmp_path)
    assert "--split all" in run_failing_command("eval", tmp_path, "--model", trained_run)
    assert "none of the model's test images" in run_failing_command(
        "eval", tmp_path, "--model", trained_run, "--split", "test"
    )


def test_check_ranks_no_label_of_a_training_image(resized_dataset, trained_run):
    audit = api.check(resized_dataset, model=trained_run)
    assert len(audit.dataset.issues["trained_on"]) == 52
    assert all(int(suspect.image[-7:-4]) % 6 in (0, 1) for suspect in audit.suspects)


@pytest.fixture(scope="module")
def resized_run(tmp_path_factory, resized_dataset, small_cfg):
    directory = tmp_path_factory.mktemp("resized_run") / "run"
    api.train(resized_dataset, directory, api.TrainOptions(model=str(small_cfg), iterations=2, device="cpu"))
    return directory


def test_a_run_on_converted_copies_recognizes_the_originals(synthetic_dataset, resized_dataset, resized_run):
    expected = get_image_indices(read_dataset(resized_dataset).select_split("test")) & TEST_INDICES
    assert get_image_indices(api.evaluate(synthetic_dataset, model=resized_run).dataset) == expected


@pytest.mark.parametrize(("reverse", "with_data"), [(False, False), (True, False), (False, True)])
def test_compare_scores_images_that_no_run_has_seen(
    synthetic_dataset, resized_dataset, resized_run, trained_run, monkeypatch, reverse, with_data
):
    monkeypatch.setattr(compare, "compare_pair", lambda *results: results)
    runs = [resized_run, trained_run] if reverse else [trained_run, resized_run]
    (results,) = api.compare(runs, data=synthetic_dataset if with_data else None)
    expected = get_image_indices(read_dataset(resized_dataset).select_split("test")) & TEST_INDICES
    assert [get_image_indices(result.dataset) for result in results] == [expected, expected]


def test_a_copied_run_selects_the_same_images(tmp_path, renamed_dataset, trained_run, run_failing_command):
    copied_run = shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("photos.json", "data"))
    assert read_split_digests(copied_run)["train"] == RunDirectory(trained_run).read_digests("train")
    assert len(api.evaluate(renamed_dataset, model=copied_run).dataset.samples) == 14
    assert "--data" in run_failing_command("compare", copied_run, copied_run)
