"""Matching the images and classes of detections to those of a dataset."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from codebrim_tools.converters.pairing import ImageIndex, get_unique_match, select_best_references
from codebrim_tools.converters.record import MAX_FRACTION, NORMALIZED_PROBLEM
from codebrim_tools.converters.results import ParsedResults
from codebrim_tools.converters.yolo_layouts import select_layout
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.boxes import Array, compute_iou
from codebrim_tools.structures.class_names import map_class_names
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.logging import logger

_CHECKED_DETECTION_COUNT = 200


def map_class_columns(names: Sequence[str], dataset: Dataset, origin: object) -> Array:
    """The dataset's column for each of a model's or file's class `names`; -1 for a class that it does not have."""
    columns = map_class_names(names, dataset.classes, exact=True)
    if unknown := [name for name, column in zip(names, columns, strict=True) if column < 0]:
        missing = [name for name in compress(dataset.classes, dataset.find_used_classes()) if name not in names]
        if missing or len(unknown) == len(names):
            raise CodebrimError(
                f"{origin}: class names differ: only here: {format_name_list(unknown, 10)}; only in the data: "
                f"{format_name_list(missing, 10) or 'none'}; rename the data's with --classes New=Old,..."
            )
        logger.warning("Not scored, since the data has no such class: %s", format_name_list(unknown, 10))
    return np.array(columns, int)


def _list_offsets(ids: list[int], dataset: Dataset) -> list[int]:
    """Those of 0 and 1 from which `ids` can count the classes."""
    return [offset for offset in (0, 1) if all(0 <= key - offset < len(dataset.classes) for key in ids)]


def _map_category_ids(ids: list[int], dataset: Dataset, scored: Dataset, path: PathLike, first_id: int | None) -> Array:
    """The column of each category id. The scored COCO files define the ids; otherwise they count from 0 or 1."""
    mappings = {id(sample.coco_categories): sample.coco_categories for sample in scored.samples}
    if any(mappings.values()) and first_id is None:
        columns = [{mapping[key] for mapping in mappings.values() if mapping and key in mapping} for key in ids]
        if unknown := format_name_list([str(key) for key, column in zip(ids, columns, strict=True) if not column]):
            raise CodebrimError(f"{path}: category ids {unknown} are not in the data; give --first-id 0 or 1")
        if any(len(candidates) > 1 for candidates in columns):
            raise CodebrimError(f"{path}: the category ids differ between the data's COCO files; score one --split")
        return np.array([candidates.pop() for candidates in columns], int)
    offsets = [offset for offset in _list_offsets(ids, dataset) if first_id in (None, offset)]
    if len(offsets) > 1:
        is_used = dataset.find_used_classes()
        offsets = [offset for offset in offsets if is_used[np.array(ids, int) - offset].all()] or offsets
    if not offsets:
        raise CodebrimError(f"{path}: category ids {min(ids)} to {max(ids)} do not fit {len(dataset.classes)} classes")
    if len(offsets) > 1 and ids:
        raise CodebrimError(f"{path}: its category ids could count from 0 or from 1; say which with --first-id")
    return np.array(ids, int) - offsets[0]


def _validate_category_columns(
    rows: DetectionTable, ids: list[int], columns: Array, scored: Dataset, path: PathLike
) -> None:
    """Reject `columns` if the best detections agree far better with the labels when `ids` count from 0 or from 1.

    The `label` of `rows` indexes `ids`.
    """
    alternatives = [np.array(ids, int) - offset for offset in _list_offsets(ids, scored)]
    if all(np.array_equal(alternative, columns) for alternative in alternatives):
        return
    overlaps = np.zeros((len(ids), len(scored.classes) + 1), int)  # the last column is that of unselected classes
    candidates = np.flatnonzero(rows.image >= 0)
    for row in candidates[np.argsort(-rows.score[candidates])[:_CHECKED_DETECTION_COUNT]]:
        annotations = scored.samples[rows.image[row]].annotations
        overlaps[rows.label[row], :-1] += annotations.labels[compute_iou(rows.xyxy[row], annotations.xyxy) >= 0.5].any(
            0
        )
    agreement, *others = (overlaps[range(len(ids)), mapping].sum() for mapping in (columns, *alternatives))
    if max(others) > 2 * agreement:
        raise CodebrimError(
            f"{path}: its category ids seem to be off by one; say where they start with --first-id 0 or 1"
        )


def _match_image_ids(ids: list[str], dataset: Dataset, scored: Dataset) -> dict[str, list[str]] | None:
    """The images of each of `ids`, all read as COCO ids or all as numeric stems; None if neither fits every one."""

    def group_names(samples: list[Sample], by_stem: bool) -> dict[str, list[str]]:
        names = defaultdict(list)
        for sample in samples:
            stem = sample.name.rpartition("/")[2].partition(".")[0]
            names[(stem.lstrip("0") or "0") if by_stem else str(sample.coco_id)].append(sample.name)
        return names

    all_ids = group_names(dataset.samples, by_stem=False)
    # Where each split's file counts from 1, an id of another split is weaker evidence than a stem of this one.
    are_unique = len(all_ids) == len(dataset.samples)
    readings = [group_names(scored.samples, by_stem=False), group_names(scored.samples, by_stem=True)]
    readings.insert(1 if are_unique else 2, all_ids)
    for names in [*readings, group_names(dataset.samples, by_stem=True)]:
        if names.keys() >= set(ids):
            return names
    return None


def _map_image_rows(results: ParsedResults, dataset: Dataset, scored: Dataset, path: PathLike) -> Array:
    """The row in `scored` of each image that the results name; -1 for one that is not scored."""
    row_by_name = {sample.name: row for row, sample in enumerate(scored.samples)}
    references = list(map(str, results.images))
    matches = _match_image_ids(references, dataset, scored) if results.by_id else None
    matches = matches or ImageIndex(sample.name for sample in dataset.samples).find_all_images(references)
    unknown = {reference for reference in references if not matches[reference]}
    references_by_image = defaultdict(list)
    for reference in references:
        if image := get_unique_match([name for name in matches[reference] if name in row_by_name], path, reference):
            references_by_image[image].append(reference)
    row_by_reference: dict[str, int] = {}
    for image, candidates in references_by_image.items():
        best = select_best_references(candidates, image, path) if len(candidates) > 1 else candidates
        row_by_reference |= dict.fromkeys(best, row_by_name[image])
        unknown |= set(candidates) - set(best)
    if results.by_id and unknown:
        raise CodebrimError(
            f"{path}: its image ids are neither all ids nor all stems of the data, which has no "
            f"{format_name_list(sorted(unknown))}; give the COCO file that they refer to"
        )
    if references and not row_by_reference:
        raise CodebrimError(
            f"{path}: none of its images ({format_name_list(references, 3)}) is among the "
            f"{len(row_by_name)} that are scored ({format_name_list(list(row_by_name), 2)}); check DATA and --split"
        )
    if unknown:
        names = format_name_list(sorted(unknown))
        logger.warning("%s: %d images are not in the data, and are not scored: %s", path, len(unknown), names)
    return np.array([row_by_reference.get(reference, -1) for reference in references], int)


def align_results(
    results: ParsedResults, dataset: Dataset, scored: Dataset, path: PathLike, first_id: int | None = None
) -> DetectionTable:
    """The `results` from `path` that concern the images of `scored`, a subset of `dataset`, in their pixels."""
    ids = [label for label in results.labels if isinstance(label, int)]
    if has_ids := len(ids) == len(results.labels):
        columns = _map_category_ids(ids, dataset, scored, path, first_id)
    else:
        columns = map_class_columns(list(map(str, results.labels)), dataset, path)
    parsed = results.rows
    if not np.isfinite(parsed.xyxy.sum() + parsed.score.sum()):
        raise CodebrimError(f"{path}: a score or a corner is NaN or infinite; export it again")
    if any((parsed.xyxy[:, 2 + axis] < parsed.xyxy[:, axis]).any() for axis in (0, 1)):
        raise CodebrimError(f"{path}: a box has a negative width or height; check the order of its four numbers")
    if not results.relative and len(parsed) and parsed.xyxy.max() <= MAX_FRACTION and (parsed.xyxy % 1).any():
        raise CodebrimError(f"{path}: {NORMALIZED_PROBLEM}")
    image_rows = _map_image_rows(results, dataset, scored, path)[parsed.image]
    if has_ids and first_id is None:
        _validate_category_columns(replace(parsed, image=image_rows), ids, columns, scored, path)
    rows = DetectionTable(image_rows, columns[parsed.label], parsed.xyxy, parsed.score)
    if results.layouts:
        layout = select_layout(results.layouts, rows.image, rows.label, scored.samples, path)
        rows = replace(rows, xyxy=layout.xyxy, score=layout.score)
        if layout is not results.layouts[0]:
            logger.warning("%s: the rows are read as `%s`, which agrees with the labels", path, layout.columns)
    if not (keep := (rows.image >= 0) & (rows.label >= 0)).all():
        rows = rows[keep]
    if results.relative:
        rows.xyxy[:] *= np.array([sample.size * 2 for sample in scored.samples])[rows.image]
    return rows
