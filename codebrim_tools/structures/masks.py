"""Instance masks, in pixels of the upright image. A column of masks is an object array (N,) of `Mask | None`."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from codebrim_tools.structures.boxes import Array, Size

_BAND_PIXELS = 1 << 24


class Mask(Protocol):
    def rasterize(self) -> "BitmapMask": ...

    def rescale(self, old_size: Size, new_size: Size) -> "Mask":
        """The mask after its image is resized from `old_size` to `new_size`."""


@dataclass(frozen=True, slots=True)
class BitmapMask:
    """The pixels inside a mask's bounds, compressed: a crack across a 16-megapixel image takes a few kilobytes."""

    xyxy: tuple[int, int, int, int]
    data: bytes  # zlib of the row-major packed bits

    @classmethod
    def from_array(cls, pixels: Array, left: int = 0, top: int = 0) -> "BitmapMask":
        """`pixels` (H, W) is nonzero on the mask, and its top left corner is at (`left`, `top`)."""
        rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
        if not len(rows):
            return cls((left, top, left, top), zlib.compress(b""))
        x1, y1, x2, y2 = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
        data = zlib.compress(np.packbits(pixels[y1:y2, x1:x2]).tobytes(), 1)
        return cls((left + x1, top + y1, left + x2, top + y2), data)

    def _unpack_rows(self, packed: Array, top: int, bottom: int) -> Array:
        """The rows from `top` to `bottom` of the image, which lie inside `xyxy`."""
        width = self.xyxy[2] - self.xyxy[0]
        start, end = (top - self.xyxy[1]) * width, (bottom - self.xyxy[1]) * width
        bits = np.unpackbits(packed[start // 8 : -(-end // 8)])[start % 8 :][: end - start]
        return bits.view(bool).reshape(bottom - top, width)

    def _decompress_bits(self) -> Array:
        x1, y1, x2, y2 = self.xyxy
        return np.frombuffer(zlib.decompress(self.data, bufsize=(x2 - x1) * (y2 - y1) // 8 + 2), np.uint8)

    def to_array(self) -> Array:
        """Bool (y2 - y1, x2 - x1)."""
        return self._unpack_rows(self._decompress_bits(), *self.xyxy[1::2])

    def iterate_bands(self) -> Iterator[tuple[int, Array]]:
        """`to_array` in bands of bounded size, each with its top in the image: an orthomosaic's mask can be huge."""
        packed = self._decompress_bits()
        return ((top, self._unpack_rows(packed, top, bottom)) for top, bottom in _list_bands(self.xyxy))

    def clip(self, xyxy: Sequence[int]) -> "BitmapMask":
        """The part inside the box `xyxy` of the image."""
        left, top = max(xyxy[0], self.xyxy[0]), max(xyxy[1], self.xyxy[1])
        columns = slice(left - self.xyxy[0], max(xyxy[2] - self.xyxy[0], 0))
        parts = [
            BitmapMask.from_array(band[max(top - y, 0) : max(xyxy[3] - y, 0), columns], left, max(top, y))
            for y, band in self.iterate_bands()
        ]
        return parts[0] if len(parts) == 1 else unite_masks(parts)

    def rasterize(self) -> "BitmapMask":
        return self

    def rescale(self, old_size: Size, new_size: Size) -> "BitmapMask":
        """A line that becomes thinner than a pixel is kept."""
        import cv2

        pixels = self.to_array()
        if old_size == new_size or not pixels.size:
            return self
        scale = np.divide(new_size, old_size)
        x1, y1, x2, y2 = np.rint(self.xyxy * np.tile(scale, 2)).astype(int).tolist()
        interpolation = cv2.INTER_AREA if scale.max() <= 1 else cv2.INTER_LINEAR
        size = max(x2 - x1, 1), max(y2 - y1, 1)
        coverage = cv2.resize(pixels.astype(np.uint8) * 255, size, interpolation=interpolation)
        return BitmapMask.from_array(coverage > 127 * min(scale.min(), 1), x1, y1)


@dataclass(frozen=True, slots=True)
class PolygonMask:
    polygons: Sequence[Array]  # each (K, 2), in continuous pixels; the mask is their union

    def rasterize(self) -> BitmapMask:
        from pycocotools import mask as coco_mask

        points = np.concatenate(self.polygons)
        left, top = np.maximum(np.floor(points.min(0)), 0).astype(int).tolist()
        width, height = np.maximum(np.ceil(points.max(0)) - (left, top), 1).astype(int).tolist()
        # The first point is repeated, since pycocotools takes four numbers for a box.
        outlines = [(np.vstack([polygon, polygon[[0, 0]]]) - (left, top)).ravel().tolist() for polygon in self.polygons]
        pixels = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(outlines, height, width)))
        return BitmapMask.from_array(pixels, left, top)

    def rescale(self, old_size: Size, new_size: Size) -> "PolygonMask":
        return PolygonMask([polygon * np.divide(new_size, old_size) for polygon in self.polygons])


def _list_bands(xyxy: Sequence[int]) -> list[tuple[int, int]]:
    """The top and bottom of each band. Their height is a multiple of 8, so their packed bits can be concatenated."""
    x1, y1, x2, y2 = xyxy
    height = 8 * (_BAND_PIXELS // max(8 * (x2 - x1), 1) + 1)
    return [(top, min(top + height, y2)) for top in range(y1, y2, height)]


def unite_masks(masks: Sequence[BitmapMask]) -> BitmapMask:
    """The union, which is built in bands."""
    if not (masks := [mask for mask in masks if mask.xyxy[0] < mask.xyxy[2]]):
        return BitmapMask.from_array(np.zeros((0, 0), bool))
    corners = np.reshape([mask.xyxy for mask in masks], (-1, 2))
    left, _, right, _ = xyxy = (*corners.min(0).tolist(), *corners.max(0).tolist())
    compressor, chunks = zlib.compressobj(1), []
    for top, bottom in _list_bands(xyxy):
        band = np.zeros((bottom - top, right - left), bool)
        for mask in masks:
            if (y1 := max(top, mask.xyxy[1])) < (y2 := min(bottom, mask.xyxy[3])):
                rows = mask._unpack_rows(mask._decompress_bits(), y1, y2)
                band[y1 - top : y2 - top, mask.xyxy[0] - left : mask.xyxy[2] - left] |= rows
        chunks.append(compressor.compress(np.packbits(band).tobytes()))
    return BitmapMask(xyxy, b"".join(chunks) + compressor.flush())


def build_mask_column(masks: Iterable[Mask | None]) -> Array:
    return np.fromiter(masks, object)


def render_masks(masks: Iterable[Mask | None], size: Size) -> Array:
    """The union of `masks` on an image of `size`: bool (H, W)."""
    canvas = np.zeros(size[::-1], bool)
    for mask in filter(None, masks):
        bitmap = mask.rasterize()
        x1, y1, x2, y2 = bitmap.xyxy
        window = canvas[y1:y2, x1:x2]
        window |= bitmap.to_array()[: window.shape[0], : window.shape[1]]
    return canvas
