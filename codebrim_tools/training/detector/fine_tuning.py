"""Fine-tuning without forgetting: what a run retains of the model that --weights names.

A class that the base model inspects and the new data hardly shows is *retained*. Images of it are replayed from the
base run's data. Where the new data does not annotate it at all, the base model's detections stand in for labels.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from codebrim_tools.artifacts.run_directory import MIN_BOX_COUNT, FineTuning, RunDirectory, StoredImage, find_run
from codebrim_tools.darknet_cfg.model import DarknetModel
from codebrim_tools.imaging.image_io import read_image, read_sample_image
from codebrim_tools.inference.loading import load_model, read_verifier
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures import boxes
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.class_names import map_class_names
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads
from codebrim_tools.training.detector.staging import StagedDataset

_MIN_REPLAY_COUNT = 100  # per split; a larger split of the new data replays as many images as it has
_SAME_BOX_IOU = 0.5
_BOX_COLUMNS = ("xyxy", "labels", "difficult", "crowd", "area")


@dataclass(frozen=True)
class BaseModel:
    path: Path  # a run directory or a weights file
    model: DarknetModel

    @property
    def run(self) -> RunDirectory | None:
        return find_run(self.path)

    def read_digests(self) -> dict[str, set[str]]:
        """The images that it was trained and tuned on, by split."""
        run = self.run
        if not run or not (run.read_record().data or (run.path / "photos.json").exists()):
            return {}
        return {split: run.read_digests(split) for split in ("train", "val")}

    def read_verifier(self) -> bytes | None:
        """The file of its run's verifier, which is fitted again to the fine-tuned detector."""
        if not self.run or not self.run.verifier.exists():
            return None
        return (read_verifier(self.run, self.model).path if self.path.is_dir() else self.run.verifier).read_bytes()

    def merge_classes(self, data_classes: tuple[str, ...]) -> tuple[str, ...]:
        """Its classes, then the data's other ones. Foreign weights that share no class are only a starting point."""
        if not self.run and not set(self.model.classes) & set(data_classes):
            return data_classes
        return tuple(dict.fromkeys((*self.model.classes, *data_classes)))


def _remap_sample(sample: Sample, source_classes: Sequence[str], classes: Sequence[str]) -> Sample:
    mapping = np.equal.outer(map_class_names(source_classes, classes, exact=True), range(len(classes)))
    annotated_classes = sample.annotations.get_annotated_classes() @ mapping | sample.is_clean
    ground_truth = replace(
        sample.annotations, labels=sample.annotations.labels @ mapping, annotated_classes=annotated_classes
    )
    return replace(sample, annotations=ground_truth[ground_truth.labels.any(1)])


def _update_images(images: list[StoredImage], samples: list[Sample]) -> list[StoredImage]:
    return [StoredImage.from_sample(s, image.file, image.digest) for s, image in zip(samples, images, strict=True)]


def _replace_samples(staged: StagedDataset, classes: tuple[str, ...], samples: list[Sample]) -> StagedDataset:
    dataset = replace(staged.dataset, classes=classes, samples=samples)
    return replace(staged, dataset=dataset, images=_update_images(staged.images, samples))


def remap_classes(staged: StagedDataset, classes: tuple[str, ...]) -> StagedDataset:
    """`staged` with one label column for each of `classes`, matched by name."""
    if classes == staged.dataset.classes:
        return staged
    samples = [_remap_sample(sample, staged.dataset.classes, classes) for sample in staged.dataset.samples]
    return _replace_samples(staged, classes, samples)


def _add_pseudo_labels(sample: Sample, predictor: Predictor, classes: tuple[str, ...], names: list[str]) -> Sample:
    """`sample` with the detections of the classes `names`. Outside train they are difficult, so they are not scored."""
    detections = predictor.propose_boxes(read_sample_image(sample, predictor.get_decode_size))
    labels = np.zeros((len(detections), len(classes)), bool)
    for name in names:
        column = predictor.classes.index(name)
        threshold = max(predictor.detector_thresholds[column], 1e-6)
        labels[:, classes.index(name)] = detections.scores[:, column] >= threshold
    added = Annotations.from_boxes(detections.xyxy, labels)[labels.any(1)]
    ground_truth = replace(sample.annotations, labels=sample.annotations.labels.copy())
    if sample.split != "train":
        added = replace(added, difficult=np.ones(len(added), bool))
    elif len(ground_truth):  # two boxes in one location would compete for the same anchors
        overlaps = boxes.compute_iou(added.xyxy[:, None], ground_truth.xyxy)
        is_same_box = overlaps.max(1) >= _SAME_BOX_IOU
        np.logical_or.at(ground_truth.labels, overlaps.argmax(1)[is_same_box], added.labels[is_same_box])
        added = added[~is_same_box]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(ground_truth, name), getattr(added, name)]) for name in _BOX_COLUMNS
    }
    annotated_classes = ground_truth.get_annotated_classes() | np.isin(classes, names)
    return replace(
        sample, annotations=replace(ground_truth, **columns, masks=None, annotated_classes=annotated_classes)
    )


def _select_replay_images(
    run: RunDirectory, staged: StagedDataset, names: list[str]
) -> list[tuple[Sample, StoredImage]]:
    """Train and val images of `run` with the classes `names`, taken from each class in turn."""
    if not run.data.is_dir() or not (run.path / "photos.json").exists():
        return []
    dataset, images = run.read_dataset(), run.read_images()
    present_digests = {digest for image in staged.images for digest in image.digests}
    label_counts, selected = dataset.count_labels(), []
    for split in ("train", "val"):
        is_new = [image.split == split and not image.digests & present_digests for image in images]
        candidates = np.flatnonzero(is_new).tolist()
        per_class = [[n for n in candidates if label_counts[n, dataset.classes.index(name)]] for name in names]
        indices = dict.fromkeys(n for row in itertools.zip_longest(*per_class) for n in row if n is not None)
        selected += list(indices)[: max(_MIN_REPLAY_COUNT, len(staged.dataset.select_split(split).samples))]
    replayed = []
    for position, index in enumerate(selected, 1):
        sample = _remap_sample(dataset.samples[index], dataset.classes, staged.dataset.classes)
        assert sample.image
        read_image(sample.image, 32)  # a damaged image is reported before anything is written
        image = StoredImage.from_sample(sample, f"{sample.split}/base_{position:06d}.jpg", images[index].digest)
        replayed.append((sample, msgspec.structs.replace(image, is_replayed=True)))
    return replayed


def retain_base_classes(
    staged: StagedDataset, base: BaseModel, data_classes: tuple[str, ...], device: str
) -> tuple[StagedDataset, FineTuning]:
    """Add pseudo-labels and replayed images to `staged`, whose classes are the fine-tuned model's."""
    dataset = staged.dataset
    box_counts = dataset.select_split("train").count_labels().sum(0)
    not_inspected = base.run.read_record().not_inspected if base.run else []
    retained = [
        name
        for name, box_count in zip(dataset.classes, box_counts, strict=True)
        if box_count < MIN_BOX_COUNT and name in base.model.classes and name not in not_inspected
    ]
    if not retained:
        return staged, FineTuning(list(data_classes), {})
    predictor = load_model(base.path, InferenceOptions(verify=False, segment=False, int8=False, tile=0, device=device))
    if unannotated := [name for name in retained if name not in data_classes]:
        add_labels = partial(_add_pseudo_labels, predictor=predictor, classes=dataset.classes, names=unannotated)
        samples = map_in_threads(add_labels, dataset.samples, "labelling with the base model")
        staged = _replace_samples(staged, dataset.classes, list(samples))
    replayed = _select_replay_images(base.run, staged, retained) if base.run else []
    logger.info("Retaining %s of the base model, with %d of its images", ", ".join(retained), len(replayed))
    staged = staged.append_images(replayed)
    thresholds = {name: predictor.detector_thresholds[predictor.classes.index(name)] for name in retained}
    return staged, FineTuning(list(data_classes), thresholds)


def remove_additions(
    images: list[StoredImage], classes: Sequence[str], data_classes: Sequence[str]
) -> list[StoredImage]:
    """A run's `images` as read from its dataset: without replayed images and pseudo-labels, in `data_classes`."""
    images = [image for image in images if not image.is_replayed]
    if list(classes) == list(data_classes):
        return images
    samples = [_remap_sample(image.to_sample(None, len(classes)), classes, data_classes) for image in images]
    return _update_images(images, samples)


def locate_replayed_images(run: RunDirectory, images: list[StoredImage], weights: str | None) -> dict[str, FileRef]:
    """By `StoredImage.file`, each replayed image: in the data/ of `run`, or else in that of the base run `weights`."""
    paths = {image.file: run.data / image.file for image in images if image.is_replayed}
    if missing := [image for image in images if image.is_replayed and not paths[image.file].is_file()]:
        base_run = find_run(Path(weights or "none"))
        base_paths = {image.digest: base_run.data / image.file for image in base_run.read_images()} if base_run else {}
        for image in missing:
            if image.digest not in base_paths or not base_paths[image.digest].is_file():
                raise CodebrimError(
                    f"{paths[image.file]}: missing, and not in the data/ of the base run {weights}; restore either one"
                )
            paths[image.file] = base_paths[image.digest]
    return {file: FileRef.from_path(path) for file, path in paths.items()}
