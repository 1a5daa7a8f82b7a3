"""Metrics against published values, pycocotools, scikit-learn and slow, obvious versions."""

import json

import numpy as np
import pytest
from builders import write_text
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import precision_recall_curve

from codebrim_tools import api
from codebrim_tools.eval import bootstrap, error_analysis
from codebrim_tools.eval.protocols import PROTOCOLS, match_detections
from codebrim_tools.eval.scores import choose_thresholds, compute_curves, score_detections
from codebrim_tools.structures.boxes import compute_area, compute_iou
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable

BOX, ADJACENT, FAR = [0, 0, 10, 10], [6, 0, 16, 10], [50, 50, 60, 60]


def make_detections(*rows):
    """Each is (image, label, box, score)."""
    image, label, xyxy, scores = zip(*rows, strict=True) if rows else ((),) * 4
    return DetectionTable(
        np.array(image, int), np.array(label, int), np.array(xyxy, float).reshape(-1, 4), np.array(scores)
    )


def make_ground_truth(*rows, difficult=()):
    table = make_detections(*[(*row, 0) for row in rows])
    flags = np.isin(np.arange(len(table)), difficult)
    return GroundTruthTable(
        table.image, table.label, table.xyxy, flags, np.zeros(len(table), bool), compute_area(table.xyxy)
    )


def score_tables(detections, ground_truth, protocol="voc12", classes="a"):
    return score_detections(detections, ground_truth, tuple(classes), PROTOCOLS[protocol], [0.25] * len(classes))


@pytest.mark.parametrize(
    ("protocol", "overlap", "expected"),
    [("voc07", 0.5, 0.8864), ("voc12", 0.5, 0.8958), ("voc07", 0.75, 0.4924), ("voc12", 0.75, 0.5097)],
)
def test_padillas_toy_example(shared_data, protocol, overlap, expected):
    root = shared_data / "metrics/toyexample"
    result = api.evaluate(
        root / "gts_coco_format", detections=root / "dets_coco_format", protocol=protocol, iou=overlap
    )
    assert round(result.map, 4) == expected


def test_cocos_twelve_figures(shared_data):
    root = shared_data / "metrics/coco"
    result = api.evaluate(root / "truth.json", detections=root / "detections.json", protocol="coco")
    expected = (
        "0.503647 0.696973 0.571667 0.593252 0.557991 0.489363 0.386813 0.593680 0.595353 0.654764 0.603130 0.553744"
    )
    assert [f"{value:.6f}" for value in result.scores.coco.values()] == expected.split()


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_pycocotools(tmp_path, seed):
    """Boxes on a coarse grid and scores of one digit make ties of IoU and of score common."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.arange(5, 5 + rng.integers(1, 12))).tolist()

    def make_entry():
        bbox = (16 * np.concatenate([rng.integers(-1, 4, 2), rng.integers(1, 9, 2)])).tolist()
        return {"image_id": int(rng.choice(ids)), "category_id": int(rng.choice([2, 7, 90])), "bbox": bbox}

    annotations = [make_entry() for _ in range(rng.integers(0, 80))]
    detections = [make_entry() for _ in range(rng.choice([1, 30, 900]))] + [dict(record) for record in annotations[::2]]
    for index, record in enumerate(annotations, 1):
        record |= {
            "id": index,
            "iscrowd": int(rng.random() < 0.15),
            "area": record["bbox"][2] * record["bbox"][3] / rng.integers(1, 3),
        }
    for record in detections:
        record["score"] = round(rng.random(), 1)
    images = [{"id": index, "file_name": f"{rng.integers(1e9)}.jpg", "width": 150, "height": 150} for index in ids]
    categories = [{"id": index, "name": f"c{index}"} for index in (90, 2, 7, 11)]
    path = write_text(
        tmp_path / "t.json",
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}),
    )
    result = api.evaluate(path, detections=write_text(tmp_path / "d.json", json.dumps(detections)), protocol="coco")

    reference = COCO(path)
    scorer = COCOeval(reference, reference.loadRes(detections), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert np.nan_to_num(list(result.scores.coco.values()), nan=-1) == pytest.approx(scorer.stats, abs=1e-6)


def make_random_case(seed, digits=9):
    rng = np.random.default_rng(seed)

    def make_rows(count):
        corners = rng.integers(0, 6, (count, 2))
        xyxy = np.concatenate([corners, corners + rng.integers(5, 10, (count, 2))], 1)
        return list(zip(rng.integers(6, size=count), rng.integers(2, size=count), xyxy, strict=True))

    detections = make_detections(*[(*row, round(rng.random(), digits)) for row in make_rows(120)])
    return detections, make_ground_truth(*make_rows(40), difficult=range(0, 40, 7))


@pytest.mark.parametrize("seed", range(10))
def test_voc_agrees_with_the_devkits_loop_and_scikit_learns_curve(seed):
    detections, ground_truth = make_random_case(seed, digits=1)
    result = score_tables(detections, ground_truth, classes="ab")
    for label, score in enumerate(result.classes.values()):
        matched, is_correct, scores = set(), [], []
        for row in np.argsort(-detections.score):
            if detections.label[row] == label:
                overlap = (
                    compute_iou(detections.xyxy[row], ground_truth.xyxy)
                    * (ground_truth.image == detections.image[row])
                    * (ground_truth.label == label)
                )
                best = overlap.argmax() if overlap.max() >= 0.5 else None
                if best is None or not ground_truth.difficult[best]:
                    is_correct.append(best is not None and best not in matched)
                    scores.append(detections.score[row])
                    matched.add(best)
        precision, recall, _ = precision_recall_curve(is_correct, scores)
        recall = recall * sum(is_correct) / ((ground_truth.label == label) & ~ground_truth.difficult).sum()
        assert score.ap == pytest.approx((-np.diff(recall) * np.maximum.accumulate(precision[:-1])).sum())


@pytest.mark.parametrize("protocol", ["voc12", "voc07", "darknet"])
def test_equal_scores_give_one_ap_in_either_order(protocol):
    rows = [(0, 0, BOX, 0.5), (0, 0, FAR, 0.5)]
    assert [
        score_tables(make_detections(*ordered), make_ground_truth((0, 0, BOX)), protocol).map
        for ordered in (rows, rows[::-1])
    ] == [0.5, 0.5]


def test_a_false_positive_on_a_defect_free_image_counts():
    result = score_tables(make_detections((1, 0, BOX, 0.9), (0, 0, BOX, 0.8)), make_ground_truth((0, 0, BOX)))
    score = result.classes["a"]
    assert (score.ap, score.precision, score.recall, score.f1) == pytest.approx((0.5, 0.5, 1, 2 / 3))


def test_a_class_without_ground_truth_is_undefined_except_under_darknet():
    case = make_detections((0, 0, BOX, 0.9), (0, 1, BOX, 0.9)), make_ground_truth((0, 0, BOX))
    assert np.isnan(score_tables(*case, classes="ab").classes["b"].ap)
    assert [score_tables(*case, protocol, "ab").map for protocol in ("voc12", "coco", "darknet")] == [1, 1, 0.5]


def test_difficult_boxes_and_an_iou_of_exactly_a_half():
    case = make_detections((0, 0, BOX, 0.9)), make_ground_truth((0, 0, BOX), (0, 0, FAR), difficult=[1])
    assert [score_tables(*case, protocol).map for protocol in ("voc12", "voc07", "darknet")] == [1, 1, 0.5]
    case = make_detections((0, 0, [0, 0, 10, 5], 0.9)), make_ground_truth((0, 0, BOX))
    assert [score_tables(*case, protocol).map for protocol in ("voc12", "darknet")] == [1, 0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_detections_score_zero(protocol):
    assert score_tables(make_detections(), make_ground_truth((0, 0, BOX)), protocol).map == 0


def test_the_chosen_threshold_gives_the_best_f1():
    detections, ground_truth = make_random_case(0)
    chosen = choose_thresholds(detections, ground_truth, 3)
    result = score_detections(detections, ground_truth, tuple("abc"), PROTOCOLS["voc12"], chosen)
    assert [score.f1 for score in result.classes.values()][:2] == [
        curve.f1.max() for curve in compute_curves(result.match_result)[:2]
    ]
    assert chosen[2] == 0.25


@pytest.mark.parametrize("protocol", ["voc12", "voc07", "darknet"])
def test_a_resample_scores_like_its_repeated_images(protocol):
    detections, ground_truth = make_random_case(1, digits=1)
    weights = bootstrap.sample_image_weights(6)[:, :5]
    actual = bootstrap.resample_aps(match_detections(detections, ground_truth, 2, PROTOCOLS[protocol])[0], weights)
    for column, counts in enumerate(weights.T.astype(int)):
        images = np.repeat(np.arange(6), counts)
        copies = []
        for rows in (detections, ground_truth):
            new_index, index = np.nonzero(images[:, None] == rows.image)
            copies.append(rows[index])
            copies[-1].image[:] = new_index
        assert actual[:, column] == pytest.approx(
            match_detections(*copies, 2, PROTOCOLS[protocol])[0].average_precisions[:, 0]
        )


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("wrong_class", [(1, 1, BOX, 0.9)]),
        ("loose_box", [(1, 0, ADJACENT, 0.9)]),
        ("duplicate", [(0, 0, BOX, 0.7), (1, 0, BOX, 0.6)]),
        ("background", [(1, 0, FAR, 0.9), (1, 0, BOX, 0.6)]),
        ("missed", []),
    ],
)
def test_a_single_error_accounts_for_all_lost_map(kind, rows):
    result = score_tables(
        make_detections((0, 0, BOX, 0.8), *rows), make_ground_truth((0, 0, BOX), (1, 0, BOX)), classes="ab"
    )
    lost = error_analysis.compute_map_loss(result.match_result, error_analysis.classify_errors(result.match_result))
    assert result.map < 1
    assert lost == pytest.approx(dict.fromkeys(lost, 0) | {kind: 1 - result.map})


def test_confusion_with_several_labels_on_a_box():
    ground_truth = make_ground_truth((0, 0, BOX), (0, 1, BOX), (1, 0, BOX), (1, 1, BOX), (2, 0, BOX))
    detections = make_detections(
        *[(*row, 0.9) for row in [(0, 0, BOX), (0, 1, BOX), (1, 0, BOX), (1, 2, BOX), (2, 1, FAR)]]
    )
    result = score_tables(detections, ground_truth, classes="abc")
    assert error_analysis.compute_confusion_matrix(result.match_result, result.thresholds).tolist() == [
        [2, 0, 0, 1],
        [0, 1, 1, 0],
        [0, 0, 0, 0],
        [0, 1, 0, 0],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_confusion_adds_up(seed):
    result = score_tables(*make_random_case(seed), classes="ab")
    matrix = error_analysis.compute_confusion_matrix(result.match_result, result.thresholds)
    assert matrix.sum(1)[:2].tolist() == [score.truths for score in result.classes.values()]
    assert matrix.sum(0)[:2].tolist() == [
        score.true_positives + score.false_positives for score in result.classes.values()
    ]


def test_ap_by_fraction_of_the_image():
    result = score_tables(make_detections((0, 0, BOX, 0.9)), make_ground_truth((0, 0, BOX), (1, 0, BOX))).match_result
    sized = error_analysis.compute_ap_by_size(result, np.array([[1000, 1000], [20, 20]]))
    assert [aps[0] for aps, _ in sized.values()] == pytest.approx([1, np.nan, 0], nan_ok=True)
