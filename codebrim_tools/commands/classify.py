"""Using a classifier: `classify eval` and `classify predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from codebrim_tools.artifacts.classifier_directory import ClassifierRecord, find_classifier_file, read_classifier_record
from codebrim_tools.artifacts.crop_model import CropModelMetadata
from codebrim_tools.commands.evaluation_result import plot_available_charts
from codebrim_tools.converters.originals import identify_image
from codebrim_tools.converters.patches import limit_patches, read_patches
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.eval.classification import Classification, decide_labels
from codebrim_tools.imaging.discovery import find_images
from codebrim_tools.imaging.image_io import read_image, read_image_bytes, resize_image
from codebrim_tools.inference import split_selection
from codebrim_tools.inference.classifier import load_classifier
from codebrim_tools.inference.split_selection import (
    SplitDigests,
    parse_split_name,
    read_split_digests,
    select_unseen_images,
)
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.spreadsheet import format_csv
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_background, map_class_names
from codebrim_tools.structures.dataset import SPLITS
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.patches import PatchDataset
from codebrim_tools.system.errors import CodebrimError, format_name_list, validate_minimums
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.system.summary import format_summary, summarize_fields
from codebrim_tools.training.classifier.patch_store import load_patches

if TYPE_CHECKING:
    from codebrim_tools.report.figures import Chart, ChartFigure

_MAX_SIZE_RATIO = 4  # of an image to the training patches, above which `predict` warns
_BATCH_SIZE = 64


def _map_to_model_classes(data: PatchDataset, metadata: CropModelMetadata, model: PathLike) -> PatchDataset:
    """`data` with the classes of `metadata`. Patches that have none of them are left out."""
    columns, patches = map_class_names(data.classes, metadata.classes), []
    for patch in data.patches:
        if labels := tuple(sorted({columns[label] for label in patch.labels} - {-1})):
            patches.append(replace(patch, labels=labels))
        else:
            data.issues["unknown_class"].append(patch.name)
    only_background = all(is_background(metadata.classes[label]) for patch in patches for label in patch.labels)
    if not patches or (only_background and data.issues["unknown_class"]):
        expected, actual = (format_name_list(list(source.classes), 9) for source in (metadata, data))
        raise CodebrimError(
            f"{model}: its classes ({expected}) have no defect in common with the data's ({actual}); "
            "rename those with --classes"
        )
    if not metadata.multi_label and any(len(patch.labels) > 1 for patch in patches):
        raise CodebrimError(f"{model}: gives one label, and some patches have several; choose classes with --classes")
    return PatchDataset(metadata.classes, patches, metadata.multi_label, data.issues)


def _read_classifier_digests(model: PathLike) -> SplitDigests:
    """The digests of a classifier's images; for a verifier, those of its run."""
    directory = find_classifier_file(Path(model)).parent
    if record := read_classifier_record(directory):
        return {split: set(record.photos.get(split, ())) for split in SPLITS}
    return read_split_digests(directory)


def _select_patches(
    source: PatchDataset, split: str | None, split_digests: SplitDigests, data: PathLike
) -> tuple[PatchDataset, str]:
    """The patches to score, and the name of that selection. See `select_unseen`."""
    has_splits = source.has_splits
    if has_splits:
        split = split_selection.choose_source_split({patch.split for patch in source.patches}, split, data)
        source = source if split == "all" else source.select_split(split)
    files = list(dict.fromkeys(patch.image for patch in source.patches))
    reader = map_readable_images(lambda f: identify_image(read_image_bytes(f)), files, "identifying", source.issues)
    identities = dict(reader)
    patches = [patch for patch in source.patches if patch.image in identities]
    if not patches:
        raise CodebrimError(f"no patch can be read; the first: {source.issues['unreadable'][0]}")
    images = [(patch.name, identities[patch.image].aliases) for patch in patches]
    indices, split = select_unseen_images(images, [split_digests], split, has_splits, source.issues, data)
    return replace(source, patches=[patches[index] for index in indices]), split


@dataclass(frozen=True)
class ClassificationResult(Classification):
    record: ClassifierRecord | None = None  # None for a verifier

    def __repr__(self) -> str:
        return format_summary(
            self, source=self.source, split=self.split, patches=len(self.data.patches), accuracy=self.accuracy
        )

    def to_pandas(self) -> pd.DataFrame:
        """A row for each class."""
        return pd.DataFrame.from_dict(self.classes, orient="index").rename_axis("class")

    def build_charts(self, with_training: bool = True) -> list["Chart"]:
        from codebrim_tools.report.charts import build_classifier_charts  # matplotlib is slow to import

        return build_classifier_charts(self, self.record if with_training else None)

    def plot(self) -> "ChartFigure":
        """The learning curves and the ROC curves."""
        return plot_available_charts(self.build_charts(), self.source)


def evaluate_classifier(
    data: PathLike,
    model: PathLike,
    *,
    split: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    read: ReadOptions | None = None,
) -> ClassificationResult:
    """Score a classifier on a split of `data`: by default `test`, or every patch if there are no splits.

    Patches of images that `model` was trained or tuned on are left out and counted, unless `split` is `all` or `train`.
    """
    validate_minimums(limit=(limit, 1))
    split, classifier = parse_split_name(split), load_classifier(model, device)
    split_digests = _read_classifier_digests(model)
    selected, split = _select_patches(read_patches(data, read), split, split_digests, data)
    selected = _map_to_model_classes(selected, classifier.metadata, model)
    store = load_patches(limit_patches(selected, limit, 0) if limit else selected, classifier.metadata.spec.side)
    probabilities = classifier.predict_probabilities(store.pixels, np.arange(len(store.pixels)))
    warnings = split_selection.describe_seen_images(store.aliases, split_digests, "patches")
    record = read_classifier_record(find_classifier_file(Path(model)).parent)
    return ClassificationResult(str(model), split, store.data, probabilities, warnings, record)


@dataclass(frozen=True)
class Predictions:
    classes: tuple[str, ...]
    photos: list[str]
    probabilities: Array  # (N, C)
    labels: list[list[str]]  # one for each image, unless the model gives several
    unreadable: list[str]

    __repr__ = summarize_fields

    def to_pandas(self) -> pd.DataFrame:
        """Each image's probability of each class."""
        return pd.DataFrame(self.probabilities, pd.Index(self.photos, name="image"), list(self.classes))

    def as_csv(self) -> str:
        rows = zip(self.photos, self.labels, self.probabilities.round(6).tolist(), strict=True)
        table = [["image", "label", *self.classes], *([name, ", ".join(labels), *row] for name, labels, row in rows)]
        return format_csv(table, for_excel=True)


def predict(model: PathLike, photos: PathLike | Sequence[PathLike], *, device: str | None = None) -> Predictions:
    """Classify each image as one patch."""
    issues, oversized = IssueLog(), []
    files, classifier = find_images(photos, issues), load_classifier(model, device)
    metadata, classes = classifier.metadata, classifier.metadata.classes

    def load_patch(name: str) -> Array:
        image = read_image(files[name], 1024)
        if max(image.size) > _MAX_SIZE_RATIO * metadata.patch_pixels:
            oversized.append(name)
        return resize_image(image.pixels, (metadata.spec.side,) * 2)

    patches, names = map_readable_images(load_patch, list(files), "classifying", issues), list[str]()
    logits = [np.zeros((0, metadata.spec.outputs))]
    while batch := dict(islice(patches, _BATCH_SIZE)):
        names += batch
        logits.append(classifier.network.predict_crops(np.stack(list(batch.values()))))
    if oversized:
        message = "Far larger than the training patches, so fine defects vanish; `explain` scans such images: %s"
        logger.warning(message, format_name_list(oversized))
    probabilities = classifier.compute_probabilities(np.concatenate(logits))
    labels = [list(compress(classes, row)) for row in decide_labels(probabilities, metadata.multi_label)]
    return Predictions(classes, names, probabilities, labels, issues.list_entries().get("unreadable", []))
