"""The size and orientation of an ordinary JPEG, in a tenth of the time that Pillow takes to open it."""

import struct
from typing import IO

from codebrim_tools.imaging.image_io import MAX_PIXELS, MAX_SIDE, ImageHeader

_SEGMENT = struct.Struct(">HH")  # marker, length
_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_EXIF_MARKER, _SCAN_MARKER = 0xFFE1, 0xFFDA
_SKIPPED_MARKERS = frozenset({0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)})  # tables, comments, APPn
_ORIENTATION_TAG, _ASCII, _SHORT, _LONG = 0x0112, 2, 3, 4
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}


def _parse_orientation(tiff: bytes) -> int | None:
    """None if the tag is absent, or follows an unusual entry, at which Pillow may stop reading."""
    if not (order := _BYTE_ORDERS.get(tiff[:4])):
        return None
    (offset,) = struct.unpack_from(order + "I", tiff, 4)
    (entry_count,) = struct.unpack_from(order + "H", tiff, offset)
    if (end := offset + 2 + 12 * entry_count) > len(tiff):
        return None
    for start in range(offset + 2, end, 12):
        tag, kind, count, pointer = struct.unpack_from(order + "HHII", tiff, start)
        if (tag, kind, count) == (_ORIENTATION_TAG, _SHORT, 1):
            (orientation,) = struct.unpack_from(order + "H", tiff, start + 8)
            return orientation if 1 <= orientation <= 8 else None
        is_text = kind == _ASCII and (count <= 4 or pointer + count <= len(tiff))
        if tag == _ORIENTATION_TAG or not (is_text or (kind in (_SHORT, _LONG) and count == 1)):
            break
    return None


def read_jpeg_header(stream: IO[bytes]) -> ImageHeader | None:
    """As `read_header`; None for any file that is not an ordinary JPEG within the limits."""
    if stream.read(2) != b"\xff\xd8":
        return None
    size, orientation = None, None
    try:
        while True:
            marker, length = _SEGMENT.unpack(stream.read(4))
            if marker == _SCAN_MARKER:
                return ImageHeader(size, orientation or 1) if size else None
            if length < 2:
                return None
            payload = stream.read(length - 2)
            if marker in _FRAME_MARKERS:
                bit_depth, height, width, channel_count = struct.unpack_from(">BHHB", payload)
                is_valid = 0 < width * height <= MAX_PIXELS and max(size := (width, height)) <= MAX_SIDE
                if not (is_valid and bit_depth == 8 and channel_count in (1, 3, 4)):
                    return None
            elif marker == _EXIF_MARKER and payload.startswith(b"Exif\0\0"):
                if orientation or not (orientation := _parse_orientation(payload[6:])):
                    return None
            elif marker not in _SKIPPED_MARKERS:
                return None
    except struct.error:
        return None
