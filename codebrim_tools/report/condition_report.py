"""The content of a condition report, which `pdf.write_pdf` and `xlsx.write_xlsx` lay out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codebrim_tools.structures.boxes import Array
from codebrim_tools.survey.defects import DefectSize, DefectView
from codebrim_tools.survey.quantities import Assessment
from codebrim_tools.survey.units import UnitSystem
from codebrim_tools.system.summary import summarize_fields

ChangeStatus = Literal["new", "grown", "unchanged", "not found again", "not photographed"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportImage:
    name: str
    size: tuple[int, int]  # width and height of the upright image, in which the coordinates of views are given
    load_jpeg: Callable[[], bytes | None]  # the whole upright image without overlays, at any size; None if it is lost
    homography: Array | None = None  # as `DefectView.homography`
    scale_source: str = ""
    taken: str = ""
    quality_issues: Sequence[str] = ()


@dataclass(frozen=True)
class ChangeSide:
    """A defect's location in one of two surveys."""

    image: ReportImage
    view: DefectView  # without a `number`: the region that corresponds to the other survey's defect
    number: int | None = None  # None if this survey has no such defect
    size: DefectSize | None = None


@dataclass(frozen=True)
class Change:
    status: ChangeStatus
    labels: Sequence[str]
    previous: ChangeSide | None  # None if that survey has no image of the location
    current: ChangeSide | None
    remark: str = ""


@dataclass(frozen=True)
class Comparison:
    previous_name: str  # its date or directory
    changes: Sequence[Change]


@dataclass(frozen=True, kw_only=True)
class ConditionReport:
    assessment: Assessment
    images: Sequence[ReportImage]  # every inspected image
    structure: str = ""
    date: str = ""
    inspector: str = ""
    firm: str = ""
    logo: Path | None = None
    font: Path | None = None  # a TrueType font for the characters that DejaVu Sans lacks
    units: UnitSystem = "metric"  # also selects the paper: A4 or Letter
    method: Sequence[str] = ()  # paragraphs on the model and its measured precision and recall
    not_inspected: Sequence[tuple[str, str]] = ()  # a file or a class, and the cause; elements are added to these
    comparison: Comparison | None = None

    __repr__ = summarize_fields
