"""Training batches. Each depends only on the seed and its iteration, so that a run repeats and resumes exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from torch.utils.data import Dataset

from codebrim_tools.artifacts.detector_recipe import DetectorRecipe
from codebrim_tools.imaging.image_io import get_image_size, read_image, resize_image
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.training.augmentation import create_color_jitter

_CACHE_BYTES = 1500 << 20
_MIN_MOSAIC_FRACTION = 0.2  # of the width and the height, for each quadrant
_GRAY = 128

AugmentedImage = tuple[Array, Array, Array]  # pixels (H, W, 3), boxes (N, 4) and labels (N, C)


@dataclass(frozen=True)
class DetectionBatch:
    pixels: Array  # (B, H, W, 3) uint8
    targets: list[tuple[Array, Array]]  # for each image: cxcywh (N, 4) in its pixels, and labels (N, C)
    annotated_classes: Array  # (B, C) bool


def warp_image(pixels: Array, corner: Array, extent: Array, size: Size, fill_color: Sequence[float]) -> Array:
    """A `size` image in which `pixels` spans from `corner` to `corner + extent`. A negative extent flips that axis."""
    scale = extent / get_image_size(pixels)
    matrix = np.column_stack([np.diag(scale), corner + (scale - 1) / 2])  # OpenCV counts from pixel centers
    return cv2.warpAffine(pixels, matrix, size, flags=cv2.INTER_LINEAR, borderValue=fill_color)


def warp_boxes(sample: Sample, corner: Array, extent: Array) -> tuple[Array, Array]:
    """The unclipped xyxy (N, 4) after `warp_image`, and the labels (N, C), of the boxes that are not crowds."""
    annotations = sample.annotations[~sample.annotations.crowd]
    corners = annotations.xyxy.reshape(-1, 2, 2) * (extent / sample.size) + corner
    return np.sort(corners, 1).reshape(-1, 4), annotations.labels


def _rotate_sample(sample: Sample) -> Sample:
    """The size and boxes of `sample` after a clockwise rotation by 90 degrees."""
    (width, height), (left, top, right, bottom) = sample.size, sample.annotations.xyxy.T
    xyxy = np.column_stack([height - bottom, left, height - top, right])
    return replace(sample, size=(height, width), annotations=replace(sample.annotations, xyxy=xyxy))


def sample_mosaic_regions(size: Size, rng: np.random.Generator) -> list[tuple[int, int, int, int]]:
    """The xyxy of four quadrants around a random center, row by row."""
    x, y = (int(length * rng.uniform(_MIN_MOSAIC_FRACTION, 1 - _MIN_MOSAIC_FRACTION)) for length in size)
    return [(0, 0, x, y), (x, 0, size[0], y), (0, y, x, size[1]), (x, y, *size)]


def join_quadrants(images: Sequence[Array]) -> Array:
    return np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])


class DetectionBatches(Dataset[DetectionBatch]):
    """Shuffled images, augmented as `recipe` specifies, in the shape that `detect` gives the network."""

    def __init__(
        self,
        samples: Sequence[Sample],
        size: Size,
        letterbox: bool,
        batch_size: int,
        seed: int,
        recipe: DetectorRecipe | None = None,
    ) -> None:
        self.samples, self.size, self.letterbox, self.batch_size, self.seed = samples, size, letterbox, batch_size, seed
        self._cache: dict[int, Array] = {}
        self._cached_bytes = 0
        self.cache_limit = _CACHE_BYTES
        self.recipe = recipe or DetectorRecipe()
        self._color_jitter = create_color_jitter(self.recipe)
        annotated_classes = [sample.annotations.get_annotated_classes() for sample in samples]
        self._annotation_groups = np.unique(annotated_classes, axis=0, return_inverse=True)[1].ravel()

    def _sample_partners(self, index: int, count: int, rng: np.random.Generator) -> list[int]:
        """`count` images to combine with image `index`. The result has one loss mask, so they annotate its classes."""
        candidates = np.flatnonzero(self._annotation_groups == self._annotation_groups[index])
        return candidates[rng.integers(len(candidates), size=count)].tolist()

    def _read_pixels(self, index: int) -> Array:
        if index in self._cache:
            return self._cache[index]
        sample = self.samples[index]
        assert sample.image
        max_size = round(self.size[0] * self.recipe.zoom), round(self.size[1] * self.recipe.zoom)
        pixels = read_image(sample.image, round(max(max_size) * max(sample.size) / min(sample.size))).pixels
        pixels = resize_image(pixels, (min(pixels.shape[1], max_size[0]), min(pixels.shape[0], max_size[1])))
        if self._cached_bytes < self.cache_limit:
            self._cache[index] = pixels
            self._cached_bytes += pixels.nbytes
        return pixels

    def _render_crop(
        self, index: int, size: Size, region: tuple[int, ...], strength: float, rng: np.random.Generator
    ) -> AugmentedImage:
        """The xyxy `region` of image `index`, augmented at `size`: pixels, cxcywh in the `size` input, and labels."""
        sample, pixels, recipe = self.samples[index], self._read_pixels(index), self.recipe
        if recipe.rotate90 and rng.random() < recipe.rotate90:
            sample, pixels = _rotate_sample(sample), cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE)
        frame = np.array(size, float)
        extent = np.array(sample.size) * (frame / sample.size).min() if self.letterbox else frame
        zoom = recipe.zoom ** (strength * rng.uniform(-1, 1)) * recipe.stretch ** (strength * rng.uniform(-1, 1, 2))
        extent = extent * zoom
        max_shift = np.abs(frame - extent) / 2 + recipe.shift * strength * frame
        corner = (frame - extent) / 2 + rng.uniform(-1, 1, 2) * max_shift - region[:2]
        mirror = rng.random(2) < (recipe.flip_horizontal, recipe.flip_vertical * strength)
        corner, extent = corner + mirror * extent, np.where(mirror, -extent, extent)

        region_size = region[2] - region[0], region[3] - region[1]
        self._color_jitter.set_random_seed(int(rng.integers(1 << 31)))
        image = warp_image(pixels, corner, extent, region_size, (_GRAY,) * 3)
        image = self._color_jitter(image=image)["image"]

        xyxy, labels = warp_boxes(sample, corner, extent)
        clipped = boxes.clip_boxes(xyxy, region_size)
        cxcywh = boxes.to_cxcywh(clipped) + np.array([*region[:2], 0, 0])
        keep = (cxcywh[:, 2:].min(1) >= 1) & (boxes.compute_area(clipped) > 0.25 * boxes.compute_area(xyxy))
        return image, cxcywh[keep], labels[keep]

    def _augment_sample(self, index: int, size: Size, strength: float, rng: np.random.Generator) -> AugmentedImage:
        """A mosaic needs the full `strength`."""
        if not (self.recipe.mosaic and strength == 1 and rng.random() < self.recipe.mosaic):
            return self._render_crop(index, size, (0, 0, *size), strength, rng)
        pairs = zip([index, *self._sample_partners(index, 3, rng)], sample_mosaic_regions(size, rng), strict=True)
        images, cxcywh, labels = zip(*(self._render_crop(i, size, r, strength, rng) for i, r in pairs), strict=True)
        return join_quadrants(images), np.concatenate(cxcywh), np.concatenate(labels)

    def __getitem__(self, key: tuple[int, Size, float]) -> DetectionBatch:
        """The batch for `key`: (batch index, input size, augmentation strength in 0..1)."""
        batch_index, size, strength = key
        rng = np.random.default_rng([self.seed, 1, batch_index])
        epochs, positions = np.divmod(batch_index * self.batch_size + np.arange(self.batch_size), len(self.samples))
        orders = {e: np.random.default_rng([self.seed, 0, e]).permutation(len(self.samples)) for e in {*epochs}}
        indices = [orders[epoch][position] for epoch, position in zip(epochs, positions, strict=True)]
        augmented = [self._augment_sample(index, size, strength, rng) for index in indices]
        targets = [(cxcywh.astype(np.float32), labels.astype(np.float32)) for _, cxcywh, labels in augmented]
        annotated_classes = np.stack([self.samples[index].annotations.get_annotated_classes() for index in indices])
        return DetectionBatch(np.stack([image for image, _, _ in augmented]), targets, annotated_classes)
