"""Training on several datasets, and the wiring of the segmenter, whose training is a test double."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from builders import CLASSES, SMALL_CFG, write_image, write_text
from training_data import write_crack_dataset

from codebrim_tools import api
from codebrim_tools.artifacts.model_file import write_model_file
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.artifacts.segmenter_model import SEGMENTER_FILE, SegmenterMetadata
from codebrim_tools.converters.originals import identify_sample
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.inference.split_selection import read_split_digests
from codebrim_tools.modeling.losses import DetectionLoss
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.training import segmenter_run, tuning
from codebrim_tools.training.detector.staging import split_original_images
from codebrim_tools.training.verifier import examples, trainer


def write_segmenter(directory, *_, detector=None, **__):
    digests, detector_digest = {"train": ["a"], "val": ["b"]}, detector and "0"
    metadata = SegmenterMetadata(classes=CLASSES, context_size=64, digests=digests, detector_digest=detector_digest)
    write_model_file(directory / SEGMENTER_FILE, metadata, {"weight": np.zeros(1, np.float32)})
    return directory


@pytest.fixture
def train_segmenter(monkeypatch):
    monkeypatch.setattr(segmenter_run, "_train_segmenter", double := Mock(side_effect=write_segmenter))
    monkeypatch.setattr(tuning, "_measure_degraded_gain", lambda *_: 0.0)
    return double


@pytest.fixture
def cells(tmp_path):
    rows = ["image,x1,y1,x2,y2,cracked"]
    for index in range(10):
        write_image(tmp_path / f"cells/{index}.jpg", (128, 64), seed=index)
        rows += [f"{index}.jpg,0,0,64,64,1", f"{index}.jpg,64,0,128,64,0"]
    return write_text(tmp_path / "cells/cells.csv", "\n".join(rows)).parent


@pytest.fixture
def cracks(tmp_path):
    return write_crack_dataset(tmp_path / "cracks", has_unlabelled_spallation=True, image_count=10)


@pytest.fixture
def merged_cfg(tmp_path):
    """For the four classes that have labels."""
    return write_text(
        tmp_path / "a.cfg", SMALL_CFG.replace("classes=5", "classes=4").replace("filters=10", "filters=9")
    )


@pytest.mark.parametrize(("class_index", "is_penalized"), [(0, True), (1, False)])
def test_a_prediction_is_background_only_for_annotated_classes(class_index, is_penalized):
    graph = build_graph(parse_cfg(SMALL_CFG, "small.cfg"))
    head = torch.full((1, *graph.convs[graph.heads[0].inputs[0]].shape), -30.0)
    head[0, [4, 5 + class_index], 2, 2] = torch.tensor([0.0, 30.0])  # a score of 0.5
    loss = DetectionLoss(graph)([head], graph.size, [(torch.zeros(0, 4), torch.zeros(0, 5))], torch.eye(5)[:1].bool())
    assert loss.item() == pytest.approx(np.log(2) * is_penalized, abs=1e-5)


def test_verifier_loss_skips_unannotated_classes():
    xyxy = np.array([[10.0, 10, 30, 30]])
    annotations = replace(Annotations.from_boxes(xyxy, [[1, 0]]), annotated_classes=np.array([True, False]))
    targets = torch.from_numpy(examples._build_targets(xyxy, np.array([[0.0, 0, 40, 40]]), annotations))
    outputs = torch.zeros(1, 12, requires_grad=True)
    trainer._compute_loss(outputs, targets).backward()
    class_logits, refined_logits, _ = trainer.split_outputs(outputs.grad)
    assert class_logits.sign().tolist() == refined_logits.sign().tolist() == [[-1, 0]]


def test_each_dataset_keeps_its_classes_and_splits(
    tmp_path, monkeypatch, synthetic_dataset, cracks, cells, merged_cfg, train_segmenter
):
    monkeypatch.setattr("codebrim_tools.commands.run.write_run_report", write_report := Mock())
    data, run = [synthetic_dataset, cracks, cells], RunDirectory(tmp_path / "run")
    train_segmenter.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        api.run(
            data, run.path, api.TrainOptions(model=str(merged_cfg), iterations=2), verify=False, segmenter_minutes=3
        )
    train_segmenter.side_effect = write_segmenter
    for _ in range(2):
        api.run(data, run.path, verify=False, resume=True)
    assert [call.kwargs["minutes"] for call in train_segmenter.call_args_list] == [3, 3]

    images = {image.name: image for image in run.read_images()}
    annotated = {name.partition("/")[0]: image.annotated_classes for name, image in images.items()}
    assert annotated == {synthetic_dataset.name: None, "cracks": [0]}
    assert images[f"{synthetic_dataset.name}/images/p001.jpg"].split == "test"
    datasets = train_segmenter.call_args.args[1]
    assert list(write_report.call_args.args[3]) == list(datasets) == [path.name for path in data]
    for name in ("cracks", "cells"):
        assert datasets[name].classes == ("Crack", "Spallation", "ExposedBars", "CorrosionStain")
        assert datasets[name].count_by_split()[0] == {"train": 7, "val": 1, "test": 2}
    for sample in datasets["cracks"].samples:
        assert sample.split == images[f"cracks/{sample.name}"].split
        assert sample.image.read() == (cracks / sample.name).read_bytes()


def test_darknet_refuses_unannotated_classes(
    tmp_path, run_failing_command, synthetic_dataset, cracks, merged_cfg, darknet_double
):
    flags = "--engine", "darknet", "--darknet", darknet_double, "--model", merged_cfg, "--out", tmp_path / "run"
    error = run_failing_command("train", synthetic_dataset, cracks, *flags)
    assert "Spallation" in error and "--engine torch" in error
    assert not (tmp_path / "run").exists()


def test_cells_train_only_a_segmenter(tmp_path, run_cli, run_failing_command, cells, train_segmenter):
    command = "train", cells, "--out", tmp_path / "model"
    assert "--iterations, --size: only for a detector" in run_failing_command(*command, "--size", 64, "--iterations", 5)
    assert "need a detector" in run_failing_command("run", *command[1:], "--no-segment")
    assert run_cli(*command)[0] == run_cli(*command, "--resume")[0] == 0
    assert [call.kwargs["minutes"] for call in train_segmenter.call_args_list] == [10]
    assert read_split_digests(tmp_path / "model") == {"train": {"a"}, "val": {"b"}, "test": set()}
    assert "never overwritten" in run_failing_command(*command)
    assert "--minutes was 10" in run_failing_command(*command, "--resume", "--minutes", 2)
    write_text(cells / "cells.csv", (cells / "cells.csv").read_text().replace("64,0\n", "64,1\n", 1))
    assert "have changed" in run_failing_command(*command, "--resume")


def test_starter_weights_train_only_the_segmenter(tmp_path, monkeypatch, cracks, train_segmenter):
    monkeypatch.setattr(
        "codebrim_tools.artifacts.segmenter_model.STARTER_DIRECTORY", write_segmenter(tmp_path / "base")
    )
    assert api.train(cracks, tmp_path / "model", api.TrainOptions(weights="starter", minutes=2)).record is None
    keywords = train_segmenter.call_args.kwargs
    assert (keywords["base"].path.parent, keywords["minutes"]) == (tmp_path / "base", 2)


def test_images_that_the_base_segmenter_has_seen_are_left_out_of_test(cracks):
    dataset = read_dataset(cracks)
    seen, unseen = split_original_images(dataset, None, 0, {}).select_split("test").samples
    result = split_original_images(dataset, None, 0, {"train": [identify_sample(seen).digest]})
    assert [sample.name for sample in result.select_split("test").samples] == [unseen.name]


def test_fine_tuning_a_run_also_fine_tunes_its_segmenter(tmp_path, trained_run, cracks, train_segmenter):
    base = shutil.copytree(trained_run, tmp_path / "base")
    write_segmenter(base, detector=True)
    api.train(cracks, tmp_path / "run", api.TrainOptions(weights=str(base), iterations=1))
    keywords = train_segmenter.call_args.kwargs
    assert keywords["base"].path.parent == base and keywords["detector"].classes == CLASSES
