"""The verifier's training crops: detections, jittered ground truth boxes, and background regions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from codebrim_tools.imaging.crops import compute_crop_windows, extract_crops, sample_background_window
from codebrim_tools.imaging.image_io import DecodedImage, ImageHeader, orient_pixels, read_image, read_sample_image
from codebrim_tools.inference.fusion import to_crop_units
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures import boxes
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.structures.detections import Detections

CONTEXT = 1.5  # the side of a crop, as a multiple of its box
CROPS_PER_IMAGE = 16
_CROPS_PER_PATCH = 3
_BACKGROUND_PROBABILITY = 0.5  # that an image also contributes a region without boxes

LabelledPatch = tuple[FileRef, Array]  # an image without boxes, and its labels (C,)


@dataclass(frozen=True)
class VerifierExamples:
    crops: Array  # (N, crop_size, crop_size, 3)
    # (N, 1 + C, 4) in crop units: the box, then each class's nearest ground truth box, an empty one if there is none,
    # or NaN if the image does not annotate the class.
    targets: Array


def _jitter_boxes(xyxy: Array, spread: float, rng: Generator) -> Array:
    cxcywh = boxes.to_cxcywh(xyxy)
    noise = rng.normal(0, spread, xyxy.shape) * rng.uniform(0.3, 1.5, (len(xyxy), 1))
    center, sizes = cxcywh[:, :2] + noise[:, :2] * cxcywh[:, 2:] / 2, cxcywh[:, 2:] * np.exp(noise[:, 2:])
    return boxes.from_cxcywh(np.concatenate([center, sizes], 1))


def _sample_detections(detections: Detections, count: int, rng: Generator) -> Array:
    priority = np.sqrt(detections.scores.max(1)) * rng.random(len(detections))
    return _jitter_boxes(detections.xyxy[np.argsort(-priority)[:count]], 0.06, rng)


def _sample_boxes(detections: Detections, annotations: Annotations, size: Size, rng: Generator) -> Array:
    """Mostly detections, then jittered ground truth boxes, and one random box."""
    proposals = _sample_detections(detections, CROPS_PER_IMAGE * 5 // 8, rng)
    count = min(CROPS_PER_IMAGE - 1 - len(proposals), 3 * len(annotations))
    jittered = _jitter_boxes(annotations.xyxy[rng.integers(max(len(annotations), 1), size=count)], 0.25, rng)
    return np.concatenate([proposals, jittered, np.sort(rng.random((2, 2)), 0).reshape(1, 4) * (size * 2)])


def _build_targets(xyxy: Array, windows: Array, annotations: Annotations) -> Array:
    nearest = np.zeros((len(xyxy), annotations.labels.shape[1], 4))
    if len(annotations):
        overlap = boxes.compute_iou(xyxy[:, None], annotations.xyxy)[:, :, None] * annotations.labels
        nearest = annotations.xyxy[overlap.argmax(1)] * (overlap.max(1) > 0)[..., None]
    nearest[:, ~annotations.get_annotated_classes()] = np.nan
    return to_crop_units(np.concatenate([xyxy[:, None], nearest], 1), windows).astype(np.float32)


def _orient_randomly(image: DecodedImage, targets: Annotations, rng: Generator) -> tuple[DecodedImage, Annotations]:
    header = ImageHeader(image.size, int(rng.integers(1, 9)))
    pixels = orient_pixels(image.pixels, header.orientation)
    return DecodedImage(pixels, header.size, False), replace(targets, xyxy=header.orient_boxes(targets.xyxy))


def _sample_patch_boxes(detections: Detections, labels: Array, rng: Generator) -> tuple[Array, Annotations]:
    """The best detection of each of a patch's `labels` serves as its ground truth; if one is missing, no boxes."""
    columns = np.flatnonzero(labels)
    if not len(detections) or not detections.scores[:, columns].any(0).all():
        return np.zeros((0, 4)), Annotations.from_boxes([], np.zeros((0, len(labels))))
    best_xyxy = detections.xyxy[detections.scores[:, columns].argmax(0)]
    annotations = Annotations.from_boxes(best_xyxy, np.eye(len(labels))[columns])
    return _sample_detections(detections, _CROPS_PER_PATCH, rng), annotations


def generate_examples(
    samples: Sequence[Sample],
    patches: Sequence[LabelledPatch],
    detect: Callable[[DecodedImage], Detections],
    max_image_size: int | None,
    crop_size: int,
    seed: int,
) -> Iterator[VerifierExamples]:
    """Yield the crops of one image at a time, endlessly.

    The detector is too accurate on its training images, so each is first rotated or mirrored at random, which makes
    its errors more like those on new images. Few training images are free of defects, unlike a survey's, so the
    detector is also run on regions outside every box.
    """
    rng = np.random.default_rng(seed)

    def make_examples(image: DecodedImage, xyxy: Array, annotations: Annotations) -> VerifierExamples:
        xyxy = boxes.clip_boxes(xyxy, image.size)
        xyxy = xyxy[boxes.compute_area(xyxy) > 0]
        windows = compute_crop_windows(xyxy, max(image.size), CONTEXT)
        brightness = rng.uniform(0.8, 1.2, (len(xyxy), 1, 1, 1)).astype(np.float32)
        crops = np.minimum(extract_crops(image, windows, crop_size) * brightness, 255).astype(np.uint8)
        return VerifierExamples(crops, _build_targets(xyxy, windows, annotations))

    while True:
        for index in rng.permutation(len(samples)):
            image = read_sample_image(samples[index], max_image_size)
            image, annotations = _orient_randomly(image, samples[index].annotations, rng)
            objects = annotations[~annotations.crowd]
            yield make_examples(image, _sample_boxes(detect(image), objects, image.size, rng), objects)
            window_sizes, extras = rng.uniform(0.2, 0.6, (30, 1)) * np.array([min(image.size)] * 2), []
            if rng.random() < _BACKGROUND_PROBABILITY:
                window = sample_background_window(annotations.xyxy, image.size, window_sizes, rng)
                if window.size:
                    background = DecodedImage(extract_crops(image, window, 256)[0], (256, 256), False)
                    no_labels = np.zeros(annotations.labels.shape[1], bool)
                    extras.append((background, no_labels, annotations.annotated_classes))
            if patches:
                file, labels = patches[int(rng.integers(len(patches)))]
                patch, _ = _orient_randomly(read_image(file, max_image_size), annotations[:0], rng)
                extras.append((patch, labels, None))
            for patch, labels, annotated_classes in extras:
                xyxy, targets = _sample_patch_boxes(detect(patch), labels, rng)
                yield make_examples(patch, xyxy, replace(targets, annotated_classes=annotated_classes))
