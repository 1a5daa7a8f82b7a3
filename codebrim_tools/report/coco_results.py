"""An evaluation's detections as COCO results, with the ground truth that they refer to."""

from pathlib import Path

import msgspec
import numpy as np

from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.storage.sources import escape_surrogates
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset


def _list_ids(dataset: Dataset) -> tuple[list[int | str], list[int]]:
    """The image and category ids: those of the data's COCO file, else the images' names and 1, 2, ..."""
    samples, columns = dataset.samples, range(len(dataset.classes))
    image_ids = [sample.coco_id for sample in samples if sample.coco_id is not None]
    categories = samples[0].coco_categories or {}
    id_by_column = {column: category_id for category_id, column in categories.items()}
    is_one_file = len(set(image_ids)) == len(samples) and all(s.coco_categories == categories for s in samples)
    if is_one_file and id_by_column.keys() >= set(columns):
        return image_ids, [id_by_column[column] for column in columns]
    return [escape_surrogates(sample.name) for sample in samples], [column + 1 for column in columns]


def _to_xywh(xyxy: Array) -> list[list[float]]:
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).astype(float).round(4).tolist()


def write_coco_results(result: Evaluation, path: PathLike) -> None:
    """Write every scored detection to `path`, and the scored labels to `<stem>.ground_truth.json` beside it."""
    dataset, (image_ids, category_ids) = result.dataset, _list_ids(result.dataset)
    table, labels = result.scores.match_result.detections, dataset.build_ground_truth_table()
    detections = [
        {"image_id": image_ids[image], "category_id": category_ids[label], "bbox": bbox, "score": score}
        for image, label, bbox, score in zip(
            table.image, table.label, _to_xywh(table.xyxy), table.score.tolist(), strict=True
        )
    ]
    rows = zip(labels.image, labels.label, _to_xywh(labels.xyxy), labels.area.tolist(), labels.crowd, strict=True)
    ground_truth = {
        "info": {},
        "images": [
            {
                "id": image_id,
                "file_name": escape_surrogates(sample.name),
                "width": sample.size[0],
                "height": sample.size[1],
            }
            for image_id, sample in zip(image_ids, dataset.samples, strict=True)
        ],
        "categories": [{"id": key, "name": name} for key, name in zip(category_ids, dataset.classes, strict=True)],
        "annotations": [
            {"id": number, "image_id": image_ids[image], "category_id": category_ids[label]}
            | {"bbox": bbox, "area": area, "iscrowd": int(is_crowd)}
            for number, (image, label, bbox, area, is_crowd) in enumerate(rows, 1)
        ],
    }
    write_file(path, msgspec.json.encode(detections))
    write_file(Path(path).with_suffix(".ground_truth.json"), msgspec.json.encode(ground_truth))
