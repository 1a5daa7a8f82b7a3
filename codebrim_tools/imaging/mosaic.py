"""Orthomosaics, which are TIFFs over the limits of an image and are read by window, and GeoTIFF map coordinates."""

import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any

import numpy as np
from msgspec import Struct
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from codebrim_tools.imaging.image_io import MAX_PIXELS, MAX_SIDE, DecodedImage, limit_image_size, reduce_bit_depth
from codebrim_tools.storage.sources import DirectorySource, FileRef
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.system.errors import UnreadableImageError

os.environ["PROJ_NETWORK"] = "OFF"  # PROJ would download datum grids

MAX_MOSAIC_PIXELS = 10_000_000_000
MAX_MOSAIC_SIDE = 1_000_000
_MAX_BLOCK_PIXELS = 50_000_000  # of one tile or strip, which is decoded whole

Window = tuple[int, int, int, int]  # xyxy


class Georeference(Struct, frozen=True):
    transform: tuple[float, float, float, float, float, float]  # the rows of a (2, 3) matrix, from pixels to the map
    crs: str | None  # such as EPSG:32632, or WKT

    def to_map(self, points: Array) -> Array:
        """(N, 2) pixels as (N, 2) map coordinates."""
        matrix = np.reshape(self.transform, (2, 3))
        return points @ matrix[:, :2].T + matrix[:, 2]

    def to_longitude_latitude(self, points: Array) -> Array | None:
        """(N, 2) pixels as (N, 2) degrees in WGS 84; None if `crs` is not tied to the earth or excludes them."""
        from rasterio import Env, warp
        from rasterio._err import CPLE_BaseError

        with Env(), suppress(ValueError, CPLE_BaseError):
            degrees = np.transpose(warp.transform(self.crs, "EPSG:4326", *self.to_map(points).T.tolist()))
            return degrees if np.isfinite(degrees).all() else None
        return None


@contextmanager
def _open_dataset(source: Any) -> Iterator[Any]:
    """GDAL reads `source` as a TIFF only, and none of the files beside it, which can refer to URLs."""
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    environment = rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_CACHEMAX=128 << 20)
    with environment, rasterio.open(source, driver="GTiff") as dataset:
        yield dataset


def _get_georeference(dataset: Any) -> Georeference | None:
    if dataset.transform.is_identity or not np.isfinite(dataset.transform[:6]).all():
        return None
    return Georeference(dataset.transform[:6], dataset.crs.to_string() if dataset.crs else None)


def _read_tiff_tags(stream: IO[bytes]) -> dict[int, Any]:
    """Of the first page. Unlike `Image.open`, this has no limit on the pixel count."""
    header = stream.read(8)
    directory = ImageFileDirectory_v2(header + stream.read(8) if b"+" in header[2:4] else header)  # + marks a BigTIFF
    stream.seek(directory.next)
    directory.load(stream)
    return dict(directory)


def read_georeference(data: bytes) -> Georeference | None:
    """Of the GeoTIFF file `data`; None if its tags are damaged, or if an orientation tag makes them ambiguous."""
    if _read_tiff_tags(BytesIO(data)).get(ExifTags.Base.Orientation, 1) == 1:
        with suppress(OSError, ValueError), _open_dataset(BytesIO(data)) as dataset:
            return _get_georeference(dataset)
    return None


def read_mosaic_tags(file: FileRef) -> dict[int, Any] | None:
    """The TIFF tags of `file` if it is an orthomosaic, else None."""
    if isinstance(file.source, DirectorySource) and file.name.lower().endswith((".tif", ".tiff")):
        # `read_image` reports a damaged file.
        errors = OSError, ValueError, SyntaxError, LookupError, TypeError, OverflowError, struct.error
        with suppress(*errors), file.source.open(file.name) as stream:
            tags = _read_tiff_tags(stream)
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
            if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
                return tags
    return None


@dataclass
class Mosaic:
    dataset: Any  # rasterio's
    name: str
    max_value: int = 255  # of its samples

    @property
    def size(self) -> Size:
        return self.dataset.width, self.dataset.height

    @property
    def georeference(self) -> Georeference | None:
        return _get_georeference(self.dataset)

    def read_samples(self, window: Window, max_size: int | None, resampling: str = "average") -> tuple[Array, Array]:
        """The stored samples (H, W, 3) of `window`, and a bool (H, W) that is False where the file marks no data."""
        from rasterio.enums import Resampling

        x1, y1, x2, y2 = window
        options = {"window": ((y1, y2), (x1, x2)), "out_shape": limit_image_size((x2 - x1, y2 - y1), max_size)[::-1]}
        bands = [1, 2, 3] if self.dataset.count >= 3 else [1, 1, 1]
        samples = self.dataset.read(bands, resampling=Resampling[resampling], **options)
        is_valid = np.any([self.dataset.read_masks(band, **options) for band in set(bands)], axis=0)
        return np.ascontiguousarray(samples.transpose(1, 2, 0)), is_valid

    def read_window(self, window: Window | None = None, max_size: int | None = None) -> DecodedImage:
        """`window`, or the full image. Pixels without data get the mean color, so their border is no dark line."""
        import cv2

        x1, y1, x2, y2 = window = window or (0, 0, *self.size)
        pixels, is_valid = self.read_samples(window, max_size)
        if pixels.dtype != np.uint8:
            pixels = reduce_bit_depth(pixels, self.max_value)
        if not is_valid.all():
            np.copyto(pixels, np.rint(cv2.mean(pixels, is_valid.view(np.uint8))[:3]), "unsafe", ~is_valid[..., None])
        return DecodedImage(pixels, (x2 - x1, y2 - y1), False, self.name)


def _find_problem(dataset: Any, tags: dict[int, Any]) -> str | None:
    if dataset.width * dataset.height > MAX_MOSAIC_PIXELS or max(dataset.shape) > MAX_MOSAIC_SIDE:
        limits = f"{MAX_MOSAIC_PIXELS // 10**9} gigapixels or {MAX_MOSAIC_SIDE:,} pixels a side"
        return f"larger than the limit of {limits}; cut it into parts"
    if np.prod(dataset.block_shapes[0]) > _MAX_BLOCK_PIXELS:
        return f"a tile or strip exceeds the limit of {_MAX_BLOCK_PIXELS // 10**6} megapixels; save it tiled"
    is_gray_or_rgb = tags.get(ExifTags.Base.PhotometricInterpretation) in (1, 2, 6)  # 6 is YCbCr
    if not is_gray_or_rgb or dataset.dtypes[0] not in ("uint8", "uint16"):
        return "an orthomosaic must be gray or RGB, with 8 or 16 bits; save it so"
    if tags.get(ExifTags.Base.Orientation, 1) != 1:
        return "an orthomosaic may not have an orientation tag; save it upright"
    return None


@contextmanager
def open_mosaic(file: FileRef) -> Iterator[Mosaic]:
    """Raises `UnreadableImageError`, also for a damaged window that is read inside the block."""
    from rasterio.errors import RasterioError

    try:
        with _open_dataset(os.path.abspath(str(file))) as dataset:
            if problem := _find_problem(dataset, read_mosaic_tags(file) or {}):
                raise UnreadableImageError(f"{file}: {problem}")
            mosaic = Mosaic(dataset, str(file))
            if dataset.dtypes[0] == "uint16":
                samples, is_valid = mosaic.read_samples((0, 0, *mosaic.size), 2048, "nearest")
                mosaic.max_value = int(samples[is_valid].max(initial=0))
            yield mosaic
    except RasterioError as error:
        raise UnreadableImageError(f"{file}: cut off or damaged; export it again") from error
    except UnicodeEncodeError as error:
        raise UnreadableImageError(f"{file}: the path of an orthomosaic must be UTF-8; rename it") from error
