"""Boxes and masks drawn on images."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from codebrim_tools.imaging.image_io import DecodedImage, get_image_size
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.masks import BitmapMask

# Okabe and Ito's colors, which are distinguishable for color-blind readers.
PALETTE = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F00", "#555555")
_AREA_OPACITY = 0.25

Outline = list[list[int]]  # the closed contours of a mask and of its holes, each x0, y0, x1, y1, ... in pixels


def get_class_color(class_index: int) -> str:
    return PALETTE[class_index % len(PALETTE)]


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def draw_boxes(decoded: DecodedImage, overlays: Iterable[tuple[Array, str, str]]) -> Array:
    """Each overlay is (`xyxy` in pixels of the original, color, caption). The first is drawn on top."""
    image = Image.fromarray(decoded.pixels)
    canvas, size = ImageDraw.Draw(image), get_image_size(decoded.pixels)
    line_width, font = max(2, round(max(size) / 400)), _load_font(max(11, round(max(size) / 55)))
    for xyxy, color, caption in reversed(list(overlays)):
        x1, y1, x2, y2 = boxes.clip_boxes(boxes.rescale_boxes(np.asarray(xyxy), decoded.size, size), size).tolist()
        canvas.rectangle((x1, y1, x2, y2), outline=color, width=line_width)
        if caption:
            _, _, width, height = canvas.textbbox((0, 0), caption, font)
            left, top = max(0, min(x1, size[0] - width - 4)), y1 - height - 2 if y1 > height + 2 else y1
            canvas.rectangle((left, top, left + width + 4, top + height + 2), fill=color)
            canvas.text((left + 2, top), caption, fill="white", font=font)
    return np.asarray(image)


def trace_outline(mask: BitmapMask, tolerance: float) -> Outline:
    """The contours of `mask`, simplified to within `tolerance` pixels."""
    import cv2

    if not (pixels := mask.to_array()).size:
        return []
    contours, _ = cv2.findContours(pixels.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=mask.xyxy[:2])
    return [cv2.approxPolyDP(contour, tolerance, True).astype(int).ravel().tolist() for contour in contours]


def _project_outline(outline: Outline, window: Array, pixels: Array) -> list[Array]:
    """The contours in `pixels`, which show `window` (xyxy) of the original image."""
    scale = get_image_size(pixels) / (window[2:] - window[:2])
    return [((np.reshape(contour, (-1, 2)) + 0.5 - window[:2]) * scale).astype(np.int32) for contour in outline]


def draw_masks(pixels: Array, window: Array, overlays: Iterable[tuple[Outline, str]]) -> Array:
    """Tint and stroke each (outline, color). The stroke keeps a mask visible that is thinner than one of `pixels`."""
    import cv2

    projected = [(_project_outline(outline, window, pixels), ImageColor.getrgb(color)) for outline, color in overlays]
    filled = pixels.copy()
    for contours, color in projected:
        cv2.fillPoly(filled, contours, color)
    result = cv2.addWeighted(filled, _AREA_OPACITY, pixels, 1 - _AREA_OPACITY, 0)
    for contours, color in projected:
        cv2.polylines(result, contours, True, color, 2)
    return result


def draw_mask_border(pixels: Array, window: Array, outline: Outline, color: str, margin: int) -> Array:
    """Draw a line `margin` pixels outside a mask, so that the mask's own pixels stay visible."""
    import cv2

    contours, region = _project_outline(outline, window, pixels), np.zeros(pixels.shape[:2], np.uint8)
    cv2.fillPoly(region, contours, 1)
    cv2.polylines(region, contours, True, 1, 2 * margin)
    result = pixels.copy()
    result[cv2.dilate(region, np.ones((3, 3), np.uint8)) > region] = ImageColor.getrgb(color)
    return result


def overlay_heatmap(pixels: Array, heatmap: Array) -> Array:
    """Blend a uint8 heatmap into an image. Pixels where it is 0 are unchanged."""
    import cv2

    heatmap = cv2.resize(heatmap, get_image_size(pixels))
    weight = np.minimum(heatmap / np.float32(200), 0.6)
    colors = cv2.applyColorMap(heatmap, cv2.COLORMAP_TURBO)[..., ::-1].copy()
    return cv2.blendLinear(pixels, colors, 1 - weight, weight)
