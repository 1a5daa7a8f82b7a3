"""The part of an element that a defect occupies in one image, as a shapely geometry."""

import numpy as np
import shapely

from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.survey.conditions import ConditionLimits
from codebrim_tools.survey.defects import Defect, DefectView
from codebrim_tools.survey.elements import Element
from codebrim_tools.survey.units import UNITS


def project_points(points: Array, homography: Array | None) -> Array:
    if homography is None:
        return np.asarray(points, float)
    projected = np.asarray(points, float) @ homography[:, :2].T + homography[:, 2]
    return projected[:, :2] / projected[:, 2:]


def _get_axis_direction(view: DefectView, element: Element, reference: Array) -> Array:
    """The unit vector on the surface that corresponds to `element.axis` in the image, at the pixel `reference`."""
    step = (1, 0) if element.axis == "horizontal" else (0, 1)
    start, end = project_points(np.array([reference, reference + step]), view.homography)
    return (end - start) / np.linalg.norm(end - start)


def _project_to_axis(view: DefectView, direction: Array) -> Array:
    """The positions along `direction` of the vertices of the centerlines, or else of the outlines."""
    lines = [line for line in view.centerlines if len(line) > 1] or view.list_outlines()
    return project_points(np.concatenate(lines), view.homography) @ direction


def build_footprint(
    defect: Defect, view: DefectView, element: Element, limits: ConditionLimits, reference: Array
) -> shapely.Geometry:
    """In mm, or in pixels if `view` has no scale. `reference` is one pixel, shared by all views of an image.

    On an element measured by length it is a rectangle of height 1, so that its area is the length along the axis.
    """
    has_scale = view.homography is not None
    if UNITS[element.unit].dimension == "length":
        positions = _project_to_axis(view, _get_axis_direction(view, element, reference))
        margin = max(limits.min_length_mm * has_scale - np.ptp(positions), 0) / 2
        return shapely.box(positions.min() - margin, 0, positions.max() + margin, 1)
    centerlines = [project_points(line, view.homography) for line in view.centerlines if has_scale and len(line) > 1]
    radius = limits.crack_strip_width_mm / 2
    polygons = [shapely.buffer(shapely.linestrings(line), radius, cap_style="flat") for line in centerlines]
    if not (polygons and all(map(is_thin_class, defect.labels))):
        outlines = [project_points(outline, view.homography) for outline in view.list_outlines()]
        polygons += [shapely.make_valid(shapely.polygons(outline)) for outline in outlines]
    return shapely.union_all(polygons) if polygons[1:] else polygons[0]


class Coverage:
    """The footprints, in each image, of the defects of `element` that were counted so far."""

    def __init__(self, element: Element, limits: ConditionLimits) -> None:
        self._element, self._limits = element, limits
        self._footprints: dict[str, list[shapely.Geometry]] = {}
        self._references: dict[str, Array] = {}

    def build_footprints(self, defect: Defect) -> dict[str, shapely.Geometry]:
        """By image, in the order of `defect.views`."""
        footprints: dict[str, shapely.Geometry] = {}
        for view in defect.views:
            reference = self._references.setdefault(view.image, np.array(view.xyxy[:2], float))
            footprint = build_footprint(defect, view, self._element, self._limits, reference)
            footprints[view.image] = footprint | footprints[view.image] if view.image in footprints else footprint
        return footprints

    def _get_frame_axis(self, defect: Defect) -> Array:
        view = defect.frame_views[0]
        return _get_axis_direction(view, self._element, self._references[view.image])

    def build_frame_footprint(self, defect: Defect) -> shapely.Geometry:
        """The union of the footprints of `defect.frame_views`, in their frame. Call `build_footprints` first."""
        views = defect.frame_views
        if views and UNITS[self._element.unit].dimension == "length":
            spans = (_project_to_axis(view, self._get_frame_axis(defect)) for view in views)
            return shapely.union_all([shapely.box(span.min(), 0, span.max(), 1) for span in spans])
        return shapely.union_all(
            [build_footprint(defect, view, self._element, self._limits, self._references[view.image]) for view in views]
        )

    def _move_to_frame(self, geometry: shapely.Geometry, defect: Defect, view: DefectView) -> shapely.Geometry:
        """`geometry` is in the coordinates of the footprint of `view`, whose image is in `defect.frame_views`."""
        frame_view = next(other for other in defect.frame_views if other.image == view.image)
        assert view.homography is not None and frame_view.homography is not None
        matrix = frame_view.homography @ np.linalg.inv(view.homography)
        if UNITS[self._element.unit].dimension == "length":
            direction = _get_axis_direction(view, self._element, self._references[view.image])
            center = project_points(np.reshape(view.xyxy, (2, 2)), view.homography).mean(0)
            start, end = project_points(np.array([center, center + direction]), matrix) @ self._get_frame_axis(defect)
            matrix = np.array([[end - start, 0, start - (end - start) * (center @ direction)], [0, 1, 0], [0, 0, 1]])
        return shapely.make_valid(shapely.transform(geometry, lambda points: project_points(points, matrix)))

    def add_footprints(self, defect: Defect, footprints: dict[str, shapely.Geometry]) -> float:
        """Returns the fraction of `defect` that was already covered: in its frame, else the largest in one image."""
        covered = {}
        for image, footprint in footprints.items():
            counted = self._footprints.setdefault(image, [])
            overlapping = [counted[index] for index in np.flatnonzero(shapely.intersects(footprint, counted))]
            if overlapping and footprint.area:
                covered[image] = footprint & shapely.union_all(overlapping)
            counted.append(footprint)
        if covered and (frame_footprint := self.build_frame_footprint(defect)).area:
            names = covered.keys() & {view.image for view in defect.frame_views}
            views = {view.image: view for view in defect.views if view.image in names and view.homography is not None}
            parts = [self._move_to_frame(covered[name], defect, view) for name, view in views.items()]
            return min((frame_footprint & shapely.union_all(parts)).area / frame_footprint.area, 1)
        return min(max((part.area / footprints[image].area for image, part in covered.items()), default=0), 1)
