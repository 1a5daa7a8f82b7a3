"""Decoding mask images: binary, bit flags, class indices and colors."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from PIL import Image

from codebrim_tools.imaging.image_io import ImageHeader, get_image_size, open_image, orient_pixels, read_image_bytes
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.boxes import Array, Size, has_same_aspect
from codebrim_tools.structures.masks import BitmapMask
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError

Color = tuple[int, ...]
FOREGROUND = ""  # the class of a binary mask's pixels
_VOID_INDEX, _VOID_COLOR = 255, (224, 224, 192)
_MIN_GRAY_LEVEL = 32  # smaller values are class indices
_MAX_CLASS_LEVELS = 2  # more gray levels are a binary mask's smoothed edges
_MIN_JPEG_LEVEL = 64  # smaller values are compression artifacts


@dataclass(frozen=True)
class MaskEncoding:
    """The meaning of pixel values. A name of None is the background."""

    names: tuple[str | None, ...] = (None, FOREGROUND)  # of each index, or of each bit if `is_bit_flags`
    colors: tuple[Color, ...] = ()  # of each index
    is_bit_flags: bool = False

    @property
    def classes(self) -> list[str]:
        return [name for name in dict.fromkeys(self.names) if name is not None]


def _read_pixels(file: FileRef) -> tuple[Array, Array | None, bool]:
    """Values (H, W) or colors (H, W, 3), the palette (256, 3) if there is one, and whether the file is a JPEG."""
    palette = None
    with open_image(file, read_image_bytes(file)) as (image, header):
        if image.mode == "P":
            palette = np.resize(np.array(image.getpalette(), np.uint8), (256, 3))
        mode = {"1": "L", "LA": "RGBA", "CMYK": "RGB"}.get(image.mode)
        pixels = np.asarray(image.convert(mode) if mode else image)
    if pixels.dtype.kind == "f":
        pixels = np.rint(np.clip(pixels, 0, 1) * 255).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        pixels = (pixels // 257 if pixels.max() > 255 else pixels).astype(np.uint8)
    if pixels.ndim == 3 and pixels.shape[2] == 4:
        colors, is_opaque = pixels[..., :3], pixels[..., 3:] > 0
        pixels = colors * is_opaque if colors.any() or is_opaque.all() else pixels[..., 3]
    return orient_pixels(pixels, 1 if image.format == "TIFF" else header.orientation), palette, image.format == "JPEG"


def _list_values(values: Array) -> list[int]:
    return np.flatnonzero(Image.fromarray(values).histogram()).tolist()


def _match_colors(file: FileRef, pixels: Array, colors: tuple[Color, ...], is_lossy: bool) -> Array:
    """The index in `colors` of each pixel. In a JPEG, that of the nearest color."""
    import cv2

    indices = np.full(pixels.shape[:2], _VOID_INDEX, np.uint8)
    min_distance = np.full(pixels.shape[:2], 1 << 15, np.uint16)
    for index, color in [*enumerate(colors), (_VOID_INDEX, (0, 0, 0)), *[(_VOID_INDEX, _VOID_COLOR)] * (not is_lossy)]:
        distance = cv2.absdiff(pixels, np.full_like(pixels, color)).sum(2, dtype=np.uint16)
        indices[distance < min_distance] = index
        np.minimum(min_distance, distance, out=min_distance)
    if not is_lossy and min_distance.any():
        color_text = ",".join(map(str, pixels[min_distance > 0][0]))
        raise CodebrimError(f"{file}: the color {color_text} names no class; add `Name:{color_text}` to labelmap.txt")
    return indices


def _select_values(pixels: Array, names: dict[int, str | None]) -> dict[str, Array]:
    masks: dict[str, Array] = {}
    for value, name in names.items():
        if name is not None:
            masks[name] = masks[name] | (pixels == value) if name in masks else pixels == value
    return masks


def _split_indices(file: FileRef, indices: Array, names: tuple[str | None, ...]) -> dict[str, Array]:
    values = _list_values(indices)
    if unknown := [value for value in values if len(names) <= value != _VOID_INDEX]:
        raise CodebrimError(f"{file}: the value {unknown[0]} names no class; list every class in classes.txt")
    return _select_values(indices, {value: names[value] for value in values if value < len(names)})


def decode_mask_file(file: FileRef, encoding: MaskEncoding) -> tuple[Size, dict[str, Array]]:
    """The size of the mask, and the pixels of each class in it. A binary mask has only the class FOREGROUND."""
    pixels, palette, is_lossy = _read_pixels(file)
    size = get_image_size(pixels)
    if palette is not None:
        used = {value: tuple(palette[value].tolist()) for value in _list_values(pixels)}
        if encoding.colors and set(used.values()) <= {*encoding.colors, _VOID_COLOR}:
            indices = {color: index for index, color in reversed(list(enumerate(encoding.colors)))}
            names = {value: encoding.names[indices[color]] for value, color in used.items() if color in indices}
            return size, _select_values(pixels, names)
        if len(encoding.classes) == 1 and all(len(set(color)) == 1 for color in used.values()):
            pixels = palette[pixels, 0]
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = np.ascontiguousarray(pixels[..., 0])
    if pixels.ndim == 2 and encoding.colors and (is_lossy or palette is None):
        grays = {color[0] for color in encoding.colors if len(set(color)) == 1}
        if set(_list_values(pixels)) <= grays or (is_lossy and len(grays) > 1):
            pixels = np.dstack([pixels] * 3)
    if pixels.ndim == 3:
        if encoding.colors:
            return size, _split_indices(file, _match_colors(file, pixels, encoding.colors, is_lossy), encoding.names)
        foreground = pixels[pixels.max(2) > pixels.max() // 2]
        hues = foreground > foreground.max(1, keepdims=True) // 2
        if not is_lossy and (hues != hues[0]).any():
            raise CodebrimError(f"{file}: has several colors; name them in labelmap.txt, as `Crack:255,0,0`")
        pixels = pixels.max(2)
    values = _list_values(pixels)
    if is_lossy:
        return size, {FOREGROUND: pixels > values[-1] // 2} if values[-1] >= _MIN_JPEG_LEVEL else {}
    if encoding.is_bit_flags and values[-1] < 1 << len(encoding.names):
        bits = {name: 1 << bit for bit, name in enumerate(encoding.names) if name}
        return size, {name: pixels & bit > 0 for name, bit in bits.items() if any(value & bit for value in values)}
    levels = [value for value in values if value not in (0, _VOID_INDEX)]
    has_indices = values[-1] == 0 or (levels and levels[-1] < max(_MIN_GRAY_LEVEL, len(encoding.names)))
    if has_indices and not encoding.is_bit_flags:
        return size, _split_indices(file, pixels, encoding.names)
    if 0 < len(levels) <= _MAX_CLASS_LEVELS and len(values) - (values[0] == 0) > 1:
        raise CodebrimError(f"{file}: has several gray levels; name them in labelmap.txt, as `Crack:128,128,128`")
    return size, {FOREGROUND: pixels > values[-1] // 2}


@dataclass(frozen=True)
class MaskSource:
    """The mask files of an image with `header`. `is_stored_frame` decides where a mask's size cannot."""

    files: tuple[tuple[str, FileRef], ...]  # the class of each binary file; FOREGROUND for a file of all classes
    encoding: MaskEncoding
    header: ImageHeader
    is_stored_frame: bool


def decode_class_masks(file: FileRef, encoding: MaskEncoding, label: str) -> tuple[Size, dict[str, Array]]:
    """`decode_mask_file`, where a `label` other than FOREGROUND is the class of a binary file."""
    size, masks = decode_mask_file(file, MaskEncoding() if label else encoding)
    return size, {label or name: pixels for name, pixels in masks.items()}


@lru_cache(maxsize=4)
def _read_upright_masks(source: MaskSource) -> dict[str, Array]:
    """Bool (H, W) for each class, at the size of the upright image."""
    import cv2

    header, upright = source.header, {}
    for label, file in source.files:
        size, masks = decode_class_masks(file, source.encoding, label)
        fits_stored, fits_upright = has_same_aspect(size, header.stored_size), has_same_aspect(size, header.size)
        if not fits_stored and not fits_upright:
            raise UnreadableImageError(
                f"{file}: is {size[0]}x{size[1]}, which is not the shape of its image; resize it"
            )
        orientation = header.orientation if fits_stored and (source.is_stored_frame or not fits_upright) else 1
        for name, mask in masks.items():
            pixels = orient_pixels(mask.view(np.uint8), orientation)
            upright[name] = cv2.resize(pixels, header.size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
    return upright


@dataclass(frozen=True, slots=True)
class FileMask:
    """The pixels of `labels` inside one box. The file is decoded only by `rasterize`."""

    source: MaskSource
    labels: tuple[str, ...]
    xyxy: tuple[float, ...]  # in pixels of the upright image
    output_size: Size

    def rasterize(self) -> BitmapMask:
        masks, size = _read_upright_masks(self.source), self.source.header.size
        x1, y1, x2, y2 = np.clip(np.rint(self.xyxy), 0, size * 2).astype(int).tolist()
        pixels = np.zeros((y2 - y1, x2 - x1), bool)
        for label in masks.keys() & {FOREGROUND, *self.labels}:
            pixels |= masks[label][y1:y2, x1:x2]
        return BitmapMask.from_array(pixels, x1, y1).rescale(size, self.output_size)

    def rescale(self, old_size: Size, new_size: Size) -> "FileMask":
        return replace(self, output_size=new_size)
