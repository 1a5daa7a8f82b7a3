"""Reading and writing images. Pixels are always upright RGB uint8, (H, W, 3)."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pi_heif
from PIL import Image, UnidentifiedImageError

from codebrim_tools.storage.sources import ARCHIVE_ERRORS, DirectorySource, FileRef
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError

pi_heif.register_heif_opener(thumbnails=False)  # it applies the orientation, and resets the EXIF tag

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 2_000_000_000  # MAX_PIXELS of uncompressed 16-bit RGBA
MAX_SIDE = 65_500  # pixels; the largest side of a JPEG
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is lower, and only warns at first
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # damaged EXIF tags, which it skips
warnings.filterwarnings("ignore", "Image appears to be a malformed MPO")

MaxImageSize = int | Callable[[Size], int | None] | None  # or a function of the upright size

_ORIENTATION_TAG, _BITS_PER_SAMPLE_TAG = 0x0112, 0x0102
# For each EXIF orientation: swap the axes, then mirror left to right, then mirror top to bottom.
_ORIENTATION_TRANSFORMS = {
    orientation: (orientation > 4, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8))
    for orientation in range(1, 9)
}


class ImageHeader(NamedTuple):
    stored_size: Size
    orientation: int = 1

    @property
    def size(self) -> Size:
        """The size of the upright image."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size

    def orient_boxes(self, xyxy: Array) -> Array:
        """Move boxes from the stored pixels to the upright image."""
        swap, mirror_x, mirror_y = _ORIENTATION_TRANSFORMS[self.orientation]
        x1, y1, x2, y2 = xyxy[:, [1, 0, 3, 2]].T if swap else xyxy.T
        width, height = self.size
        if mirror_x:
            x1, x2 = width - x2, width - x1
        if mirror_y:
            y1, y2 = height - y2, height - y1
        return np.stack([x1, y1, x2, y2], 1)


@contextmanager
def open_image(file: FileRef, data: bytes | None = None) -> Iterator[tuple[Image.Image, ImageHeader]]:
    size_error = f"{file}: larger than the limit of {MAX_PIXELS // 10**6} megapixels; cut it into parts"
    try:
        with file.source.open(file.name) if data is None else io.BytesIO(data) as stream, Image.open(stream) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImageError(size_error)
            if max(image.size) > MAX_SIDE:
                raise UnreadableImageError(
                    f"{file}: a side exceeds the limit of {MAX_SIDE:,} pixels; cut it into parts"
                )
            # getexif() decodes a PNG completely if it has no EXIF chunk.
            has_exif = "exif" in image.info or image.format == "TIFF"
            orientation = image.getexif().get(_ORIENTATION_TAG, 1) if has_exif else 1
            orientation = int(orientation) if orientation in _ORIENTATION_TRANSFORMS else 1
            is_transposed = image.format == "TIFF" and orientation > 4  # Pillow orients TIFFs itself
            yield image, ImageHeader(image.size[::-1] if is_transposed else image.size, orientation)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(size_error) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"{file}: empty, or not a JPEG, PNG, TIFF, BMP, WebP or HEIC image") from error
    except (OSError, ValueError, SyntaxError, RuntimeError, IndexError, TypeError, *ARCHIVE_ERRORS) as error:
        raise UnreadableImageError(f"{file}: {getattr(error, 'strerror', None) or error}") from error


def read_header(file: FileRef) -> ImageHeader:
    with open_image(file) as (_, header):
        return header


def limit_image_size(size: Size, max_size: int | None) -> Size:
    """`size`, shrunk until neither side is over `max_size`."""
    if max_size is None or max(size) <= max_size:
        return size
    scale = max_size / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(pixels: Array, size: Size) -> Array:
    """Resize without aliasing. Exact halvings are several times faster than OpenCV's general area filter."""
    import cv2

    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2), interpolation=cv2.INTER_AREA)
    if get_image_size(pixels) == size:
        return pixels
    is_anisotropic = pixels.shape[1] >= 2 * size[0] or pixels.shape[0] >= 2 * size[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if is_anisotropic else cv2.INTER_LINEAR)


def shrink_image(pixels: Array, max_size: int | None) -> Array:
    return resize_image(pixels, limit_image_size(get_image_size(pixels), max_size))


def get_image_size(pixels: Array) -> Size:
    return pixels.shape[1], pixels.shape[0]


def encode_jpeg(pixels: Array, quality: int = 95) -> bytes:
    import cv2

    _, data = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return data.tobytes()


def encode_png(pixels: Array) -> bytes:
    """RGB, or one channel."""
    import cv2

    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def read_mask(file: FileRef) -> Array:
    """An image's raw values, (H, W): a palette's indices, or the brightest of its colors."""
    with open_image(file) as (image, _):
        values = np.asarray(image)
    return values[..., :3].max(2) if values.ndim == 3 else values


@dataclass(frozen=True)
class DecodedImage:
    pixels: Array  # possibly downscaled
    size: Size  # of the upright original
    is_upright_jpeg: bool  # an upright color JPEG, whose bytes every loader reads as the same pixels
    name: str = "image"  # for error messages


def read_image_bytes(file: FileRef) -> bytes:
    try:
        if file.name.lower().endswith((".tif", ".tiff")) and file.source.get_size(file.name) > 10**8:
            read_header(file)  # refuses an orthomosaic before its gigabytes are read
        return file.source.read(file.name, MAX_IMAGE_BYTES if isinstance(file.source, DirectorySource) else None)
    except OSError as error:
        raise UnreadableImageError(f"{file}: {error.strerror}") from error
    except CodebrimError as error:
        raise UnreadableImageError(str(error)) from error


def read_image(file: FileRef, max_size: MaxImageSize = None, data: bytes | None = None) -> DecodedImage:
    """Decode an image, no larger than `max_size`. Pass its bytes as `data` if they are already read."""
    data = read_image_bytes(file) if data is None else data
    with open_image(file, data) as (image, header):
        is_upright_jpeg = image.format in ("JPEG", "MPO") and image.mode == "RGB" and header.orientation == 1
        orientation = 1 if image.format == "TIFF" else header.orientation
        target_size = limit_image_size(image.size, max_size(header.size) if callable(max_size) else max_size)
        image.draft(None, target_size)  # a JPEG decodes at 1/2, 1/4 or 1/8 of its size where that is enough
        pixels = resize_image(_convert_to_rgb(image, data), target_size)
    return DecodedImage(orient_pixels(pixels, orientation), header.size, is_upright_jpeg, str(file))


def orient_pixels(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation, as `ImageHeader.orient_boxes` does to boxes."""
    import cv2

    swap, mirror_x, mirror_y = _ORIENTATION_TRANSFORMS[orientation]
    pixels = cv2.transpose(pixels) if swap else pixels
    return cv2.flip(pixels, -1 if mirror_x and mirror_y else int(mirror_x)) if mirror_x or mirror_y else pixels


def wrap_array(pixels: Array, max_size: Callable[[Size], int | None], name: str = "image") -> DecodedImage:
    size = get_image_size(pixels)
    return DecodedImage(shrink_image(pixels, max_size(size)), size, False, name)


def read_sample_image(sample: Sample, max_size: MaxImageSize, data: bytes | None = None) -> DecodedImage:
    """A sample's image, with the size that its boxes refer to: a staged copy is smaller than that."""
    assert sample.image
    size_limit = max_size(sample.size) if callable(max_size) else max_size
    return replace(read_image(sample.image, size_limit, data), size=sample.size)


def reduce_bit_depth(samples: Array, max_value: int) -> Array:
    """Scale to uint8 by the even bit depth that `max_value` needs: cameras store 10 to 14 bits in 16-bit samples."""
    bit_depth = max(8, (max_value.bit_length() + 1) // 2 * 2)
    scaled = samples.astype(np.float32)
    scaled *= 255 / (2**bit_depth - 1)
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _has_16_bit_color(image: Image.Image, data: bytes) -> bool:
    if image.format == "PNG":
        return data[24] == 16  # the bit depth in its header
    return image.mode.startswith("RGB") and getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, ())[:1] == (16,)


def _convert_to_rgb(image: Image.Image, data: bytes) -> Array:
    if image.mode.startswith("I"):  # 16-bit gray, which Pillow's conversion would clip to white
        samples = np.asarray(image)
        return np.repeat(reduce_bit_depth(samples, int(samples.max()))[..., None], 3, 2)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if _has_16_bit_color(image, data) and pixels.max() < 64:  # Pillow keeps the high byte, and at most 14 bits are used
        import cv2

        if (color_samples := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is not None:
            return reduce_bit_depth(color_samples[..., [2, 1, 0]], int(color_samples[..., :3].max()))
    return pixels


class ImageFile:
    """An image's bytes, decoded at most once for each requested size."""

    def __init__(self, file: FileRef, size: Size) -> None:
        self.file, self.size, self.data = file, size, read_image_bytes(file)
        self._decoded: dict[Size, DecodedImage] = {}

    def decode(self, max_size: int | None) -> DecodedImage:
        size = limit_image_size(self.size, max_size)
        if size not in self._decoded:
            self._decoded[size] = read_image(self.file, max_size, self.data)
        return self._decoded[size]

    def as_jpeg(self, max_size: int | None) -> bytes:
        """An upright JPEG no larger than `max_size`: the file's bytes, validated by decoding, if it is one already."""
        if limit_image_size(self.size, max_size) == self.size and self.data.startswith(b"\xff\xd8"):
            decoded = next(iter(self._decoded.values()), None) or self.decode(max(self.size) // 8 + 1)
            if decoded.is_upright_jpeg:
                return self.data
        return encode_jpeg(self.decode(max_size).pixels)
