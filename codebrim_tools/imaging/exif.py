"""EXIF and XMP: the capture time, the GPS position, and a copy of all metadata for corrected pixels."""

import io
import re
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin

from codebrim_tools.structures.boxes import Array

_GPS, _TAG, _IFD = ExifTags.GPS, ExifTags.Base, ExifTags.IFD
_TAG_ERRORS = (OSError, LookupError, TypeError, ValueError, OverflowError, AttributeError, struct.error)  # Pillow's
# The other tags of the first directory describe how the original's pixels are stored.
_DESCRIPTIVE_TAGS = (
    *(_TAG.DocumentName, _TAG.ImageDescription, _TAG.Make, _TAG.Model, _TAG.Software, _TAG.DateTime, _TAG.Artist),
    *(_TAG.Copyright, _TAG.XResolution, _TAG.YResolution, _TAG.ResolutionUnit, _TAG.Rating),
    *(_TAG.XPTitle, _TAG.XPComment, _TAG.XPAuthor, _TAG.XPKeywords, _TAG.XPSubject),
)
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_MAX_JPEG_SEGMENT_BYTES = 65_500
# DJI's properties, one with DJI's own spelling error, then XMP's standard `exif:` ones.
_XMP_LATITUDE, _XMP_LONGITUDE = rb"(?:Gps|GPS|(?<=dji:))Latitude", rb"(?:Gps|GPS|(?<=dji:))Longt?itude"


def _read_exif(image: Image.Image) -> Image.Exif:
    """getexif() decodes a PNG completely if it has no EXIF chunk."""
    return image.getexif() if "exif" in image.info or image.format == "TIFF" else Image.Exif()


def _read_directory(image: Image.Image, pointer_tag: int) -> dict:
    with suppress(*_TAG_ERRORS):
        return _read_exif(image).get_ifd(pointer_tag)
    return {}


def read_tags(data: bytes) -> tuple[dict, dict]:
    with Image.open(io.BytesIO(data)) as image:
        return _read_directory(image, _IFD.Exif), _read_directory(image, _IFD.GPSInfo)


def read_xmp(image: Image.Image) -> bytes:
    xmp = image.info.get("xmp") or b""
    return xmp.encode() if isinstance(xmp, str) else xmp if isinstance(xmp, bytes) else b""


def find_xmp_value(xmp: bytes, name_pattern: bytes) -> bytes | None:
    """A property's value, whether it is an attribute or an element."""
    match = re.search(rb":" + name_pattern + rb"""\s*(?:=\s*["']|>)\s*([^"'<\s]*)""", xmp)
    return match[1] if match else None


def _parse_degrees(components: Any, reference: str | bytes, hemispheres: str) -> float:
    """`components` are degrees, minutes and seconds; the last two may be absent or 0/0. `hemispheres` is NS or EW."""
    degrees, *fractions = components if isinstance(components, tuple | list) else [components]
    fractions = [0 if getattr(value, "denominator", 1) == 0 == value.numerator else value for value in fractions]
    angle = abs(float(degrees)) + sum(float(value) / 60**index for index, value in enumerate(fractions, 1))
    letter = (reference.decode() if isinstance(reference, bytes) else reference).strip()[0].upper()
    return -angle if hemispheres.index(letter) or float(degrees) < 0 else angle


def _parse_xmp_degrees(xmp: bytes, name_pattern: bytes, hemispheres: str) -> float:
    """Signed decimal degrees, or XMP's standard `12,20.25S`."""
    text = (find_xmp_value(xmp, name_pattern) or b"").decode()
    if text[-1] not in hemispheres:
        return float(text)
    return _parse_degrees([float(value) for value in text[:-1].split(",")], text[-1], hemispheres)


def _validate_position(latitude: float, longitude: float) -> tuple[float, float]:
    if not (abs(latitude) <= 90 and abs(longitude) <= 180) or latitude == longitude == 0:
        raise ValueError("not a position")
    return round(latitude, 7), round(longitude, 7)


def _read_position(gps: dict, xmp: bytes) -> tuple[float, float] | None:
    with suppress(*_TAG_ERRORS):
        latitude = _parse_degrees(gps[_GPS.GPSLatitude], gps[_GPS.GPSLatitudeRef], "NS")
        return _validate_position(latitude, _parse_degrees(gps[_GPS.GPSLongitude], gps[_GPS.GPSLongitudeRef], "EW"))
    with suppress(*_TAG_ERRORS):
        latitude = _parse_xmp_degrees(xmp, _XMP_LATITUDE, "NS")
        return _validate_position(latitude, _parse_xmp_degrees(xmp, _XMP_LONGITUDE, "EW"))
    return None


class ImageMetadata(NamedTuple):
    taken: str | None = None  # the capture time
    position: tuple[float, float] | None = None  # latitude, longitude
    has_xmp: bool = False
    is_georeferenced: bool = False


def read_metadata(data: bytes) -> ImageMetadata:
    """Damaged tags, and a position of 0, 0, count as absent."""
    with Image.open(io.BytesIO(data)) as image:
        is_georeferenced = any(tag in getattr(image, "tag_v2", ()) for tag in _GEOTIFF_TAGS)
        timestamp = _read_directory(image, _IFD.Exif).get(_TAG.DateTimeOriginal)
        gps, xmp = _read_directory(image, _IFD.GPSInfo), read_xmp(image)
    taken = timestamp.strip("\0 ").replace(":", "-", 2) if isinstance(timestamp, str) else None
    return ImageMetadata(taken, _read_position(gps, xmp), bool(xmp), is_georeferenced)


def _build_exif(tags: dict) -> Image.Exif:
    exif = Image.Exif()
    exif.update(tags)
    return exif


def _select_writable_tags(tags: dict, pointer_tag: int | None = None) -> dict:
    """`tags` of one directory, without the damaged ones."""
    writable = {}
    for tag, value in tags.items():
        with suppress(*_TAG_ERRORS):
            if len(_build_exif({pointer_tag: {tag: value}} if pointer_tag else {tag: value}).tobytes()) < 60_000:
                writable[tag] = value
    return writable


def _copy_exif(image: Image.Image) -> Image.Exif:
    source = _read_exif(image)
    tags = _select_writable_tags({tag: source[tag] for tag in _DESCRIPTIVE_TAGS + _GEOTIFF_TAGS if tag in source})
    for pointer_tag in (_IFD.Exif, _IFD.GPSInfo):
        directory = {tag: value for tag, value in _read_directory(image, pointer_tag).items() if tag != _IFD.Interop}
        if directory := _select_writable_tags(directory, pointer_tag):
            tags[pointer_tag] = directory
    return _build_exif(tags)


def encode_with_metadata(pixels: Array, original: bytes, image_format: str) -> bytes:
    """Upright pixels as JPEG, PNG or TIFF, with the EXIF, XMP, RGB color profile and GeoTIFF tags of `original`."""
    with Image.open(io.BytesIO(original)) as image:
        exif, profile = _copy_exif(image), image.info.get("icc_profile") if image.mode.startswith("RGB") else None
        xmp = re.sub(rb"""(tiff:Orientation\s*(?:=\s*["']|>)\s*)\d""", rb"\g<1>1", read_xmp(image))
    options: dict = {"quality": 95} if image_format == "JPEG" else {"compress_level": 1}
    if image_format == "JPEG":
        if len(exif.tobytes()) > _MAX_JPEG_SEGMENT_BYTES:
            exif[_IFD.Exif].pop(_TAG.MakerNote, None)
        options["xmp"] = xmp if len(xmp) <= _MAX_JPEG_SEGMENT_BYTES else b""
    elif xmp and image_format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", xmp.decode(errors="replace"))
    elif xmp:
        exif[_TAG.XMLPacket] = xmp
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, exif=exif.tobytes(), icc_profile=profile, **options)
    return buffer.getvalue()
