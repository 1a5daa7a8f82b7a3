"""The output of a format's parser, before it is validated against the images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

import msgspec
from lxml import etree

from codebrim_tools.storage.sources import FileSource
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import Mask
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.fork import map_halves

T = TypeVar("T")

MAX_BOXES = 100_000
MAX_FRACTION = 1.5  # a box may extend past its image, but a larger coordinate is in pixels
NORMALIZED_PROBLEM = "the coordinates are normalized to 0..1; multiply them by the image's width and height"
MAX_XML_BYTES = 50_000_000
_XML_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, remove_blank_text=True)


class ParsedBox(msgspec.Struct, gc=False):
    xyxy: tuple[float, float, float, float]  # continuous, and in order
    labels: list[str]
    difficult: bool = False
    crowd: bool = False
    area: float = math.nan
    mask: Mask | None = None  # in the same frame as `xyxy`


class ParsedImage(msgspec.Struct, gc=False):
    """The labels of one image.

    `frame` says what the boxes refer to: the `stored` pixels; whichever of stored and upright fits the `tagged`
    size, which for a `mask` must fit one; the `upright` pixels; or fractions of the upright image (`relative`).
    """

    origin: str  # the label file
    boxes: list[ParsedBox]
    frame: Literal["stored", "tagged", "mask", "upright", "relative"]
    filename: str = ""  # the image, as the labels name it
    size: Size | None = None
    image: str | None = None  # the image's name in the source, once it is paired
    split: str | None = None
    coco_id: int | str | None = None
    is_clean: bool = False
    is_listed: bool = False  # one of many images in its label file


@dataclass
class ParsedDataset:
    format: str
    classes: list[str]
    records: list[ParsedImage]
    lists: dict[str, list[str]] = field(default_factory=dict)  # for each split: list files, or directories of images
    coco_categories: dict[str, dict[int, str]] = field(default_factory=dict)  # for each label file
    has_cells: bool = False

    @classmethod
    def from_records(cls, format: str, listed_classes: list[str], records: list[ParsedImage]) -> Self:
        """The classes are `listed_classes`, then the other labels in alphabetical order."""
        used = {label for record in records for box in record.boxes for label in box.labels}
        return cls(format, list(dict.fromkeys([*listed_classes, *sorted(used)])), records)


@dataclass(frozen=True)
class ParseContext:
    """The state that every parser uses."""

    source: FileSource
    issues: IssueLog
    tolerant: bool = False  # log a malformed label file and continue

    def make_error(self, name: str, problem: str, line: int | None = None) -> CodebrimError:
        return self.source.make_error(name, problem, line)

    def decode_json(self, name: str, text: str | bytes, schema: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=schema, strict=False)
        except msgspec.DecodeError as error:
            raise self.make_error(name, f"{error}; fix it, or export it again") from error
        except RecursionError as error:
            raise self.make_error(name, "nested too deeply; export it again") from error

    def parse_xml(self, name: str, data: bytes) -> etree._Element:
        try:
            return etree.fromstring(data.lstrip(), _XML_PARSER)
        except etree.XMLSyntaxError as error:
            raise self.make_error(
                name, f"malformed XML ({' '.join(error.msg.split())}); fix or remove the file"
            ) from error

    def read_listed_classes(self) -> list[str]:
        """The order that LabelImg's classes.txt or CVAT's labelmap.txt gives to labels that hold their own names."""
        for name in self.source.list_by_suffix("classes.txt"):
            return self.source.read_names(name)
        for name in self.source.list_by_suffix("labelmap.txt"):
            labels = [line.split(":")[0] for line in self.source.read_lines(name) if not line.startswith("#")]
            return [label for label in labels if label != "background"]
        return []

    def limit_boxes(self, name: str, count: int) -> None:
        if count > MAX_BOXES:
            raise self.make_error(name, f"more than the limit of {MAX_BOXES:,} boxes for one image; check the export")

    def report_malformed_file(self, error: CodebrimError) -> None:
        if not self.tolerant:
            raise error
        self.issues["malformed"].append(str(error))

    def parse_files(self, parse: Callable[[Self, str], T | None], names: list[str]) -> list[T]:
        """The results of `parse` for each of `names`, without None and malformed files. It may run in a fork."""

        def parse_chunk(chunk: Sequence[str]) -> tuple[list[T], dict[str, list[str]]]:
            context, results = replace(self, issues=IssueLog()), []
            for name in chunk:
                try:
                    if (result := parse(context, name)) is not None:
                        results.append(result)
                except CodebrimError as error:
                    context.report_malformed_file(error)
            return results, dict(context.issues)

        chunks = map_halves(parse_chunk, names, self.source.is_fork_safe)
        for _, issues in chunks:
            for kind, entries in issues.items():
                self.issues[kind] += entries
        return [result for results, _ in chunks for result in results]

    def order_corners(self, name: str, x1: float, y1: float, x2: float, y2: float) -> tuple[float, float, float, float]:
        if x1 <= x2 and y1 <= y2:
            return x1, y1, x2, y2
        self.issues["swapped"].append(name)
        return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
