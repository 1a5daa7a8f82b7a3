"""The records of a survey, as survey.sqlite stores them and as detect.json and review.json export them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field, json

from codebrim_tools.artifacts.segmenter_model import DatasetMetric
from codebrim_tools.imaging.draw import Outline
from codebrim_tools.imaging.mosaic import Georeference
from codebrim_tools.imaging.quality import ImageQuality
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.masks import BitmapMask
from codebrim_tools.structures.operating_points import ClassMeasurement
from codebrim_tools.survey.defects import DefectSize
from codebrim_tools.survey.elements import Assignment, Element

SURVEY_FORMAT = 2
Corners = tuple[float, float, float, float]
Line = tuple[float, float, float, float]  # through (x1, y1) and (x2, y2), in that direction
Source = tuple[str, str]  # input directory or zip, relative to the survey directory, and the path in it; URL-quoted
Time = Annotated[float, Meta(ge=0)]  # seconds since 1970; of two entries with one key, the later applies
FieldName = Literal["status", "geometry", "labels", "note", "condition", "quantity", "element"]
DecisionStatus = Literal["open", "accepted", "rejected", "split"]
Quantity = tuple[Annotated[float, Meta(ge=0)], str]  # and its unit, a key of `units.UNITS`
SHAPE_MASK_PREFIX = "shape "


class LabelScores(Struct, frozen=True, array_like=True):
    final: float
    detector: float
    verifier: float | None


class DetectedBox(Struct, frozen=True, omit_defaults=True):
    xyxy: Corners
    labels: dict[str, LabelScores]
    dropped: bool = False  # over the detector's threshold, and rejected by the verifier
    crop: str | None = None  # files in pictures/
    heatmap: str | None = None
    mask: str | None = None  # the id of a `StoredMask`, which only survey.sqlite holds


class StoredMask(Struct, frozen=True):
    bitmap: BitmapMask
    outline: Outline  # simplified, for drawing
    tracks: bytes = b""  # of a crack: its centerline and width at each pixel, from `measurements.encode_tracks`


class FindingMeasurement(Struct, frozen=True):
    """Of one label of a finding. The fields from `orientation_degrees` on are those of a traced crack."""

    pixels: DefectSize
    millimeters: DefectSize | None = None  # None without a scale that is valid at the finding
    orientation_degrees: float | None = None
    max_width_position: tuple[float, float] | None = None
    median_width_uncertainty_px: float = 0
    centerlines: list[list[float]] = []  # each x0, y0, x1, y1, ...

    @property
    def size(self) -> DefectSize:
        return self.millimeters or self.pixels


class StoredFinding(Struct, frozen=True):
    number: int  # permanent, and never reused
    key: str  # of its decision in `Review.decisions`
    box: DetectedBox | None  # the latest detection that matched it; None if there never was one
    superseded: bool = False  # True if the image's current result does not contain `box`


class Failure(Struct, frozen=True):
    """A file or video frame that was not inspected."""

    name: str
    source: Source
    cause: str
    digest: str | None = None  # None if its bytes could not be read

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class ImageResult(Struct, frozen=True, kw_only=True):
    name: str
    key: str  # cache key: the digest of its content, the model and the settings
    digest: str  # of its content only
    source: Source
    seconds: float | None  # of a video's frame
    size: tuple[int, int]
    taken: str | None
    position: tuple[float, float] | None  # of the camera: latitude, longitude
    quality: ImageQuality
    quality_issues: list[str] = field(name="faults")
    corrections: list[str]
    tile: int | None
    preview: str | None
    boxes: list[DetectedBox]
    is_unfamiliar: bool = False  # unlike the model's training images
    embedded_scale: Scale | None = None  # from its GeoTIFF tags or laser distance
    georeference: Georeference | None = None
    is_mosaic: bool = False  # inspected by window
    model_id: str | None = None  # a key of `SurveyRecord.models`
    mm_per_pixel: float | None = None  # from `detect`; see `Survey.get_scale`
    findings: list[StoredFinding] = []

    def list_pictures(self) -> list[str]:
        return list(filter(None, (self.preview, *(name for box in self.boxes for name in (box.crop, box.heatmap)))))


class ModelCard(Struct, frozen=True):
    name: str
    digest: str
    verified: bool
    int8: bool
    classes: tuple[str, ...]
    inspected: dict[str, ClassMeasurement]  # omits the classes without a training box
    measured_on: str | None  # which images the precision and recall come from
    dataset: str | None = None  # the name of their dataset, if it is known
    has_segmenter: bool = False
    metrics: list[DatasetMetric] = []  # the segmenter's, at its default thresholds

    def describe_stages(self) -> str:
        if not self.inspected:
            return "without a model"
        stages = ["a verifier"] * self.verified + ["a segmenter"] * self.has_segmenter
        return f"with {' and '.join(stages)}" if stages else "without a verifier"


class SurveyRecord(Struct, frozen=True, kw_only=True):
    format: int = SURVEY_FORMAT
    id: str  # permanent: the browser stores unsaved decisions under it
    model: ModelCard  # of the latest `detect`
    csv_only: bool
    mm_per_pixel: float | None  # None unless all images have the same scale
    photos: list[ImageResult] = []
    unreadable: list[str] = []  # `failures` as text
    failures: list[Failure] = []
    models: dict[str, ModelCard] = {}  # those that the images were inspected with, by id
    classes: tuple[str, ...] = ()  # of every model and decision so far, in order of first occurrence
    last_finding_number: int = 0


class FindingPart(Struct, frozen=True):
    """The region of an earlier finding that a cut has made a finding of its own."""

    source: str  # the `StoredFinding.key` of the uncut finding
    cuts: list[Line]  # the region is on the first side of each: see `cuts.is_inside_cuts`


class Shape(Struct, frozen=True):
    """A drawn outline, or the course of a crack, in pixels."""

    kind: Literal["polygon", "line"]
    points: Annotated[list[tuple[float, float]], Meta(min_length=2, max_length=10_000)]


class FieldVersion(Struct, frozen=True, omit_defaults=True):
    time: Time
    author: str = ""
    replaces: tuple[float, ...] = ()  # the times of the earlier versions that its author had seen


class FieldConflict(Struct, frozen=True, omit_defaults=True):
    """A value of `field` that lost to a later one whose author had not seen it. Only its attributes are set."""

    field: FieldName
    version: FieldVersion
    status: DecisionStatus | None = None
    xyxy: Corners | None = None
    shape: Shape | None = None
    labels: list[str] | None = None
    note: str = ""
    condition: Literal[1, 2, 3, 4] | None = None
    quantity: Quantity | None = None
    element: str | None = None


class Decision(Struct, frozen=True, kw_only=True):
    """On one detected or drawn finding. It repeats the box and labels, so it stays valid when the model changes."""

    image: str
    digest: str
    status: DecisionStatus
    xyxy: Corners
    labels: list[str]
    proposed: tuple[Corners, list[str]] | None = None  # the detected box and labels; None if it was drawn
    note: str = ""
    condition: Literal[1, 2, 3, 4] | None = None
    quantity: Quantity | None = None
    element: str | None = None  # an `Element.id`; None for that of its image
    part: FindingPart | None = None
    shape: Shape | None = None  # within `xyxy`; it replaces the detected mask
    time: Time
    author: str = ""
    versions: dict[FieldName, FieldVersion] = {}  # of the fields that were set; see `field_versions`
    conflicts: list[FieldConflict] = []

    @property
    def shape_mask_id(self) -> str:
        """The id of the `StoredMask` of `shape`; empty without one."""
        if not self.shape:
            return ""
        inputs = self.digest, self.shape, any(map(is_thin_class, self.labels))
        return SHAPE_MASK_PREFIX + compute_digest(json.encode(inputs))[:16]


class ImageCheck(Struct, frozen=True):
    """Whether a reviewer has confirmed that an image has no further defect."""

    done: bool
    time: Time
    author: str = ""


class ScaleDecision(Struct, frozen=True):
    scale: Scale | None
    time: Time
    author: str = ""


class MergeDecision(Struct, frozen=True):
    numbers: tuple[int, int]  # of two findings
    is_same_defect: bool
    time: Time
    author: str = ""


class MatchDecision(Struct, frozen=True):
    """On a defect of this survey, of a previous one, or of both."""

    previous_survey: str  # its id
    previous_number: int | None
    number: int | None
    status: Literal["new", "grown", "unchanged", "not found again", "not photographed", "different"]
    time: Time = 0
    author: str = ""


class ElementTable(Struct, frozen=True):
    elements: list[Element] = []
    assignments: list[Assignment] = []
    time: Time = 0
    author: str = ""


class Heading(Struct, frozen=True):
    structure: str = ""
    date: str = ""
    inspector: str = ""
    time: Time = 0
    changed: tuple[Literal["structure", "date", "inspector"], ...] = ()  # the fields that it sets; empty for all


class Review(Struct, frozen=True, kw_only=True):
    format: int = 1
    survey: str
    heading: Heading = Heading()
    decisions: dict[str, Decision] = {}
    checked: dict[str, ImageCheck] = {}  # by the image's digest
    scales: dict[str, ScaleDecision] = {}  # by the image's digest
    merges: dict[str, MergeDecision] = {}  # by both numbers
    matches: dict[str, MatchDecision] = {}  # by the previous survey and both numbers
    element_table: ElementTable = field(default_factory=ElementTable)
