"""Small views of an image, or of the region around one box, with boxes drawn on them."""

import numpy as np

from codebrim_tools.imaging.draw import draw_boxes
from codebrim_tools.imaging.image_io import DecodedImage, get_image_size, resize_image
from codebrim_tools.structures.boxes import Array, clip_boxes, compute_area, rescale_boxes, to_cxcywh

BoxOverlay = tuple[Array, str, str]  # xyxy in pixels of the original image, color, caption


def compute_crop_window(image: DecodedImage, xyxy: Array, context: float, min_extent: float) -> Array:
    """A square of `context` times the box's longer edge, shifted and clipped to lie in `image.pixels`, as int xyxy."""
    size = get_image_size(image.pixels)
    center, box_size = np.split(to_cxcywh(clip_boxes(rescale_boxes(xyxy, image.size, size), size)), 2)
    extent = np.minimum(max(context * box_size.max(), min_extent), size).astype(int)
    corner = np.clip(center - extent / 2, 0, size - extent).astype(int)
    return np.concatenate([corner, corner + extent])


def render_preview(image: DecodedImage, overlays: list[BoxOverlay], window: Array, output_size: int) -> Array:
    """`window` of `image.pixels`, resized to a longer edge of `output_size`, with the `overlays` that intersect it."""
    region = image.pixels[window[1] : window[3], window[0] : window[2]]
    width, height = size = get_image_size(region)
    scale, origin = output_size / max(size), np.tile(window[:2], 2)
    pixels = resize_image(region, (max(1, round(width * scale)), max(1, round(height * scale))))
    visible = []
    for xyxy, color, caption in overlays:
        xyxy = rescale_boxes(xyxy, image.size, get_image_size(image.pixels)) - origin
        if compute_area(clip_boxes(xyxy, size)) > 0:
            visible.append((xyxy, color, caption))
    return draw_boxes(DecodedImage(pixels, size, False), visible)
