"""Scales from an image file's metadata. Altitudes and `SubjectDistance` are never read."""

import io
import math

from PIL import ExifTags, Image

from codebrim_tools.imaging.exif import find_xmp_value, read_tags, read_xmp
from codebrim_tools.measurement.scale import Scale, ScaleSource, build_uniform_scale, validate_length
from codebrim_tools.system.errors import CodebrimError

_TAG = ExifTags.Base
_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_RESOLUTION_UNIT_MM = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_DISTANCE_UNCERTAINTY = 0.05  # assumed: a nominal focal length, and a surface that only roughly faces the camera

_PIXEL_SCALE_TAG, _TIE_POINT_TAG, _TRANSFORMATION_TAG, _GEO_KEYS_TAG = 33550, 33922, 34264, 34735
_MODEL_TYPE_KEY, _PROJECTION_KEY, _LINEAR_UNIT_KEY = 1024, 3072, 3076
_GEOGRAPHIC_MODEL, _WEB_MERCATOR, _METER = 2, 3857, 9001
_LINEAR_UNIT_MM = {_METER: 1000.0, 9002: 304.8, 9003: 1200_000 / 3937, 1025: 1.0, 1033: 10.0}
_UTM_PROJECTIONS = (range(32601, 32661), range(32701, 32761), range(25828, 25839), range(26901, 26924))
_EQUATORIAL_RADIUS_M, _ECCENTRICITY_SQUARED = 6378137.0, 0.00669438  # WGS 84


def _parse_positive(value: object) -> float:
    """0 for a tag that is absent, damaged or not positive."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, ZeroDivisionError):
        return 0.0
    return number if 0 < number < math.inf else 0.0


def _compute_focal_length_px(tags: dict[int, float], size: tuple[int, int], sensor_width_mm: float | None) -> float:
    focal_length_mm = tags.get(_TAG.FocalLength, 0)
    exif_size = tags.get(_TAG.ExifImageWidth, 0), tags.get(_TAG.ExifImageHeight, 0)
    is_cropped = all(exif_size) and not math.isclose(
        max(exif_size) / min(exif_size), max(size) / min(size), rel_tol=0.02
    )
    if is_cropped or tags.get(_TAG.DigitalZoomRatio, 0) > 1.02:
        raise CodebrimError("cropped or digitally zoomed, so a distance gives no scale; use two points or a marker")
    if sensor_width_mm is not None and focal_length_mm:
        validate_length("a sensor width", sensor_width_mm)
        return focal_length_mm / sensor_width_mm * max(size)
    if equivalent_mm := tags.get(_TAG.FocalLengthIn35mmFilm):
        return equivalent_mm / _FULL_FRAME_DIAGONAL_MM * math.hypot(*size)
    if not focal_length_mm:
        raise CodebrimError("no focal length in EXIF, so a distance gives no scale; use two points or a marker")
    resolution = tags.get(_TAG.FocalPlaneXResolution)
    unit_mm = _RESOLUTION_UNIT_MM.get(int(tags.get(_TAG.FocalPlaneResolutionUnit, 2)))
    if not (resolution and unit_mm and all(exif_size)):
        raise CodebrimError("no sensor size in EXIF; give the sensor's width, or use two points or a marker")
    return focal_length_mm * resolution / unit_mm * max(size) / max(exif_size)


def build_distance_scale(
    data: bytes, distance_mm: float, sensor_width_mm: float | None = None, source: ScaleSource = "distance"
) -> Scale:
    """For the image file `data`, of a surface that faces the camera. `sensor_width_mm` is the longer side."""
    validate_length("a distance", distance_mm)
    with Image.open(io.BytesIO(data)) as image:
        size = image.size
    tags = {tag: _parse_positive(value) for tag, value in read_tags(data)[0].items()}
    focal_length_px = _compute_focal_length_px(tags, size, sensor_width_mm)
    focal_length_mm = tags.get(_TAG.FocalLength, 0)
    if distance_mm <= max(2 * focal_length_mm, 20):
        raise CodebrimError(f"a distance of {distance_mm:g} mm is too short for the lens to focus; check its unit")
    return build_uniform_scale((distance_mm - focal_length_mm) / focal_length_px, source, _DISTANCE_UNCERTAINTY)


def _read_laser_distance_mm(image: Image.Image) -> float:
    """DJI's rangefinder distance; 0 without a valid reading."""
    xmp = read_xmp(image)
    is_valid = find_xmp_value(xmp, b"LRFStatus") in (None, b"Normal")
    return 1000 * _parse_positive(find_xmp_value(xmp, b"LRFTargetDistance")) if is_valid else 0.0


def _read_geotiff_scale(tags: dict) -> Scale | None:
    if _PIXEL_SCALE_TAG in tags:
        step_x, step_y = map(abs, tags[_PIXEL_SCALE_TAG][:2])
        northing = tags[_TIE_POINT_TAG][4] if _TIE_POINT_TAG in tags else math.nan
    elif _TRANSFORMATION_TAG in tags:
        matrix = tags[_TRANSFORMATION_TAG]
        step_x, step_y, northing = math.hypot(matrix[0], matrix[4]), math.hypot(matrix[1], matrix[5]), matrix[7]
    else:
        return None
    directory = tags.get(_GEO_KEYS_TAG, ())
    keys = dict(zip(directory[4::4], directory[7::4], strict=True))
    projection = keys.get(_PROJECTION_KEY)
    if projection == _WEB_MERCATOR:
        unit_x = unit_y = 1000 / math.cosh(northing / _EQUATORIAL_RADIUS_M)
    elif keys.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL:
        latitude = math.radians(northing)
        denominator = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
        mm_per_degree = math.radians(1000 * _EQUATORIAL_RADIUS_M) / math.sqrt(denominator)
        unit_x, unit_y = mm_per_degree * math.cos(latitude), mm_per_degree * (1 - _ECCENTRICITY_SQUARED) / denominator
    else:
        unit = keys.get(_LINEAR_UNIT_KEY, _METER if any(projection in codes for codes in _UTM_PROJECTIONS) else None)
        if unit not in _LINEAR_UNIT_MM:
            raise CodebrimError("the GeoTIFF does not state the unit of its pixel size; give mm per pixel")
        unit_x = unit_y = _LINEAR_UNIT_MM[unit]
    return build_uniform_scale(step_x * unit_x, "geotiff", vertical_mm_per_pixel=step_y * unit_y)


def read_tiff_scale(tags: dict) -> Scale | None:
    try:
        return _read_geotiff_scale(tags)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise CodebrimError("the GeoTIFF tags are damaged; give mm per pixel") from error


def read_embedded_scale(data: bytes, sensor_width_mm: float | None = None) -> Scale | None:
    """From the GeoTIFF pixel size or the laser distance of the image file `data`; None if it has neither.

    Raises CodebrimError, without the file's name, if it has one that gives no scale.
    """
    with Image.open(io.BytesIO(data)) as image:
        scale = read_tiff_scale(dict(getattr(image, "tag_v2", {})))
        distance_mm = _read_laser_distance_mm(image)
    return scale or (build_distance_scale(data, distance_mm, sensor_width_mm, "laser") if distance_mm else None)
