"""Augmented training views of the segmenter. A batch depends only on the seed and its index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from torch.utils.data import Dataset

from codebrim_tools.artifacts.segmenter_model import CONTEXT_STRIDE, DETAIL_STRIDE
from codebrim_tools.structures.boxes import Array
from codebrim_tools.training.augmentation import create_degradation
from codebrim_tools.training.segmenter.pasting import paste_view
from codebrim_tools.training.segmenter.staging import TrainingImage
from codebrim_tools.training.segmenter.synthesis import draw_crack, draw_distractors, sample_log_uniform
from codebrim_tools.training.segmenter.targets import BAG, IGNORED, NEGATIVE, POSITIVE, UNANNOTATED, View

_PASTE_PROBABILITY = 0.4  # for a view of the context network
_MIN_BAG_SCALE = 0.3  # a thin defect may be invisible in a view that is reduced further
_CELL_MARGIN = 32  # pixels of the image
_PADDING = (124, 116, 104)


class ViewBatch(NamedTuple):
    images: Array  # (B, S, S, 3) uint8
    teacher_images: Array  # the same views without photometric augmentation
    targets: Array  # (B, C, S / stride, S / stride) uint8


def _weigh_datasets(datasets: Sequence[Sequence[TrainingImage]], thin_classes: Array, is_context: bool) -> Array:
    """The probability that a view comes from each dataset. It grows more slowly than the dataset's pixel count."""
    weights = np.array([sum(image.levels[0].pixels.size for image in images) for images in datasets]) ** 0.9
    if is_context:  # most of its views show the classes that only it detects
        is_preferred = [any(image.labels[:, ~thin_classes].any() for image in images) for images in datasets]
    else:
        is_preferred = [any(image.annotated_classes[thin_classes].any() for image in images) for images in datasets]
        # Patches show conspicuous cracks without their surroundings, and are learned quickly.
        weights *= [0.4 if images[0].has_cells and len(images[0].xyxy) <= 1 else 1 for images in datasets]
    weights *= np.where(is_preferred, 6 if is_context else 2, 1)
    return weights / weights.sum()


class SegmenterViews(Dataset[ViewBatch]):
    """Square views for the context network (`is_context`) or, near the images' own scale, for the detail network."""

    def __init__(
        self,
        datasets: Sequence[Sequence[TrainingImage]],
        thin_classes: Array,
        is_context: bool,
        view_size: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self.datasets, self.probabilities = datasets, _weigh_datasets(datasets, thin_classes, is_context)
        self.thin_classes, self.is_context, self.view_size = thin_classes, is_context, view_size
        self.batch_size, self.seed = batch_size, seed
        self.stride = CONTEXT_STRIDE if is_context else DETAIL_STRIDE
        self.class_indices = np.arange(len(thin_classes)) if is_context else np.flatnonzero(thin_classes)
        self._degrade = create_degradation()

    def _sample_transform(
        self, image: TrainingImage, rng: np.random.Generator, reduction: float
    ) -> tuple[Array, int | None, bool]:
        """The affine matrix (2, 3) from image to view, the index of the box in its center, and whether it rotates."""
        size, view_size = np.array(image.levels[0].pixels.shape[1::-1], float), self.view_size
        candidates = np.flatnonzero(image.labels[:, self.class_indices].any(1))
        focus_probability = (1.0 if size.max() <= view_size else 0.45) if image.has_cells else 0.7
        focus = int(rng.choice(candidates)) if len(candidates) and rng.random() < focus_probability else None
        stretch = 1.2 ** rng.uniform(-1, 1, 2)
        if not self.is_context:
            scale = np.ones(2) if rng.random() < 0.45 else sample_log_uniform(rng, 0.4, 1.7) * stretch
        elif size.max() > 3 * view_size:  # from the whole image down to a close-up
            scale = sample_log_uniform(rng, view_size / size.min(), 1.5) * stretch
        else:
            zoom = sample_log_uniform(rng, 0.65, 1.3) if rng.random() < 0.7 else sample_log_uniform(rng, 1.3, 3.5)
            scale = zoom * reduction * stretch * view_size / size
        is_bag = focus is not None and not image.has_masks
        if is_bag and (image.has_cells or not self.is_context):  # a thin defect may lie in any part of its bag
            scale = scale * min(1, (1.05 * view_size / (scale * (image.xyxy[focus, 2:] - image.xyxy[focus, :2]))).min())
        extent = view_size / scale
        if focus is None:
            center = size / 2 + rng.uniform(-0.5, 0.5, 2) * np.abs(size - extent)
        else:
            low, high = image.xyxy[focus, :2], image.xyxy[focus, 2:]
            center = (low + high) / 2 + rng.uniform(-0.5, 0.5, 2) * np.abs(high - low - extent)
            center = np.clip(
                center, np.minimum(extent / 2, size - extent / 2), np.maximum(extent / 2, size - extent / 2)
            )
        linear = np.diag(scale * rng.choice((-1, 1), 2))
        linear = linear[::-1] if rng.random() < 0.5 else linear
        is_rotated = not is_bag and (scale != 1).any() and rng.random() < 0.3
        if is_rotated:
            linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-45, 45), 1)[:, :2] @ linear
        return np.column_stack([linear, np.rint(view_size / 2 - linear @ center)]), focus, is_rotated

    def _warp(self, values: Array, matrix: Array, image: TrainingImage, fill: Any, reflect: bool = False) -> Array:
        linear = matrix[:, :2] * np.divide(image.levels[0].pixels.shape[1::-1], values.shape[1::-1])
        offset = matrix[:, 2] + (linear.sum(1) - 1) / 2  # OpenCV's coordinates are those of pixel centers
        border = cv2.BORDER_REFLECT if reflect else cv2.BORDER_CONSTANT
        size = (self.view_size, self.view_size)
        return cv2.warpAffine(values, np.column_stack([linear, offset]), size, borderMode=border, borderValue=fill)

    def _downsample(self, mask: Array) -> Array:
        size = self.view_size // self.stride
        return cv2.resize(mask, (size, size), interpolation=cv2.INTER_AREA) > 90

    def _ignore_cell_margins(self, target: Array, polygons: Array, scale: float) -> None:
        """A crack often reaches a little way from a labelled cell into one that is labelled clean."""
        cv2.polylines(target, list(polygons), True, IGNORED, max(round(2 * _CELL_MARGIN * scale / self.stride), 1))

    def _render_view(self, image: TrainingImage, rng: np.random.Generator, reduction: float = 1) -> tuple[View, Array]:
        """Also returns the affine matrix from image to view."""
        matrix, focus, is_rotated = self._sample_transform(image, rng, reduction)
        scale = np.sqrt(abs(np.linalg.det(matrix[:, :2])))
        level = image.levels[int(np.clip(np.log2(1.3 / scale), 0, len(image.levels) - 1))]
        reflect = image.has_masks and not self.is_context
        pixels = self._warp(level.pixels, matrix, image, _PADDING, reflect)
        corners = image.xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ matrix[:, :2].T + matrix[:, 2]
        polygons = np.rint(corners / self.stride - 0.5).astype(np.int32)
        size = self.view_size // self.stride
        targets = np.zeros((len(self.class_indices), size, size), np.uint8)
        masks = {
            index: self._downsample(self._warp(mask, matrix, image, 0, reflect)) for index, mask in level.masks.items()
        }
        for target, index in zip(targets, self.class_indices.tolist(), strict=True):
            if not image.annotated_classes[index]:
                target[:] = UNANNOTATED
            elif index in level.masks:
                target[:] = masks[index]
            else:
                is_filled = not (self.thin_classes[index] or image.has_cells or is_rotated)
                if image.has_cells and self.thin_classes[index]:
                    self._ignore_cell_margins(target, polygons[image.labels[:, index]], scale)
                for row in sorted(np.flatnonzero(image.labels[:, index]), key=lambda row: row == focus):
                    is_bag = is_filled or (row == focus and scale > _MIN_BAG_SCALE)
                    cv2.fillConvexPoly(target, polygons[row], BAG if is_bag else IGNORED)
        area_masks = [mask for index, mask in masks.items() if not self.thin_classes[index]]
        if area_masks:  # the edge of a spall and the shadow of a bar look like cracks, and are none
            is_area = np.any(area_masks, 0)
            is_near = cv2.dilate(is_area.view(np.uint8), np.ones((16 // self.stride + 1,) * 2, np.uint8)) > 0
            targets[(targets == UNANNOTATED) & self.thin_classes[self.class_indices, None, None] & is_near] = NEGATIVE
        return View(pixels, targets), matrix

    def _sample_view(self, rng: np.random.Generator) -> View:
        is_background = self.is_context and rng.random() < _PASTE_PROBABILITY
        view = self._render_view(self._sample_image(rng, is_uniform=is_background), rng)[0]
        if is_background:
            image = self._sample_image(rng)
            source, matrix = self._render_view(image, rng, sample_log_uniform(rng, 0.35, 1))
            coverage = self._warp(np.full_like(image.levels[-1].pixels[..., 0], 255), matrix, image, 0)
            view = paste_view(view, source, self._downsample(coverage), rng)
        return view._replace(pixels=self._add_synthetic_patterns(view.pixels, view.targets, rng))

    def _add_synthetic_patterns(self, pixels: Array, targets: Array, rng: np.random.Generator) -> Array:
        thin_rows = np.flatnonzero(self.thin_classes[self.class_indices])
        has_defect = np.isin(targets, (POSITIVE, BAG)).any()
        if has_defect and rng.random() < 0.7:
            return pixels
        canvas = pixels.astype(np.float32)
        draw_distractors(canvas, rng)
        if len(thin_rows) == 1 and not (targets == BAG).any() and rng.random() < (0.3 if self.is_context else 0.5):
            targets[thin_rows[0]][self._downsample(np.uint8(255) * draw_crack(canvas, rng))] = POSITIVE
        return np.clip(canvas, 0, 255).astype(np.uint8)

    def _sample_image(self, rng: np.random.Generator, is_uniform: bool = False) -> TrainingImage:
        dataset = self.datasets[rng.choice(len(self.datasets), p=None if is_uniform else self.probabilities)]
        return dataset[int(rng.integers(len(dataset)))]

    def __getitem__(self, batch_index: int) -> ViewBatch:
        rng = np.random.default_rng([self.seed, self.is_context, batch_index])
        self._degrade.set_random_seed(int(rng.integers(1 << 31)))
        views = []
        for _ in range(self.batch_size):
            view = self._sample_view(rng)
            degraded = self._degrade(image=view.pixels)["image"]
            views.append((degraded, view.pixels, view.targets))
        return ViewBatch(*map(np.stack, zip(*views, strict=True)))
