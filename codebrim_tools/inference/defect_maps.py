"""One map of the full image for each class, joined from the maps of windows at the classifier's training scale."""

from collections import defaultdict
from collections.abc import Collection
from itertools import product

import cv2
import numpy as np

from codebrim_tools.eval.classification import decide_labels
from codebrim_tools.imaging.crops import compute_tile_windows, extract_crops
from codebrim_tools.imaging.image_io import DecodedImage, limit_image_size, resize_image
from codebrim_tools.inference.classifier import Classifier
from codebrim_tools.modeling.cam import compute_activation_maps
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.finite import require_finite_outputs

METHODS = ("layered", "gradcam", "gradcam++")
MASK_THRESHOLD = 0.5
MAP_SIZE = 2048
_SCALES = (1, 2, 4)
_MAX_SINGLE_WINDOW_RATIO = 1.5  # an image of up to this many patches across is one patch
_MIN_PROBABILITY = 0.02
_PROBABILITY_EXPONENT = 0.3  # for a window's weight: inside a large defect its probability is often low


def _create_class_maps(image: DecodedImage) -> dict[int, Array]:
    return defaultdict(lambda: np.zeros(limit_image_size(image.size, MAP_SIZE)[::-1], np.float32))


def _scan_windows(
    classifier: Classifier, image: DecodedImage, scale: float, class_mask: Array, force: bool, methods: Collection[str]
) -> tuple[dict[str, dict[int, Array]], set[int]]:
    """Return the maximum of the windows' maps for each method and class, and the classes that a window predicts."""
    network, metadata, is_layered = classifier.network, classifier.metadata, "layered" in methods
    tile, crop_size = max(8, round(metadata.patch_pixels * scale)), network.spec.side
    is_single_window = max(image.size) <= _MAX_SINGLE_WINDOW_RATIO * tile
    windows = compute_tile_windows(image.size, tile, 0.3 if is_layered else 0.25)
    xyxy = np.array([(0, 0, *image.size)] if is_single_window else windows, float)
    regions = boxes.rescale_boxes(xyxy, image.size, limit_image_size(image.size, MAP_SIZE)).round().astype(int).tolist()
    max_maps, predicted_labels = {method: _create_class_maps(image) for method in methods}, set()

    def select_classes(outputs: Array) -> Array:
        require_finite_outputs([outputs], "classifier", image.name)
        scores = classifier.compute_probabilities(outputs)
        is_selected = scores >= _MIN_PROBABILITY if is_layered else decide_labels(scores, metadata.multi_label)
        return (is_selected | force) & class_mask

    for chunk in network.iter_chunks(len(xyxy)):
        if is_single_window:
            crops = resize_image(image.pixels, (crop_size, crop_size))[None]
        else:
            crops = extract_crops(image, boxes.to_cxcywh(xyxy[chunk]), crop_size)
        outputs, maps = compute_activation_maps(network, crops, select_classes, methods)
        scores = (
            np.ones((1, len(class_mask))) if force and is_single_window else classifier.compute_probabilities(outputs)
        )
        for method, (index, (x1, y1, x2, y2)) in product(methods, enumerate(regions[chunk])):
            for label, heatmaps in maps[method].items():
                if heatmaps[index].any() and x2 > x1 and y2 > y1:
                    heatmap, region = (
                        cv2.resize(heatmaps[index], (x2 - x1, y2 - y1)),
                        max_maps[method][label][y1:y2, x1:x2],
                    )
                    weight = scores[index, label] ** _PROBABILITY_EXPONENT if is_layered else 1
                    np.maximum(region, heatmap * weight, out=region)
                    if force or scores[index, label] >= 0.5:
                        predicted_labels.add(label)
    return max_maps, predicted_labels


def _sum_layered_maps(classifier: Classifier, image: DecodedImage, class_mask: Array, force: bool) -> dict[int, Array]:
    """The sum over `_SCALES`, normalized to 0..1, for the classes that some window predicts."""
    sums, predicted_labels = _create_class_maps(image), set()
    for scale in _SCALES:
        maps, labels = _scan_windows(classifier, image, scale, class_mask, force, ["layered"])
        predicted_labels |= labels
        for label, class_map in maps["layered"].items():
            sums[label] += class_map
        if max(image.size) <= _MAX_SINGLE_WINDOW_RATIO * scale * classifier.metadata.patch_pixels:
            break
    return {label: sums[label] / max(sums[label].max(), 1e-30) for label in predicted_labels}


def compute_defect_maps(
    classifier: Classifier, image: DecodedImage, class_mask: Array, force: bool, methods: Collection[str]
) -> dict[str, dict[int, Array]]:
    """For each method, a uint8 map of each class in `class_mask` (C,) that some window predicts; all, with `force`.

    For the published methods, as in the paper, the image's map is the maximum of the windows' maps, each in 0..1.
    """
    published_methods = [method for method in methods if method != "layered"]
    maps = _scan_windows(classifier, image, 1, class_mask, force, published_methods)[0] if published_methods else {}
    if "layered" in methods:
        maps["layered"] = _sum_layered_maps(classifier, image, class_mask, force)
    return {
        method: {label: (255 * class_map).round().astype(np.uint8) for label, class_map in sorted(maps[method].items())}
        for method in methods
    }
