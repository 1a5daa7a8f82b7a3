"""Conversion of an image to a detector's input, and of the detector's outputs to image coordinates."""

import numpy as np

from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.imaging.image_io import get_image_size, resize_image
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.detections import Detections


def _get_content_size(image_size: Size, graph: Graph) -> Size:
    """The size in pixels of the image within the network input, which it fills unless `graph` letterboxes."""
    (width, height), (input_width, input_height) = image_size, graph.size
    if not graph.letterbox:
        return graph.size
    if input_width / width < input_height / height:
        return input_width, max(1, height * input_width // width)
    return max(1, width * input_height // height), input_height


def resize_like_darknet(pixels: Array, size: Size) -> Array:
    """darknet's resize, to floats in 0..1: bilinear between corner pixels, with no antialiasing."""
    if get_image_size(pixels) == size:
        return pixels / np.float32(255)

    def compute_taps(source_length: int, target_length: int) -> tuple[Array, Array, Array]:
        step = np.float32(source_length - 1) / np.float32(max(target_length - 1, 1))
        position = np.arange(target_length, dtype=np.float32) * step
        low = position.astype(int)
        return low, np.minimum(low + 1, source_length - 1), (position - low).astype(np.float32)

    left, right, x_weights = compute_taps(pixels.shape[1], size[0])
    left[-1], x_weights[-1] = pixels.shape[1] - 1, 0
    top, bottom, y_weights = compute_taps(pixels.shape[0], size[1])
    upper, lower = (
        rows[:, left] * (1 - x_weights[:, None]) + rows[:, right] * x_weights[:, None]
        for rows in (pixels[top], pixels[bottom])
    )
    lower[-1] = 0  # darknet drops this term, so where rounding falls just short its last row is almost black
    return (upper * (1 - y_weights[:, None, None]) + lower * y_weights[:, None, None]) / np.float32(255)


def prepare_network_input(pixels: Array, image_size: Size, graph: Graph, as_darknet: bool) -> Array:
    """(H, W, 3) at the network's size: uint8, or floats in 0..1 if `as_darknet`."""
    width, height = _get_content_size(image_size, graph)
    content = (resize_like_darknet if as_darknet else resize_image)(pixels, (width, height))
    if not graph.letterbox:
        return content
    padded = np.full((graph.size[1], graph.size[0], 3), 0.5 if as_darknet else 128, content.dtype)
    left, top = (graph.size[0] - width) // 2, (graph.size[1] - height) // 2
    padded[top : top + height, left : left + width] = content
    return padded


def apply_sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-np.maximum(x, -80)))


def select_detections(xyxy: Array, scores: Array, graph: Graph, image_size: Size, min_score: float) -> Detections:
    """Keep one image's `scores` (N, C) above `min_score`, and map `xyxy` (N, 4) from input to image fractions."""
    rows = np.unique(np.flatnonzero(scores > min_score) // scores.shape[1])
    content_fraction = np.tile(np.array(_get_content_size(image_size, graph)) / graph.size, 2)
    xyxy, scores = (xyxy[rows] - (1 - content_fraction) / 2) / content_fraction, scores[rows]
    return Detections(xyxy, np.where(scores > min_score, scores, 0))
