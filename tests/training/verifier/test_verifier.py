import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builders import CLASSES, write_image, write_text
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve

from codebrim_tools import api
from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.eval.operating import compute_operating_points, select_thresholds
from codebrim_tools.eval.protocols import PROTOCOLS, match_detections
from codebrim_tools.eval.scores import compute_reliability
from codebrim_tools.imaging.crops import compute_crop_windows, extract_crops
from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.fusion import Fusion, Verifier, VerifierOutput
from codebrim_tools.modeling.recipes import RECIPES, get_verifier_recipe
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import compute_iou
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable
from codebrim_tools.training.demo_dataset import draw_dataset
from codebrim_tools.training.verifier import trainer
from codebrim_tools.training.verifier.examples import generate_examples
from codebrim_tools.training.verifier.extra_patches import read_extra_patches
from codebrim_tools.training.verifier.fusion_fitting import fit_fusion


def test_a_crop_centers_its_box_at_any_decoded_size():
    pixels = np.zeros((600, 800, 3), np.uint8)
    pixels[100:500, 200:600] = 255
    image = DecodedImage(pixels, (3200, 2400), True)
    crop = extract_crops(image, compute_crop_windows(np.array([[800.0, 400, 2400, 2000]]), 3200, 1.25), 40)[0, ..., 0]
    expected = np.pad(np.ones((32, 32), bool), 4)
    assert ((crop > 127) == expected).all()


def test_an_empty_crop_keeps_its_score_and_shifts_no_other():
    image = DecodedImage(np.tile(np.arange(100, dtype=np.uint8)[:, None], (100, 1, 3)), (100, 100), True)
    verifier = Verifier(lambda crops: np.tile(crops.mean((1, 2, 3))[:, None] / 50 - 1, 6), 16, 1.5)
    fusion = Fusion([[1, 1, 0, 0, 0]], [0])
    detections = Detections(np.array([[120, 0, 150, 30], [-20, 10, 20, 30], [60, 10, 60.4, 90]]), np.full((3, 1), 0.5))
    together = fusion(detections, verifier(image, detections), image.size).scores[:, 0]
    singly = [fusion(detections[[n]], verifier(image, detections[[n]]), image.size).scores[0, 0] for n in range(3)]
    assert together.tolist() == singly
    assert together[0] == 0.5 and together[1] != 0.5 and together[2] != 0.5


def test_the_fusion_uses_a_verifier_only_where_it_helps():
    """The verifier is accurate for the first class, and inverted for the second."""
    rng, samples, detections, outputs = np.random.default_rng(0), [], [], []
    xyxy = np.array([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [60, 0, 69, 9]], float)
    for index in range(100):
        samples.append(Sample(str(index), None, (100, 100), Annotations.from_boxes(xyxy[[0, 2]], np.eye(2))))
        scores = rng.uniform(0.1, 0.7, 4) + np.array([0.2, 0, 0.2, 0])
        detections.append(Detections(xyxy, scores[:, None] * np.repeat(np.eye(2), 2, 0)))
        logits = np.array([2, -2, -2, 2])[:, None] + rng.normal(0, 1, (4, 2))
        outputs.append(VerifierOutput(np.arange(4), logits, logits, np.zeros((4, 2, 4))))
    fusion = fit_fusion(Dataset(("a", "b"), samples), detections, outputs)
    assert sum(fusion.weights[0][1:3]) > 1
    assert fusion.weights[1] is None


def test_a_crop_and_its_rotated_copy_agree_on_the_edges():
    """The mock network returns the edges of the white square, in any orientation."""

    def predict_crops(crops):
        spans = [[np.flatnonzero(crop[..., 0].max(axis) > 200)[[0, -1]] + (0, 1) for axis in (0, 1)] for crop in crops]
        edges = np.array(spans).transpose(0, 2, 1).reshape(-1, 4) / 60 - 0.5
        return np.column_stack([np.zeros((len(crops), 2)), 10 * (edges - np.array([-1, -1, 1, 1]) / 3)])

    pixels = np.zeros((100, 100, 3), np.uint8)
    pixels[35:65, 26:60] = 255
    output = Verifier(predict_crops, 60, 1.5).score_boxes(
        DecodedImage(pixels, (100, 100), True), np.array([[30.0, 30, 70, 70]])
    )
    assert output.box_deltas[0, 0] == pytest.approx([-4, 5, -10, -5])


def limit_training_steps(monkeypatch, chunk_count):
    """Make one minute of the trainer's clock last `chunk_count` chunks of crops, whatever the machine's speed."""
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=itertools.count(0, 60 / chunk_count).__next__))


def test_run_trains_a_verifier_that_beats_the_detector(release_files, monkeypatch):
    """The stored detector is made class-blind, so a large gain is possible, and only from what the verifier learns."""
    path, class_count, input_count = Path("run/model.weights"), len(CLASSES), 24
    content = bytearray(path.read_bytes())
    last_layer = np.frombuffer(content, np.float32)[-(5 + class_count) * (1 + input_count) :]  # biases, then weights
    last_layer[5 : 5 + class_count], last_layer[-class_count * input_count :] = 0, 0
    path.write_bytes(content)
    Path("run/verifier.safetensors").unlink()
    limit_training_steps(monkeypatch, 8)
    api.run("dataset", "run", resume=True, verifier_minutes=1)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["split"] == "test"
    assert metrics["map"] > metrics["detector_alone"]["map"] + 0.25


def test_run_leaves_a_verifier_and_a_report(verified_run, synthetic_dataset, run_cli):
    status, printed, _ = run_cli("eval", synthetic_dataset, "--model", verified_run)
    assert (status, "AP alone" in printed, "test split" in printed) == (0, True, True)
    metrics, page = json.loads((verified_run / "metrics.json").read_text()), (verified_run / "report.html").read_text()
    assert list(metrics["classes"]) == list(CLASSES)
    assert metrics["detector_alone"]["map"] == api.evaluate(synthetic_dataset, model=verified_run, verify=False).map
    assert metrics["map"] == pytest.approx(api.evaluate(synthetic_dataset, model=verified_run).map)
    assert metrics["map"] > 0.8
    assert all(heading in page for heading in ("Training loss", "at each checkpoint", "detector alone", "Truths lost"))
    assert str(Path(api.__file__).parent).encode() not in (verified_run / "verifier.safetensors").read_bytes()


def test_every_label_of_a_multi_label_box_is_detected(verified_run, synthetic_dataset):
    model, multi_label_count = api.load(verified_run), 0
    for sample in read_dataset(synthetic_dataset).select_split("test").samples:
        detections = model(str(sample.image))
        for xyxy, labels in zip(sample.annotations.xyxy, sample.annotations.labels, strict=True):
            if labels.sum() > 1:
                multi_label_count += 1
                assert ((detections.scores[compute_iou(xyxy, detections.xyxy).argmax()] > 0) == labels).all()
    assert multi_label_count


def test_a_damaged_verifier(tmp_path, trained_run, synthetic_dataset):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "verifier.safetensors").write_bytes(b"damaged")
    with pytest.raises(api.CodebrimError, match="train it again"):
        api.evaluate(synthetic_dataset, model=run)


def test_extra_patches_are_labelled_in_the_runs_classes(tmp_path, trained_run, run_failing_command):
    for name in ("train/Positive/a.jpg", "train/Negative/b.jpg", "test/Negative/c.jpg"):
        write_image(tmp_path / "extra" / name)
    write_text(tmp_path / "extra/train/Negative/broken.jpg", "no image")
    issues = IssueLog()
    actual = {
        file.name: labels.tolist()
        for file, labels in read_extra_patches([tmp_path / "extra"], ("Spall", "Crack"), issues)
    }
    assert actual == {"train/Positive/a.jpg": [False, True], "train/Negative/b.jpg": [False, False]}
    assert len(issues["unreadable"]) == 1
    write_image(tmp_path / "extra/train/Moss/d.jpg")
    assert "Moss" in run_failing_command("verifier", trained_run, "--extra", tmp_path / "extra")


def test_a_detection_on_a_background_patch_has_no_target(tmp_path):
    write_image(tmp_path / "clean.png", pixels=np.full((50, 50, 3), 77, np.uint8))
    file = FileRef.from_path(tmp_path / "clean.png")
    write_image(tmp_path / "a.png", pixels=np.zeros((50, 50, 3), np.uint8))
    sample = Sample(
        "a", FileRef.from_path(tmp_path / "a.png"), (50, 50), Annotations.from_boxes([0, 0, 50, 50], [[True]])
    )
    false_positive = Detections(np.array([[20.0, 20, 30, 30]]), np.array([[0.9]]))
    for labels, min_iou in (([False], 0), ([True], 0.6)):
        stream = generate_examples([sample], [(file, np.array(labels))], lambda _: false_positive, None, 16, 0)
        examples = next(examples for examples in stream if len(examples.crops) and examples.crops[0, 8, 8, 0] > 50)
        overlap = compute_iou(examples.targets[0, 0], examples.targets[0, 1])
        assert overlap > min_iou if min_iou else overlap == 0


@pytest.mark.parametrize("seed", range(3))
def test_thresholds_give_the_target_precision_or_recall(seed):
    rng = np.random.default_rng(seed)
    scores = rng.random(300)
    is_correct = rng.random(300) < scores
    box = np.array([[0.0, 0, 9, 9]])
    detections = DetectionTable.from_detections([Detections(box, np.array([[score]])) for score in scores])
    ground_truth = GroundTruthTable.from_annotations(
        [Annotations.from_boxes(box[:count], np.ones((count, 1))) for count in is_correct.astype(int)]
    )
    points = compute_operating_points(detections, ground_truth, 1, 300)
    precisions, recalls, _ = precision_recall_curve(is_correct, scores)
    selected = scores >= select_thresholds(points, [0.25], ("a",), 0.8, None)[0]
    assert is_correct[selected].mean() >= 0.8
    assert selected[is_correct].mean() == recalls[precisions >= 0.8].max()
    selected = scores >= select_thresholds(points, [0.25], ("a",), None, 0.9)[0]
    assert selected[is_correct].mean() >= 0.9
    assert is_correct[selected].mean() == precisions[recalls >= 0.9].max()

    fractions, means = calibration_curve(is_correct, scores, n_bins=10)
    bins = compute_reliability(match_detections(detections, ground_truth, 1, PROTOCOLS["voc12"])[0])
    assert [(score_bin.hits, score_bin.score) for score_bin in bins] == [
        pytest.approx(pair) for pair in zip(fractions[1:], means[1:], strict=True)
    ]


def test_precision_and_recall_options(synthetic_dataset, trained_run, run_failing_command):
    result = api.evaluate(synthetic_dataset, model=trained_run, split="val", recall=0.5)
    assert all(0.5 <= score.recall < 0.9 for score in result.classes.values() if score.truths > 8)
    assert "between 0 and 1" in run_failing_command(
        "eval", synthetic_dataset, "--model", trained_run, "--precision", 90
    )
    assert "exclude" in run_failing_command(
        "eval", synthetic_dataset, "--model", trained_run, "--precision", 0.9, "--recall", 0.9
    )
    assert "no val figures" in run_failing_command(
        "eval", synthetic_dataset, "--model", trained_run / "model.weights", "--recall", 0.9
    )


def test_the_papers_cnn_as_verifier(release_files, run_cli, monkeypatch):
    assert get_verifier_recipe("cnn").crop_size == 227
    monkeypatch.setitem(RECIPES, "cnn", replace(RECIPES["cnn"], crop_size=35))
    limit_training_steps(monkeypatch, 1)
    assert run_cli("verifier", "run", "--model", "cnn", "--minutes", 1)[0] == 0
    spec = CropModelFile.read(Path("run/verifier.safetensors")).metadata.spec
    assert (spec.backbone, spec.side) == ("cnn", 35)
    detections = api.load("run")("dataset/images/p001.jpg")
    assert len(detections) and np.isfinite(detections.verifier_scores[detections.scores > 0]).all()


def test_an_unknown_backbone(trained_run, run_failing_command):
    assert "try vgg16" in run_failing_command("verifier", trained_run, "--model", "abacus")


def test_the_demo_draws_all_five_defects_and_multi_label_boxes(tmp_path):
    draw_dataset(tmp_path, 30)
    audit = api.check(tmp_path).as_dict()
    assert (audit["format"], audit["errors"]) == ("codebrim", 0)
    assert all(counts["all"] > 0 for counts in audit["labels"].values())
    assert audit["boxes_with_several_labels"] > 0
