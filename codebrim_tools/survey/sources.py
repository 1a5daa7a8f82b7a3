"""The location of an image's original file, stored relative to the survey directory."""

import os
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from codebrim_tools.imaging.image_io import DecodedImage, read_image, read_image_bytes, wrap_array
from codebrim_tools.imaging.mosaic import open_mosaic
from codebrim_tools.imaging.video import read_frame
from codebrim_tools.storage.files import compute_digest, compute_file_digest
from codebrim_tools.storage.sources import FileRef, open_source
from codebrim_tools.survey.records import ImageResult, Source
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError


def encode_path(path: str | Path) -> str:
    return quote(os.fsencode(path))


def decode_path(encoded_path: str) -> str:
    return os.fsdecode(unquote_to_bytes(encoded_path))


def encode_root(root: Path, directory: Path) -> str:
    """The first element of a `Source`, for the input directory or zip `root` of the survey in `directory`."""
    return encode_path(os.path.relpath(os.path.realpath(root), os.path.realpath(directory)))


def encode_source(file: FileRef, directory: Path) -> Source:
    return encode_root(file.source.path, directory), encode_path(file.name)


def resolve_root(source: Source, directory: Path) -> Path:
    return Path(os.path.normpath(directory.resolve() / decode_path(source[0])))


def resolve_path(source: Source, directory: Path) -> Path:
    """Equal for one file, whichever of its parent directories was the input."""
    return resolve_root(source, directory) / decode_path(source[1])


def compute_frame_digest(video_digest: str, seconds: float) -> str:
    return compute_digest(f"{video_digest} {seconds}".encode())


@lru_cache(maxsize=64)
def _compute_cached_digest(path: Path, _modification_time: int) -> str:
    return compute_file_digest(path)


def open_original(image: ImageResult, directory: Path) -> FileRef:
    """The image or video file of `image`. Raises `UnreadableImageError` if it is missing or its digest differs."""
    try:
        file = FileRef(open_source(resolve_root(image.source, directory))[0], decode_path(image.source[1]))
        if image.seconds is None and not image.is_mosaic:
            actual_digest = compute_digest(read_image_bytes(file))
        else:
            digest = _compute_cached_digest(Path(str(file)), os.stat(str(file)).st_mtime_ns)
            actual_digest = digest if image.seconds is None else compute_frame_digest(digest, image.seconds)
    except (CodebrimError, OSError, KeyError):  # KeyError: the zip no longer has that member
        actual_digest = None
    if actual_digest != image.digest:
        raise UnreadableImageError(
            f"{image.name}: the original has moved or changed since it was inspected; "
            "run `codebrim detect` on its current location, then this command again"
        )
    return file


def read_original(image: ImageResult, directory: Path, max_size: int | None = None) -> DecodedImage:
    file = open_original(image, directory)
    if image.is_mosaic and max_size:
        with open_mosaic(file) as mosaic:
            return mosaic.read_window(None, max_size)
    if image.seconds is None:
        return read_image(file, max_size)
    return wrap_array(read_frame(file, image.seconds), lambda _: max_size)
