"""Large images: overlapping tiles for fine cracks, and the full image for large spalls."""

import numpy as np

from codebrim_tools.imaging.crops import compute_tile_windows
from codebrim_tools.imaging.image_io import DecodedImage, get_image_size
from codebrim_tools.inference.box_index import BoxIndex
from codebrim_tools.inference.detector import NMS_IOU, VOTE_IOU, Detector
from codebrim_tools.inference.nms import apply_nms, join_labels
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.detections import Detections

OVERLAP = 0.35
_MIN_SCORE = 0.02
_MAX_BOXES_PER_TILE = 40
_EDGE_MARGIN = 0.05  # fraction of a tile: a box this close to an inner edge may be truncated
_TRUNCATED_WEIGHT = 0.5  # multiplies the score of a truncated box
_MIN_CONTAINMENT = 0.7  # fraction of a box's area within a larger box that makes it a duplicate
_CONSENSUS_WEIGHT = 0.7  # exponent of the mean score over the views that contain a box
_MATCH_IOU = 0.5
_MIN_SCORE_RATIO = 0.3  # relative to a box's score, for a match that may extend it
_CLOSE_UP_SCORE_RATIO = 0.9
_PANORAMA_ASPECT_RATIO = 3
_OUTWARD = np.array([-1, -1, 1, 1])


def is_panorama(size: Size) -> bool:
    """Whether resizing the full frame to the network's input would distort it beyond use."""
    return max(size) > _PANORAMA_ASPECT_RATIO * min(size)


def _select_top_boxes(detections: Detections) -> Detections:
    return detections[detections.scores.max(1, initial=0) >= _MIN_SCORE][:_MAX_BOXES_PER_TILE]


def _join_truncated_boxes(ranked: Detections, label: int, windows: Array, is_truncated: Array) -> tuple[Array, Array]:
    """Join the N boxes of `ranked`, sorted by their score for `label`, and return the new boxes and scores.

    `windows` (N, 4) holds each box's view, and `is_truncated` (N, 4) flags its edges. A truncated box is extended by a
    box of another view that matches it within the intersection of both windows.
    """
    xyxy, score, windows, is_truncated = map(np.copy, (ranked.xyxy, ranked.scores[:, label], windows, is_truncated))
    index = BoxIndex(xyxy)  # stays valid: a box grows only after all earlier rows have been processed
    for row in range(len(xyxy)):
        while score[row]:
            neighbors = index.find_candidates(xyxy[row])
            neighbors = neighbors[(boxes.compute_intersection(xyxy[row], xyxy[neighbors]) > 0) & (score[neighbors] > 0)]
            neighbors = neighbors[is_truncated[neighbors].any(1) | is_truncated[row].any()]
            neighbors = neighbors[(neighbors > row) & (windows[neighbors] != windows[row]).any(1)]
            low, high = (
                np.maximum(windows[row], windows[neighbors])[:, :2],
                np.minimum(windows[row], windows[neighbors])[:, 2:],
            )
            low, high = np.tile(low, 2), np.tile(high, 2)
            iou = boxes.compute_iou(np.clip(xyxy[row], low, high), np.clip(xyxy[neighbors], low, high))
            if not len(matches := neighbors[iou >= _MATCH_IOU]):
                break
            match = matches[0]
            is_extended = is_truncated[row] & (windows[match] * _OUTWARD > windows[row] * _OUTWARD)
            if score[match] >= _MIN_SCORE_RATIO * score[row]:
                hull = np.maximum(xyxy[match] * _OUTWARD, xyxy[row] * _OUTWARD) * _OUTWARD
                for target, source in ((xyxy, hull), (is_truncated, is_truncated[match]), (windows, windows[match])):
                    target[row, is_extended] = source[is_extended]
            score[match] = 0
    return xyxy, np.where(is_truncated.any(1), _TRUNCATED_WEIGHT, 1) * score


def _concatenate_detections(groups: list[Detections]) -> Detections:
    return Detections(np.vstack([group.xyxy for group in groups]), np.vstack([group.scores for group in groups]))


def _apply_consensus(detections: Detections, views: list[Detections], windows: Array) -> Detections:
    """The maximum over views overestimates a score, so average them, weighted by the visible area of the box."""
    votes, weights = np.zeros(detections.scores.shape), np.zeros(len(detections))
    index = BoxIndex(detections.xyxy)
    for view, window in zip(views, windows, strict=True):
        rows = index.find_candidates(window)
        visible = np.clip(detections.xyxy[rows], np.tile(window[:2], 2), np.tile(window[2:], 2))
        view_weights = (boxes.compute_area(visible) / boxes.compute_area(detections.xyxy[rows])) ** 2
        is_match = boxes.compute_iou(visible[:, None], view.xyxy) >= _MATCH_IOU
        if view is views[-1]:  # the full image cannot resolve a hairline crack, so a miss there has no weight
            view_weights *= is_match.any(1)
        votes[rows] += view_weights[:, None] * (is_match[..., None] * view.scores).max(1, initial=0)
        weights[rows] += view_weights
    mean_scores = np.maximum(votes / weights[:, None], 1e-4)
    scores = mean_scores**_CONSENSUS_WEIGHT * detections.scores ** (1 - _CONSENSUS_WEIGHT)
    return Detections(detections.xyxy, scores.astype(np.float32))


def _merge_views(views: list[Detections], windows: Array, tile: int) -> Detections:
    """`views` are in pixels of the image, one for each of `windows`. The last is the full image."""
    detections, box_windows = _concatenate_detections(views), np.repeat(windows, [len(view) for view in views], 0)
    is_truncated = (np.abs(detections.xyxy - box_windows) < _EDGE_MARGIN * tile) & (box_windows != windows[-1])
    groups = [detections[:0]]
    for label in np.flatnonzero(detections.scores.any(0)).tolist():
        class_scores = detections.scores[:, label]
        rows = np.argsort(-class_scores, kind="stable")[: np.count_nonzero(class_scores)]
        xyxy, score = _join_truncated_boxes(detections[rows], label, box_windows[rows], is_truncated[rows])
        groups.append(Detections(xyxy, score[:, None] * np.eye(detections.scores.shape[1], dtype=np.float32)[label]))
    return _apply_consensus(apply_nms(_concatenate_detections(groups), NMS_IOU, vote=VOTE_IOU), views, windows)


def _merge_close_up(full_image: Detections, tiled: Detections) -> Detections:
    """Return the boxes of `full_image`, and those of `tiled` that they do not cover."""
    intersection_areas = boxes.compute_intersection(tiled.xyxy[:, None], full_image.xyxy)
    is_contained = intersection_areas >= _MIN_CONTAINMENT * boxes.compute_area(tiled.xyxy)[:, None]
    covered = (is_contained[..., None] * full_image.scores).max(1, initial=0) >= tiled.scores / 2
    return apply_nms(_concatenate_detections([full_image, Detections(tiled.xyxy, tiled.scores * ~covered)]), NMS_IOU)


def detect_tiled(detector: Detector, image: DecodedImage, tile: int) -> Detections:
    """The tiles take precedence, unless the full image scores about as high: it is then a close-up of large defects."""
    windows, tile_images = np.array(compute_tile_windows(image.size, tile, OVERLAP)), []
    regions = boxes.rescale_boxes(windows, image.size, get_image_size(image.pixels))
    for window, region in zip(windows, regions, strict=True):
        (x1, y1), (x2, y2) = np.floor(region[:2]).astype(int), np.ceil(region[2:] - 1e-6).astype(int)
        size = (window[2] - window[0], window[3] - window[1])
        tile_images.append(DecodedImage(image.pixels[y1:y2, x1:x2], size, False, image.name))
    *tiles, full_image = map(_select_top_boxes, detector.detect_batch([*tile_images, image]))
    views = [Detections(view.xyxy + np.tile(w[:2], 2), view.scores) for view, w in zip(tiles, windows, strict=True)]
    is_large = (full_image.xyxy[:, 2:] - full_image.xyxy[:, :2]).max(1, initial=0) >= tile  # tiles resolve the rest
    detections = _merge_views([*views, full_image[is_large]], np.vstack([windows, (0, 0, *image.size)]), tile)
    min_close_up_score = _CLOSE_UP_SCORE_RATIO * detections.scores.max(initial=0)
    is_close_up = not is_panorama(image.size) and full_image.scores.max(initial=0) >= min_close_up_score
    return join_labels(_merge_close_up(full_image, detections) if is_close_up else detections)
