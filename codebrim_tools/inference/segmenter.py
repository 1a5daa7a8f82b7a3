"""The segmenter stage: every class from reduced views of an image, and thin classes at its own resolution too."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from codebrim_tools.artifacts.segmenter_model import DETAIL_TILE_SIZE, SegmenterMetadata
from codebrim_tools.imaging.image_io import DecodedImage, get_image_size, resize_image, shrink_image
from codebrim_tools.inference import instances
from codebrim_tools.inference.decoding import apply_sigmoid
from codebrim_tools.inference.detail_tiles import predict_in_tiles
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.finite import require_finite_outputs
from codebrim_tools.structures.masks import BitmapMask, build_mask_column

SegmenterBackend = Callable[[Array], list[Array]]  # from uint8 images (B, H, W, 3) to a network's outputs

_MAX_ASPECT_RATIO = 2  # of a view; a longer image is split
_ZOOM_SIZE_RATIO = 2.5  # times the context size; a larger image is also seen in quarters, where they show a defect
_ZOOM_FRACTION, _ZOOM_LOGIT = 0.6, -2.5


class Segmentation(NamedTuple):
    detections: Detections  # one label and one mask for each row, the best first
    probabilities: dict[str, Array]  # the map of each inspected class
    embedding: Array  # (D,) of unit length


class _View(NamedTuple):
    window: Array  # xyxy, in 0..1 of the image
    logits: Array  # (C, h, w)


def _list_windows(size: Size) -> Array:
    """Windows (K, 4) in 0..1 that cover the image, overlapping by at least a quarter."""
    if max(size) <= _MAX_ASPECT_RATIO * min(size):
        return np.array([[0, 0, 1, 1.0]])
    length = min(max(1.5 * min(size), DETAIL_TILE_SIZE) / max(size), 1)
    starts = np.linspace(0, 1 - length, int(np.ceil((1 - length) / (0.75 * length))) + 1)
    windows = np.array([[start, 0, start + length, 1] for start in starts])
    return windows if size[0] > size[1] else windows[:, [1, 0, 3, 2]]


def _get_slices(window: Array, size: Size) -> tuple[slice, slice]:
    x1, y1, x2, y2 = np.rint(window * np.tile(size, 2)).astype(int)
    return np.s_[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]


def _crop_view(pixels: Array, window: Array, view_size: int) -> Array:
    return resize_image(pixels[_get_slices(window, get_image_size(pixels))], (view_size, view_size))


def _stitch_logits(views: list[_View], channel: int, size: Size) -> Array:
    """The mean of one channel of overlapping `views` on a canvas of `size`. A view's weight falls toward its edges."""
    total, weights = np.zeros((2, size[1], size[0]), np.float32)
    for window, logits in views:
        slices = _get_slices(window, size)
        height, width = total[slices].shape
        weight = np.outer(*(np.minimum(4 * np.bartlett(length + 2)[1:-1], 1) for length in (height, width)))
        total[slices] += weight * cv2.resize(logits[channel], (width, height))
        weights[slices] += weight
    return total / weights


def _add_wide_cracks(fine: Array, coarse: Array) -> Array:
    """Add to the probability map `fine` the components of `coarse` that it lacks: cracks too wide for it."""
    count, indices = cv2.connectedComponents((coarse > 0.5).view(np.uint8))
    if count == 1:
        return fine
    is_fine = cv2.resize((fine > 0.5).astype(np.float32), get_image_size(coarse), interpolation=cv2.INTER_AREA) > 0
    is_near = cv2.dilate(is_fine.view(np.uint8), np.ones((5, 5), np.uint8))
    is_missing = np.bincount(indices.ravel(), is_near.ravel(), count) < 0.7 * np.bincount(indices.ravel())
    is_missing[0] = False
    missing: Array = coarse * np.take(is_missing, np.asarray(indices, int))
    return np.maximum(fine, cv2.resize(missing, get_image_size(fine)))


@dataclass(frozen=True)
class Segmenter:
    metadata: SegmenterMetadata
    run_context: SegmenterBackend
    run_detail: SegmenterBackend | None  # None if there is no thin class
    reference_embeddings: Array | None = None  # (K, D), of training images

    def _run_network(self, backend: SegmenterBackend | None, views: list[Array], name: str) -> list[Array]:
        assert backend
        require_finite_outputs(outputs := backend(np.stack(views)), "segmenter", name)
        return outputs

    def _predict_views(self, pixels: Array, windows: Array, name: str) -> tuple[list[_View], Array]:
        views = [_crop_view(pixels, window, self.metadata.context_size) for window in windows]
        logits, embeddings = self._run_network(self.run_context, views, name)
        return list(map(_View, windows, logits)), embeddings.mean(0) / np.linalg.norm(embeddings.mean(0))

    def _list_zoom_windows(self, views: list[_View]) -> Iterator[Array]:
        is_area = [not is_thin_class(name) for name in self.metadata.inspected_classes]
        for (window, logits), corner in itertools.product(views, itertools.product((0, 1 - _ZOOM_FRACTION), repeat=2)):
            quarter = np.array([*corner, *np.add(corner, _ZOOM_FRACTION)])
            if (logits[is_area][:, *_get_slices(quarter, get_image_size(logits[0]))] > _ZOOM_LOGIT).any():
                yield quarter * np.tile(window[2:] - window[:2], 2) + np.tile(window[:2], 2)

    def _predict_probabilities(self, image: DecodedImage) -> tuple[dict[str, Array], Array]:
        """The map of each inspected class, and the image's embedding."""
        metadata, windows = self.metadata, _list_windows(image.size)
        window_size = (windows[0, 2:] - windows[0, :2]) * image.size
        reduced = shrink_image(image.pixels, int(max(image.size) * 2 * DETAIL_TILE_SIZE / window_size.min()))
        frames, embedding = self._predict_views(reduced, windows, image.name)
        views, is_large = frames, window_size.min() >= _ZOOM_SIZE_RATIO * metadata.context_size
        if is_large and (zoom_windows := list(self._list_zoom_windows(frames))):
            views = frames + self._predict_views(reduced, np.array(zoom_windows), image.name)[0]
        width, height = np.ceil(metadata.context_size / 2 / window_size * image.size).astype(int).tolist()
        channels, size = {name: index for index, name in enumerate(metadata.inspected_classes)}, (width, height)
        maps = {
            name: apply_sigmoid(_stitch_logits(views, channel, size))
            for name, channel in channels.items()
            if not is_thin_class(name)
        }
        if not metadata.thin_classes:
            return maps, embedding
        # A spall's edge and an exposed bar are not cracks.
        area = cv2.dilate(np.max([np.zeros(size[::-1], np.float32), *maps.values()], 0), np.ones((5, 5), np.uint8))
        crops = [_crop_view(reduced, window, DETAIL_TILE_SIZE) for window in windows]
        detail_frames = list(map(_View, windows, self._run_network(self.run_detail, crops, image.name)[0]))
        detail = predict_in_tiles(image.pixels, lambda tiles: self._run_network(self.run_detail, tiles, image.name)[0])
        for index, (name, fine) in enumerate(zip(metadata.thin_classes, detail, strict=True)):
            coarse = (_stitch_logits(frames, channels[name], size) + _stitch_logits(detail_frames, index, size)) / 2
            maps[name] = _add_wide_cracks(apply_sigmoid(fine), apply_sigmoid(coarse))
            maps[name] *= 1 - cv2.resize(area**2, get_image_size(fine))
        return maps, embedding

    def segment_image(self, image: DecodedImage) -> Segmentation:
        (probabilities, embedding), classes = self._predict_probabilities(image), self.metadata.classes
        rows = [
            (classes.index(name), instance)
            for name, values in probabilities.items()
            for instance in instances.extract_instances(values, image.size, is_thin_class(name))
        ]
        rows.sort(key=lambda row: -row[1].score)
        scores = np.zeros((len(rows), len(classes)), np.float32)
        scores[range(len(rows)), [label for label, _ in rows]] = [instance.score for _, instance in rows]
        masks = build_mask_column(instance.mask for _, instance in rows)
        xyxy = np.array([mask.xyxy for mask in masks], float).reshape(-1, 4)
        return Segmentation(Detections(xyxy, scores, masks), probabilities, embedding)

    def embed_image(self, image: DecodedImage) -> Array:
        """Only the embedding of `segment_image`."""
        return self._predict_views(image.pixels, _list_windows(image.size), image.name)[1]

    def is_unfamiliar(self, embedding: Array) -> bool:
        """Whether an image is further from every training image than nearly all `val` images are."""
        limit = self.metadata.max_embedding_distance
        if limit is None or self.reference_embeddings is None:
            return False
        return bool(1 - (self.reference_embeddings @ embedding).max() > limit)

    def combine_with_detector(
        self, segmentation: Segmentation, boxes: Detections, size: Size, min_scores: Array
    ) -> Detections:
        """Take `metadata.detector_classes` from the detector's `boxes`, with masks where they reach `min_scores`."""
        classes = self.metadata.classes
        uses_detector = np.isin(classes, self.metadata.detector_classes)
        kept = segmentation.detections[~segmentation.detections.scores[:, uses_detector].any(1)]
        scores = boxes.scores * uses_detector
        boxes = Detections(boxes.xyxy, scores)[scores.any(1)]

        def create_mask(xyxy: Array, row_scores: Array) -> BitmapMask | None:
            probabilities = segmentation.probabilities.get(name := classes[row_scores.argmax()])
            if probabilities is None or not (row_scores >= min_scores).any():
                return None
            threshold = instances.get_mask_threshold(is_thin_class(name))
            return instances.extract_mask(probabilities, xyxy, size, threshold)

        masks = np.concatenate([kept.masks, build_mask_column(map(create_mask, boxes.xyxy, boxes.scores))])
        return Detections(np.vstack([kept.xyxy, boxes.xyxy]), np.vstack([kept.scores, boxes.scores]), masks)
