"""A physical defect with its size and its appearances in images: the input of condition states and quantities."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from codebrim_tools.structures.boxes import Array


@dataclass(frozen=True, kw_only=True)
class DefectSize:
    """Lengths are in `unit` and the area in its square. None is a value that was not measured."""

    unit: Literal["mm", "px"] = "px"
    length: float | None = None  # of a crack's centerline
    width: float | None = None  # a crack's robust maximum, which determines its state
    median_width: float | None = None
    width_uncertainty: float = 0
    area: float | None = None
    extent: float | None = None  # the largest
    extent_uncertainty: float = 0
    is_from_box: bool = False  # there is no mask
    is_drawn: bool = False  # a crack that was traced from an inspector's box or line, or else has that line's length

    @property
    def measured_from(self) -> Literal["mask", "box", "traced", "line"]:
        if self.is_drawn:
            return "line" if self.width is None else "traced"
        return "box" if self.is_from_box else "mask"


@dataclass(frozen=True, eq=False)
class DefectView:
    """One finding. Coordinates are pixels of the upright image."""

    image: str
    xyxy: tuple[float, float, float, float]
    outlines: Sequence[Array] = ()  # polygons (N,2) of its mask; without any, the box is its outline
    centerlines: Sequence[Array] = ()  # polylines (N,2) of a crack
    homography: Array | None = None  # (3,3) from pixels to mm on the surface; diag(s, s, 1) for s mm per pixel
    widest_point: tuple[float, float] | None = None  # of a crack
    orientation_degrees: float | None = None  # of a crack: counterclockwise from the image's horizontal

    def list_outlines(self) -> list[Array]:
        x1, y1, x2, y2 = self.xyxy
        outlines = [np.asarray(outline, float) for outline in self.outlines if len(outline) > 2]
        return outlines or [np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], float)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Defect:
    number: int  # permanent
    labels: Sequence[str]
    views: Sequence[DefectView]  # several if findings were merged
    # Those of several registered images, each with a `homography` to one shared frame in mm; else empty.
    frame_views: Sequence[DefectView] = ()
    size: DefectSize = field(default_factory=DefectSize)
    element_id: str | None = None
    inspector_state: int | None = None
    inspector_quantity: float | None = None  # in its element's unit
    is_reviewed: bool = False
    note: str = ""
