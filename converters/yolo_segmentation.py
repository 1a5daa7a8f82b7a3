"""Writing Ultralytics' segmentation rows: `class x1 y1 x2 y2 ...`, as fractions of the upright image."""

from collections.abc import Iterable, Iterator

from codebrim_tools.converters import yolo
from codebrim_tools.converters.shapes import list_instance_polygons
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.issues import IssueLog

get_image_path = yolo.get_image_path


def format_label_text(sample: Sample) -> str:
    """One row for each label of each connected part of a mask."""
    annotations, rows = sample.annotations, []
    for row in (~annotations.crowd).nonzero()[0].tolist():
        for polygon in list_instance_polygons(annotations, row):
            text = " ".join(f"{value:.6f}" for value in (polygon / sample.size).clip(0, 1).ravel().tolist())
            rows += [f"{label} {text}\n" for label in annotations.labels[row].nonzero()[0]]
    return "".join(rows)


def generate_sample_files(dataset: Dataset, samples: Iterable[Sample]) -> Iterator[tuple[str, str | bytes]]:
    return ((yolo.get_label_path(sample), format_label_text(sample)) for sample in samples)


def generate_dataset_files(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    """Without obj.data, since darknet would read each polygon as boxes."""
    for sample in dataset.samples:
        issues["mask_missing"] += [sample.name] * sample.annotations.count_plain_boxes()
    files = yolo.generate_dataset_files(dataset, issues)
    return ((name, content) for name, content in files if name != "obj.data")
