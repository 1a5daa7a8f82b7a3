"""`detect --explain`: the verifier's class activation map of each finding."""

from collections.abc import Callable

import numpy as np

from codebrim_tools.backends.device import select_device
from codebrim_tools.imaging.crops import extract_crops
from codebrim_tools.imaging.draw import overlay_heatmap
from codebrim_tools.imaging.image_io import DecodedImage, resize_image
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.modeling.cam import compute_activation_maps
from codebrim_tools.modeling.crop_serialization import load_network
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError

_OVERLAY_SIZE = 240


def create_heatmap_function(
    predictor: Predictor, device: str | None, csv_only: bool
) -> Callable[[DecodedImage, Array, int], Array]:
    """A function from an image, a box and its class to the box's crop with its heatmap laid over it."""
    stage = predictor.verifier_stage
    if csv_only or not stage or not stage.file:
        raise CodebrimError("--explain shows a run's verifier in the report; it needs one, and excludes --csv-only")
    network, verifier = load_network(stage.file, select_device(device)), stage.verifier

    def render_heatmap(image: DecodedImage, xyxy: Array, label: int) -> Array:
        crops, regions = verifier.extract_crops(image, xyxy[None], predictor.get_tile_size(image.size))
        class_mask = np.arange(len(predictor.classes))[None] == label
        _, maps = compute_activation_maps(network, crops, lambda _: class_mask, ["layered"])
        width, height = np.maximum(regions[0, 2:] * _OVERLAY_SIZE / regions[0, 2:].max(), 16).astype(int).tolist()
        crop = resize_image(extract_crops(image, regions, _OVERLAY_SIZE)[0], (width, height))
        return overlay_heatmap(crop, (255 * maps["layered"][label][0]).astype(np.uint8))

    return render_heatmap
