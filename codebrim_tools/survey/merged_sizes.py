"""The size of a merged defect: that of the union of its views, in one registered frame."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

from codebrim_tools.measurement.homography import compute_jacobians, transform_points
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.survey.defects import DefectSize, DefectView
from codebrim_tools.survey.records import FindingMeasurement

_CENTERLINE_TOLERANCE = 0.01  # of the image's longer side: two centerlines this close are one crack
_MIN_CENTERLINE_TOLERANCE_PX = 6

Transforms = Mapping[str, Mapping[str, Array]]  # homographies, by the name of the source and then the target image


@dataclass(frozen=True, eq=False)
class MeasuredView:
    view: DefectView
    image_size: Size
    measurement: FindingMeasurement
    is_thin: bool


class _Pose(NamedTuple):
    to_reference: Array  # homography to the pixels of the reference image
    to_frame: Array  # homography to mm on the reference image's surface, or to its pixels if it has no scale


class MergedSize(NamedTuple):
    size: DefectSize
    frame_views: list[DefectView]  # see `Defect.frame_views`
    is_complete: bool  # False if some views are not registered to those that were measured
    scale_ratio: float = 1  # the largest factor by which the scales of two registered images disagree


def _rank_size(size: DefectSize) -> tuple[bool, float]:
    return size.unit == "mm", size.length or size.area or size.extent or 0


def _is_exact(entry: MeasuredView) -> bool:
    """Whether it has a traced centerline or, for a region, a mask."""
    pixels = entry.measurement.pixels
    return pixels.length is not None if entry.is_thin else not pixels.is_from_box


def _rank_view(entry: MeasuredView) -> tuple[bool, bool, float]:
    return _is_exact(entry), *_rank_size(entry.measurement.size)


def _align_scale(entry: MeasuredView, to_parent: Array, parent: MeasuredView, parent_to_frame: Array) -> Array:
    """The homography from `entry` to the frame. It keeps the image's own scale, so that no error accumulates."""
    inherited = parent_to_frame @ to_parent
    if entry.view.homography is None:
        return inherited
    x1, y1, x2, y2 = parent.view.xyxy
    center = transform_points(np.linalg.inv(to_parent), ((x1 + x2) / 2, (y1 + y2) / 2))[0]
    anchor = np.fmin(np.fmax(center, entry.view.xyxy[:2]), entry.view.xyxy[2:])
    points = anchor + np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
    source, target = transform_points(entry.view.homography, points), transform_points(inherited, points)
    if not np.isfinite([source, target]).all():
        return inherited
    source_center, target_center = source.sum(0) / 4, target.sum(0) / 4
    left, _, right = np.linalg.svd((target - target_center).T @ (source - source_center))
    isometry = np.eye(3)
    isometry[:2, :2] = left @ right
    isometry[:2, 2] = target_center - isometry[:2, :2] @ source_center
    return isometry @ entry.view.homography


def _find_poses(
    reference: MeasuredView, by_image: Mapping[str, MeasuredView], transforms: Transforms
) -> dict[str, _Pose]:
    """The `_Pose` of each image of `by_image` that a chain of registrations joins to `reference`, breadth first."""
    scale = reference.view.homography
    poses, queue = {reference.view.image: _Pose(np.eye(3), np.eye(3) if scale is None else scale)}, [reference]
    for parent in queue:
        pose = poses[parent.view.image]
        for name in transforms.get(parent.view.image, {}):
            if name in by_image and name not in poses:
                matrix = transforms[name][parent.view.image]
                poses[name] = _Pose(
                    pose.to_reference @ matrix, _align_scale(by_image[name], matrix, parent, pose.to_frame)
                )
                queue.append(by_image[name])
    return poses


def _project_geometry(geometry: shapely.Geometry, matrix: Array) -> shapely.Geometry:
    """Empty if a vertex is beyond the horizon."""
    coordinates = transform_points(matrix, shapely.get_coordinates(geometry))
    if not np.isfinite(coordinates).all():
        return shapely.Polygon()
    return shapely.make_valid(shapely.set_coordinates(np.array([geometry]), coordinates)[0])


def _build_geometry(entry: MeasuredView) -> shapely.Geometry:
    """In pixels: a region's outline, a crack's centerlines, or the longer axis of an untraced crack's box."""
    if not entry.is_thin:
        polygons = [shapely.make_valid(shapely.polygons(outline)) for outline in entry.view.list_outlines()]
        return shapely.union_all(polygons).buffer(0.5 * bool(entry.view.outlines), join_style="mitre")
    x1, y1, x2, y2 = entry.view.xyxy
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    axis = [(x1, y), (x2, y)] if x2 - x1 >= y2 - y1 else [(x, y1), (x, y2)]
    return shapely.MultiLineString([line for line in entry.view.centerlines if len(line) > 1] or [np.array(axis)])


def _iter_new_parts(
    entries: Sequence[MeasuredView], poses: Mapping[str, _Pose], transforms: Transforms
) -> Iterator[tuple[MeasuredView, shapely.Geometry, shapely.Geometry]]:
    """Each of `entries`, its geometry in pixels, and the part of that which no earlier entry covers.

    Boxes of one defect differ with the camera's angle, so a box adds only what the earlier images do not show.
    """
    geometries = [_build_geometry(entry) for entry in entries]
    for index, entry in enumerate(entries):
        name, part = entry.view.image, geometries[index]
        tolerance = max(_CENTERLINE_TOLERANCE * max(entry.image_size), _MIN_CENTERLINE_TOLERANCE_PX)
        for other, cover in zip(entries[:index], geometries, strict=False):
            other_name, is_exact = other.view.image, _is_exact(entry) and _is_exact(other)
            if not is_exact:
                cover = shapely.box(*(other.view.xyxy if other_name == name else (0, 0, *other.image_size)))
            if (matrix := transforms.get(other_name, {}).get(name)) is None:
                matrix = np.linalg.solve(poses[name].to_reference, poses[other_name].to_reference)
            cover = _project_geometry(cover, matrix)
            if is_exact and entry.is_thin:
                if not shapely.dwithin(part, cover, tolerance):
                    continue
                cover = cover.buffer(tolerance, cap_style="flat") if other_name != name else cover.buffer(1)
            if (part := part - cover).is_empty:
                break
        yield entry, geometries[index], part


def _measure_extent(parts: Sequence[shapely.Geometry], is_from_box: bool) -> float:
    """The largest distance between two points; for boxes, the longer side of the smallest enclosing rectangle."""
    from scipy.spatial.distance import pdist

    hull = shapely.GeometryCollection(list(parts)).convex_hull
    if is_from_box:
        sides = np.diff(shapely.get_coordinates(shapely.oriented_envelope(hull)), axis=0)
        return float(np.linalg.norm(sides, axis=1).max(initial=0))
    return float(pdist(shapely.get_coordinates(hull)).max(initial=0))


def _measure_union(
    reference: MeasuredView, entries: Sequence[MeasuredView], poses: Mapping[str, _Pose], transforms: Transforms
) -> DefectSize:
    """`entries` are in descending `_rank_view`. A width comes only from an image with the frame's unit."""
    unit = reference.measurement.size.unit
    measure = shapely.length if reference.is_thin else shapely.area
    total, parts = 0.0, []
    for entry, geometry, part in _iter_new_parts(entries, poses, transforms):
        parts.append(_project_geometry(part, poses[entry.view.image].to_frame))
        pixels = entry.measurement.pixels
        if simplified_size := measure(geometry):  # it only gives the ratio
            total += _rank_size(pixels)[1] * float(measure(parts[-1]) / simplified_size)
    sizes = [entry.measurement.size for entry in entries if entry.measurement.size.unit == unit]
    size = sizes[0]
    if size.length is not None:
        widest = max(sizes, key=lambda other: (other.width or -np.inf) - other.width_uncertainty)
        widest = widest if unit == "mm" else size  # pixels of different images are not comparable
        return replace(size, length=total, width=widest.width, width_uncertainty=widest.width_uncertainty)
    extent = max(_measure_extent(parts, entries[0].measurement.size.is_from_box), size.extent or 0)
    return replace(size, area=None if reference.is_thin else total, extent=extent)


def _compute_scale_ratio(entries: Sequence[MeasuredView], transforms: Transforms) -> float:
    """The largest factor by which the scales of two consecutive, registered `entries` disagree at the defect."""
    ratios = [1.0]
    for first, second in pairwise(entry.view for entry in entries if entry.view.homography is not None):
        if (matrix := transforms.get(first.image, {}).get(second.image)) is not None:
            assert first.homography is not None and second.homography is not None
            center = np.add(first.xyxy[:2], first.xyxy[2:]) / 2
            jacobians = [
                compute_jacobians(scale, center)[0] for scale in (first.homography, second.homography @ matrix)
            ]
            first_factor, second_factor = (abs(a * d - b * c) ** 0.5 for (a, b), (c, d) in jacobians)
            ratios += [first_factor / second_factor, second_factor / first_factor]
    return float(np.fmax.reduce(ratios))


def merge_sizes(entries: Sequence[MeasuredView], transforms: Transforms) -> MergedSize:
    """`entries` are all thin or all not. Unregistered sets of views may coincide, so only the largest counts."""
    pending, results = sorted(entries, key=_rank_view, reverse=True), []
    while pending:
        # For each image, and as the reference: the first view with a scale, else the first view.
        ordered = sorted(pending, key=lambda entry: entry.view.homography is None)
        reference = ordered[0]
        poses = _find_poses(reference, {entry.view.image: entry for entry in reversed(ordered)}, transforms)
        members = [entry for entry in pending if entry.view.image in poses]
        pending = [entry for entry in pending if entry.view.image not in poses]
        size, views = reference.measurement.size, []
        if members[1:]:
            size = _measure_union(reference, members, poses, transforms)
        if poses.keys() != {reference.view.image} and size.unit == "mm":
            in_order = sorted(members, key=lambda entry: entry is not reference)
            views = [replace(entry.view, homography=poses[entry.view.image].to_frame) for entry in in_order]
        results.append(MergedSize(size, views, len(members) == len(entries), _compute_scale_ratio(members, transforms)))
    return max(
        results, key=lambda result: (result.size.unit == "mm", not result.size.is_from_box, _rank_size(result.size))
    )
