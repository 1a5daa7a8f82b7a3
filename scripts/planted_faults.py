"""How many of 100 injected label errors `check --model` ranks in its top 200, beside chance and cleanlab.

Usage: planted_faults.py DATA RUN [--splits val test] [--seeds 5] [--cleanlab PYTHON]

A third of the errors delete a box, a third shift it to an IoU of 0.2 to 0.5, and a third change its class. A ranked
entry recovers an error if its box has an IoU of 0.5 with the shifted or relabelled box, or with the box as it was.
cleanlab ranks boxes from the same detections, by its overlooked, badly located and swapped scores.
"""

import argparse
import pickle
import subprocess
import tempfile
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from codebrim_tools.converters.alignment import map_class_columns
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.scoring import map_samples, map_to_dataset_classes
from codebrim_tools.inference.suspects import find_suspects
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.tables import DetectionTable

ERROR_COUNT, RANK_LIMIT = 100, 200
KINDS = ("deleted", "shifted", "relabelled")
LabelError = tuple[str, str, Array]  # its kind, its image, and the box before and after
RankedBox = tuple[str, Array]  # an image name and a box

_CLEANLAB = """
import pickle, sys
from cleanlab.object_detection import rank
labels, predictions = pickle.load(open(sys.argv[1], "rb"))
inputs = {"labels": labels, "predictions": predictions}
thresholded = inputs | {"high_probability_threshold": float(sys.argv[2])}
kinds = (
    rank.compute_overlooked_box_scores(**thresholded),
    rank.compute_badloc_box_scores(**inputs),
    rank.compute_swap_box_scores(**thresholded),
)
scores = [[image_scores.tolist() for image_scores in kind] for kind in kinds]
pickle.dump(scores, open(sys.argv[1], "wb"))
"""


def inject_label_errors(dataset: Dataset, seed: int) -> tuple[Dataset, list[LabelError]]:
    rng, used_classes = np.random.default_rng(seed), np.flatnonzero(dataset.find_used_classes())
    samples = [replace(sample, annotations=deepcopy(sample.annotations)) for sample in dataset.samples]
    box_indices = [(sample, box) for sample in samples for box in range(len(sample.annotations))]
    label_errors = []
    for index, box_index in enumerate(rng.choice(len(box_indices), ERROR_COUNT, replace=False)):
        (sample, box), kind = box_indices[box_index], KINDS[index % 3]
        ground_truth = sample.annotations
        before = ground_truth.xyxy[box].copy()
        if kind == "shifted":
            while not 0.2 <= boxes.compute_iou(before, ground_truth.xyxy[box]) < 0.5:
                shift = rng.uniform(-0.7, 0.7, 2) * (before[2:] - before[:2])
                ground_truth.xyxy[box] = boxes.clip_boxes(before + np.tile(shift, 2), sample.size)
        else:
            other = rng.choice(used_classes[~ground_truth.labels[box, used_classes]])
            ground_truth.labels[box] = (np.arange(len(dataset.classes)) == other) & (kind == "relabelled")
        label_errors.append((kind, sample.name, np.stack([before, ground_truth.xyxy[box]])))
    samples = [replace(sample, annotations=sample.annotations[sample.annotations.labels.any(1)]) for sample in samples]
    return replace(dataset, samples=samples), label_errors


def count_recovered_errors(entries: list[RankedBox], label_errors: list[LabelError]) -> list[int]:
    """Return a count for each of KINDS."""
    recovered_kinds = [
        kind
        for kind, image, box_pair in label_errors
        if any(name == image and boxes.compute_iou(box, box_pair).max() >= 0.5 for name, box in entries[:RANK_LIMIT])
    ]
    return [recovered_kinds.count(kind) for kind in KINDS]


def rank_with_cleanlab(python: str, dataset: Dataset, table: DetectionTable, confidence: float) -> list[RankedBox]:
    table = table[np.argsort(table.label, kind="stable")]
    tables = [table[table.image == index] for index in range(len(dataset.samples))]
    labels = [{"bboxes": s.annotations.xyxy, "labels": s.annotations.labels.argmax(1)} for s in dataset.samples]
    classes = range(len(dataset.classes))
    predictions = [[np.column_stack([rows.xyxy, rows.score])[rows.label == k] for k in classes] for rows in tables]
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "exchange")
        path.write_bytes(pickle.dumps((labels, predictions)))
        subprocess.run([python, "-c", _CLEANLAB, path, str(confidence)], check=True)
        overlooked, located, swapped = pickle.loads(path.read_bytes())
    scored = []
    for sample, rows, missing, *label_scores in zip(dataset.samples, tables, overlooked, located, swapped, strict=True):
        for xyxy, scores in ((rows.xyxy, missing), (sample.annotations.xyxy, np.minimum(*label_scores))):
            scored += [(score, sample.name, box) for score, box in zip(scores, xyxy, strict=False) if score < 1]
    return [(name, box) for _, name, box in sorted(scored, key=lambda entry: entry[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("run")
    parser.add_argument("--splits", nargs="+", default=["val", "test"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cleanlab", metavar="PYTHON", help="a Python that has cleanlab")
    options = parser.parse_args()
    dataset = read_dataset(options.data)
    dataset = replace(dataset, samples=[sample for sample in dataset.samples if sample.split in options.splits])
    predictor = load_model(options.run)
    columns = map_class_columns(predictor.classes, dataset, options.run)
    images = [image for _, (image, _) in map_samples(predictor, dataset, lambda _, image: image)]
    detections = [predictor.run_stages(image).final for image in images]
    table = map_to_dataset_classes(detections, columns)
    results: dict[str, list[list[int]]] = {}
    for seed in range(options.seeds):
        corrupted, label_errors = inject_label_errors(dataset, seed)
        suspects = []
        for inputs in zip(corrupted.samples, images, detections, strict=True):
            suspects += find_suspects(predictor, *inputs, corrupted.classes, columns)
        suspects.sort(key=lambda suspect: -suspect.score)
        labels = [(sample.name, box) for sample in corrupted.samples for box in sample.annotations.xyxy]
        rankings = {
            "check --model": [(suspect.image, np.array(suspect.box)) for suspect in suspects],
            "chance: labels at random": [labels[n] for n in np.random.default_rng([seed, 1]).permutation(len(labels))],
        }
        for confidence in (0.95, 0.5, 0.2) if options.cleanlab else ():  # the first is its default
            ranking = rank_with_cleanlab(options.cleanlab, corrupted, table, confidence)
            rankings[f"cleanlab, confidence {confidence}"] = ranking
        for name, entries in rankings.items():
            results.setdefault(name, []).append(count_recovered_errors(entries, label_errors))
    for name, counts in results.items():
        kinds = ", ".join(f"{mean:.1f} {kind}" for kind, mean in zip(KINDS, np.mean(counts, 0), strict=True))
        totals = np.sum(counts, 1)
        print(f"{name}: {totals.mean():.1f} of {ERROR_COUNT} ({kinds}); by seed {totals.tolist()}")


if __name__ == "__main__":
    main()
