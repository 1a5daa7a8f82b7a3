"""The original of a converted image. It is stored in a JPEG comment, so it follows the file through any rename."""

import re
from typing import NamedTuple

from codebrim_tools.imaging.image_io import ImageHeader, read_header, read_image_bytes
from codebrim_tools.imaging.jpeg_header import read_jpeg_header
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.storage.sources import ARCHIVE_ERRORS, FileRef
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.dataset import OriginalImage, Sample
from codebrim_tools.system.errors import UnreadableImageError

_COMMENT_OFFSET = 20  # after the start-of-image marker and the JFIF segment, which must come first
_COMMENT_MARKER = b"\xff\xfe"
_SEARCH_LENGTH = 256
_COMMENT = re.compile(
    rb"\xff\xfe..codebrim-tools original ([0-9a-f]{32}) ([1-9]\d{0,8})x([1-9]\d{0,8}) stored (\d{1,9})x(\d{1,9});", re.S
)


class ImageIdentity(NamedTuple):
    """The digests under which a model may have recorded an image."""

    digest: str  # of the file's bytes
    aliases: frozenset[str]  # `digest`; for a converted image also its original's, and its own without the comment


def embed_original(jpeg: bytes, size: Size, original: OriginalImage) -> bytes:
    """`jpeg`, which `encode_jpeg` wrote from pixels of `size`, with a comment that records `original`."""
    text = "codebrim-tools original {} {}x{} stored {}x{};".format(original.digest, *original.size, *size).encode()
    segment = _COMMENT_MARKER + (len(text) + 2).to_bytes(2, "big") + text
    return jpeg[:_COMMENT_OFFSET] + segment + jpeg[_COMMENT_OFFSET:]


def read_header_and_original(image: FileRef) -> tuple[ImageHeader, OriginalImage | None]:
    """The original is the one that `image` records. If it has since been cropped or resized, only the digest holds."""
    try:
        with image.source.open(image.name) as file:
            match = _COMMENT.search(file.read(_SEARCH_LENGTH))
            file.seek(0)
            header = read_jpeg_header(file) or read_header(image)
    except (OSError, *ARCHIVE_ERRORS) as error:
        raise UnreadableImageError(f"{image}: {getattr(error, 'strerror', None) or error}") from error
    if not match:
        return header, None
    width, height, *stored_size = map(int, match.groups()[1:])
    size = (width, height) if tuple(stored_size) == header.size else header.size
    return header, OriginalImage(match[1].decode(), size)


def identify_image(data: bytes, original: OriginalImage | None = None) -> ImageIdentity:
    """The identity of the image file `data`. `original` is needed only for a copy that does not record it."""
    file_digest = compute_digest(data)
    aliases = {file_digest, original.digest} if original else {file_digest}
    if match := _COMMENT.search(data, 0, _SEARCH_LENGTH):
        aliases |= {match[1].decode(), compute_digest(data[: match.start()] + data[match.end() :])}
    return ImageIdentity(file_digest, frozenset(aliases))


def identify_sample(sample: Sample) -> ImageIdentity:
    assert sample.image
    return identify_image(read_image_bytes(sample.image), sample.original)
