"""An image's scale, from what a user states about it in flags or in a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from codebrim_tools.imaging.image_io import read_image_bytes
from codebrim_tools.measurement.markers import detect_marker_scale
from codebrim_tools.measurement.metadata_scale import build_distance_scale, read_embedded_scale
from codebrim_tools.measurement.scale import Scale, build_rectangle_scale, build_two_point_scale, build_uniform_scale
from codebrim_tools.storage.tables import TableRow, read_table
from codebrim_tools.survey.edits import select_names
from codebrim_tools.survey.elements import normalize_integers
from codebrim_tools.survey.records import ImageResult
from codebrim_tools.survey.sources import open_original, read_original
from codebrim_tools.survey.units import convert_length, parse_us_length
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError, format_name_list
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads

_COMBINATIONS = (
    {"mm_per_pixel"},
    {"marker_mm"},
    {"distance_m"},
    {"distance_m", "sensor_width_mm"},
    {"sensor_width_mm"},
    {"points", "length_mm"},
    {"points", "width_mm", "height_mm"},
)
_LENGTH_COLUMNS = {  # the field of `ScaleOptions`, and the column's unit
    template.format(unit): (template.format(metric_unit), unit)
    for metric_unit, templates in (
        ("mm", ("{}_per_pixel", "marker_{}", "sensor_width_{}", "length_{}", "width_{}", "height_{}")),
        ("m", ("distance_{}",)),
    )
    for template in templates
    for unit in (metric_unit, "in", "ft")
}
_POINT_COLUMNS = [f"{axis}{index}" for index in range(1, 5) for axis in "xy"]


@dataclass(frozen=True)
class ScaleOptions:
    """One source of scale. Points are x1, y1, x2, y2, ... in pixels of the upright image."""

    mm_per_pixel: float | None = None
    marker_mm: float | None = None  # the width of the printed marker's black square
    distance_m: float | None = None  # from the camera to the surface
    sensor_width_mm: float | None = None  # if EXIF lacks it; alone, it applies to the laser distance in XMP
    points: Sequence[float] | None = None  # two with `length_mm`, or four corners with `width_mm` and `height_mm`
    length_mm: float | None = None
    width_mm: float | None = None  # from the first corner to the second
    height_mm: float | None = None

    def list_provided_names(self) -> set[str]:
        return {name for name, value in vars(self).items() if value is not None}


def _build_point_scale(options: ScaleOptions, image: ImageResult) -> Scale:
    points = np.asarray(options.points, float)
    if options.length_mm is not None:
        scale = build_two_point_scale(points, options.length_mm)
    else:
        scale = build_rectangle_scale(points, options.width_mm or 0, options.height_mm or 0)
    if points.min() < 0 or (points.reshape(-1, 2) > image.size).any():
        raise CodebrimError("a point lies outside its {}x{} pixels; correct it".format(*image.size))
    return scale


def _build_scale(options: ScaleOptions, image: ImageResult, directory: Path) -> Scale | None:
    """None if the image has no marker, or no laser distance."""
    if options.mm_per_pixel is not None:
        return build_uniform_scale(options.mm_per_pixel)
    if options.points is not None:
        return _build_point_scale(options, image)
    if options.marker_mm is not None:
        return detect_marker_scale(read_original(image, directory).pixels, options.marker_mm)
    if image.seconds is not None:
        raise CodebrimError("a video frame has no focal length; use two points or a marker")
    data = read_image_bytes(open_original(image, directory))
    if options.distance_m is None:
        return read_embedded_scale(data, options.sensor_width_mm)
    return build_distance_scale(data, 1000 * options.distance_m, options.sensor_width_mm)


def build_scales(options: ScaleOptions, images: Sequence[ImageResult], directory: Path) -> dict[str, Scale]:
    """The scale of each of `images` that `options` gives one, by digest. The others are named in a warning."""
    if options.list_provided_names() not in _COMBINATIONS:
        raise CodebrimError(
            f"{', '.join(sorted(options.list_provided_names())) or 'no value'} is not one source of scale; give "
            "mm_per_pixel, marker_mm, distance_m, two points and length_mm, or four points, width_mm and height_mm"
        )
    if options.points is not None and len(images) != 1:
        raise CodebrimError(f"points apply to one image, not to {len(images)}; name that image")

    def build_image_scale(image: ImageResult) -> Scale | None:
        try:
            return _build_scale(options, image, directory)
        except UnreadableImageError:
            raise
        except CodebrimError as error:
            raise CodebrimError(f"{image.name}: {error}") from error

    scales = list(
        map_in_threads(build_image_scale, images, "scaling") if images[1:] else map(build_image_scale, images)
    )
    if names := [image.name for image, scale in zip(images, scales, strict=True) if not scale]:
        reference = "marker" if options.marker_mm else "laser distance"
        logger.warning("No %s was found in %s", reference, format_name_list(names))
    return {image.digest: scale for image, scale in zip(images, scales, strict=True) if scale}


def select_images(selectors: Iterable[str], images: Sequence[ImageResult]) -> list[ImageResult]:
    names = select_names(selectors, [image.name for image in images])
    return [image for image in images if image.name in names]


def _read_length(row: TableRow, column: str) -> float:
    """The cell in the unit of its `ScaleOptions` field. A unit in the cell overrides that of the heading."""
    name, column_unit = _LENGTH_COLUMNS[column]
    unit = _LENGTH_COLUMNS[name][1]
    return parse_us_length(row.get_text(column), unit) or convert_length(row.get_number(column), column_unit, unit)


def _read_row_options(row: TableRow) -> ScaleOptions:
    values: dict[str, Any] = {}
    for column in filter(row.has_value, _LENGTH_COLUMNS):
        if (name := _LENGTH_COLUMNS[column][0]) in values:
            raise row.make_error(f"{column} repeats a length in another unit; keep one of them")
        values[name] = _read_length(row, column)
    return ScaleOptions(
        points=[row.get_number(name) for name in _POINT_COLUMNS if row.has_value(name)] or None, **values
    )


def read_scale_table(path: Path, images: Sequence[ImageResult], directory: Path) -> dict[str, Scale]:
    """As `build_scales`, for each row. A row for fewer images overrides one for more, such as their directory's."""
    names = [*_LENGTH_COLUMNS, *_POINT_COLUMNS]
    results, row_numbers = [], dict[str, int]()
    directories = {image.name.partition("/")[0] for image in images}
    numbered_directories = {normalize_integers(name): name for name in sorted(directories) if name.isdigit()}
    for row in read_table(path, {"image": ("photo", "file", "file name")}, dict.fromkeys(names, ())):
        selector, options = row.get_text("image").replace("\\", "/"), _read_row_options(row)
        if selector not in directories:
            selector = numbered_directories.get(normalize_integers(selector), selector)
        if (first_row := row_numbers.setdefault(selector, row.row_number)) != row.row_number:
            raise row.make_error(f"{selector} repeats row {first_row}; delete one of them")
        try:
            selected = select_images([selector], images)
            results.append((len(selected), build_scales(options, selected, directory)))
        except CodebrimError as error:
            raise row.make_error(str(error)) from error
    results.sort(key=lambda result: -result[0])
    return {digest: scale for _, scales in results for digest, scale in scales.items()}
