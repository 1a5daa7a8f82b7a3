"""Regions of original images, from a cache of decoded ones."""

from pathlib import Path
from threading import Condition

from cachetools import LRUCache, cached

from codebrim_tools.imaging.image_io import resize_image
from codebrim_tools.imaging.mosaic import Window, open_mosaic
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.survey.records import ImageResult
from codebrim_tools.survey.sources import open_original, read_original

_CACHE_BYTES = 400 << 20  # eight images of 16 megapixels


class RegionReader:
    """Thread-safe: concurrent reads of one image decode it once."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        cache: LRUCache[str, Array] = LRUCache(_CACHE_BYTES, lambda pixels: min(pixels.nbytes, _CACHE_BYTES // 2))
        self._decode_image = cached(cache, key=lambda image: image.digest, condition=Condition())(
            lambda image: read_original(image, directory).pixels
        )

    def read_region(self, image: ImageResult, window: Window, size: Size | None = None) -> Array:
        """RGB pixels of `window`, resized to `size`. Raises `UnreadableImageError` without the original."""
        x1, y1, x2, y2 = window
        size = size or (x2 - x1, y2 - y1)
        if not image.is_mosaic:
            return resize_image(self._decode_image(image)[y1:y2, x1:x2], size)
        with open_mosaic(open_original(image, self.directory)) as mosaic:
            return resize_image(mosaic.read_window(window, max(size)).pixels, size)
