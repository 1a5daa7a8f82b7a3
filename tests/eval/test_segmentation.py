"""Mask scores, cell scores and unannotated classes, against counts derived by hand."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from builders import write_image

from codebrim_tools import api
from codebrim_tools.cli.evaluation import print_evaluation
from codebrim_tools.eval.protocols import PROTOCOLS, compute_mean_ap
from codebrim_tools.eval.segmentation import CellScore, SegmentationCounts
from codebrim_tools.inference.scoring import score_model
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.masks import BitmapMask, build_mask_column
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable

CLASSES, SIZE = ("Crack", "Spallation"), (128, 64)


def make_masks(xyxy):
    return build_mask_column(
        BitmapMask.from_array(np.ones((y2 - y1, x2 - x1), bool), x1, y1) for x1, y1, x2, y2 in xyxy
    )


def make_annotations(xyxy, labels, **changes):
    return replace(Annotations.from_boxes(xyxy, labels), **{"masks": make_masks(xyxy)} | changes)


def make_detections(xyxy, scores):
    return Detections(np.reshape(xyxy, (-1, 4)).astype(float), np.reshape(scores, (-1, 2)), make_masks(xyxy))


def compute_scores(*pairs):
    counts = (SegmentationCounts.from_image(*pair, [0.5, 0.5], CLASSES, SIZE) for pair in pairs)
    return sum(counts, SegmentationCounts()).compute_scores()


def score_double(tmp_path, classes, annotations, detections):
    """Score a model that has only a segmenter, and always returns `detections`."""
    predictor = SimpleNamespace(
        classes=CLASSES,
        thresholds=[0.5, 0.5],
        segmenter=SimpleNamespace(metadata=SimpleNamespace(inspected_classes=CLASSES)),
        run_stages=lambda _: SimpleNamespace(detector_only=detections[:0], final=detections),
        enhance_image=lambda image: image,
        **dict.fromkeys(("run", "verifier_stage", "get_decode_size")),
        **dict.fromkeys(("not_inspected", "unverified"), ()),
    )
    sample = Sample("a.jpg", FileRef.from_path(write_image(tmp_path / "a.jpg", SIZE)), SIZE, annotations)
    return score_model(predictor, "double", Dataset(classes, [sample]), "all", PROTOCOLS["voc12"])


def test_pixel_iou_is_summed_over_images_and_skips_unannotated_ones():
    small, large = (0, 0, 10, 10), (0, 0, 30, 10)
    scores = compute_scores(
        (make_annotations([small], [[0, 1]]), make_detections([small], [0, 0.9])),
        (make_annotations([large], [[0, 1]]), make_detections([large], [0, 0.4])),
        (
            make_annotations([small], [[1, 0]], annotated_classes=np.array([True, False])),
            make_detections([large], [0, 1]),
        ),
        (make_annotations([small], [[0, 1]], masks=None), make_detections([large], [0, 1])),
    )
    score = scores.masks["Spallation"]
    assert (score.iou, score.image_count, score.image_recall) == (0.25, 2, 0.5)
    assert np.isnan(score.centerline_f1)
    assert scores.masks["Crack"].centerline_f1 == 0


def test_centerline_matches_within_four_pixels():
    detections = make_detections([(0, 14, 46, 15), (0, 40, 46, 41)], [[1, 0], [1, 0]])
    score = compute_scores((make_annotations([(0, 10, 92, 11)], [[1, 0]]), detections)).masks["Crack"]
    assert (score.iou, score.centerline_precision, score.centerline_recall, score.centerline_f1) == (0, 0.5, 0.5, 0.5)


def test_detections_of_an_unannotated_class_are_not_false_positives():
    labelled = make_annotations([(0, 0, 10, 10)], [[0, 1]])
    detections = [make_detections([(0, 0, 10, 10)], [0, 0.5]), make_detections([(0, 0, 10, 10)], [0, 0.9])]
    for annotated_classes, expected_map in ((None, 0.5), (np.array([True, False]), 1)):
        ground_truth = GroundTruthTable.from_annotations(
            [labelled, replace(labelled[:0], annotated_classes=annotated_classes)]
        )
        assert compute_mean_ap(DetectionTable.from_detections(detections), ground_truth, 2)[0] == expected_map


def test_cell_data_is_reported_without_box_ap(tmp_path, capsys):
    cells = [(x, 0, x + 32, 64) for x in range(0, 128, 32)]
    annotations = make_annotations(cells, [[1], [1], [0], [0]], masks=None, has_cells=True)
    detections = make_detections([(10, 20, 39, 21), (0, 0, 9, 9), (50, 9, 60, 20)], [[0.9, 0], [0, 0.9], [0, 0.6]])
    result = score_double(tmp_path, ("cracked",), annotations, detections)
    assert result.segmentation.cells == {"Crack": CellScore(2, 0.5, 2, 0)}
    print_evaluation(result)
    paths = {name: tmp_path / f"report.{name}" for name in ("json", "html", "csv", "markdown", "latex")}
    api.write_report(result, **paths)
    metrics = json.loads(paths.pop("json").read_text())
    assert (metrics["map"], metrics["other_findings_per_image"]) == (None, {"Spallation": 2})
    for text in (capsys.readouterr().out, *(path.read_text() for path in paths.values())):
        assert "flagged" in text.lower() and "mAP" not in text


def test_a_segmenter_is_scored_on_the_classes_that_it_shares_with_the_data(tmp_path):
    annotations = make_annotations([(0, 0, 20, 10), (50, 0, 60, 10)], [[0, 1], [1, 0]])
    detections = make_detections([(0, 0, 15, 10)], [0, 0.9])
    result = score_double(tmp_path, ("Graffiti", "spalling"), annotations, detections)
    assert (result.not_inspected, result.classes["spalling"].ap) == (("Graffiti",), 1)
    assert result.as_dict()["masks"]["Spallation"]["iou"] == 0.75
    api.write_report(result, html=tmp_path / "report.html")
    assert "Pixel IoU" in (tmp_path / "report.html").read_text()
    with pytest.raises(api.CodebrimError, match="none of the data's classes"):
        score_double(tmp_path, ("Graffiti", "Moss"), annotations, detections)
