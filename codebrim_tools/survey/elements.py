"""The elements of a structure, and the assignment of images to them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from codebrim_tools.storage.tables import TableRow, normalize_key, read_table
from codebrim_tools.survey.units import UNITS, find_unit
from codebrim_tools.system.errors import CodebrimError, format_name_list

STATES = (1, 2, 3, 4)
_COLUMNS = {
    "number": ("no", "nr", "element number", "element no", "id", "element id"),
    "name": ("element name",),
    "material": (),
    "quantity": ("total quantity", "total", "qty", "total qty"),
    "unit": ("units", "uom"),
}
_OPTIONAL_COLUMNS = {
    "images": ("photos", "pattern", "directory", "folder"),
    "axis": (),
    **{f"cs{state}": (f"state {state}", f"condition state {state}") for state in STATES},
}
_ASSIGNMENT_COLUMNS = {
    "image": ("images", "photo", "file", "file name", "pattern"),
    "element": ("element number", "element no", "element id", "element name"),
}


class Element(Struct, frozen=True):
    number: str  # several elements may share a catalog number
    name: str
    material: str
    total_quantity: float
    unit: str  # a key of `UNITS`
    patterns: tuple[str, ...] = ()  # of its images
    axis: Literal["horizontal", "vertical"] = "horizontal"  # of its length, in its images
    inspector_quantities: tuple[float, ...] | None = None  # in states 1 to 4

    @property
    def id(self) -> str:
        return f"{self.number} {self.name}"


class Assignment(Struct, frozen=True):
    pattern: str  # an image's name, a directory or a glob
    element_id: str


def normalize_integers(text: str) -> str:
    """`text` without the zeros that a spreadsheet adds to or drops from an integer: `12.0` and `012` become `12`."""
    return re.sub(r"(?<!\d)(?<!\d[.,])0*(\d+?)(?:[.,]0+)?(?![.,]?\d)", r"\1", text)


def _normalize_name(text: str) -> str:
    """Keeps the boundary between numbers, so that `1.11` and `11.1` differ."""
    text = normalize_integers(unicodedata.normalize("NFKC", text).casefold())
    return " ".join(re.findall(r"\d+|[^\W\d_]+", text))


def _read_inspector_quantities(row: TableRow, total: float) -> tuple[float, ...] | None:
    columns = [f"cs{state}" for state in STATES]
    if not any(map(row.has_value, columns)):
        return None
    quantities = [row.get_number(column) if row.has_value(column) else 0.0 for column in columns]
    if not row.has_value("cs1"):
        quantities[0] = max(total - sum(quantities), 0)
    if min(quantities) < 0:
        raise row.make_error(f"a state has the quantity {min(quantities):g}; enter 0 or more")
    if not math.isclose(sum(quantities), total):
        raise row.make_error(f"cs1 to cs4 add up to {sum(quantities):g}, not to the quantity {total:g}; correct them")
    return tuple(quantities)


def _read_element(row: TableRow) -> Element:
    number, name = (" ".join(row.get_text(column).split()) for column in ("number", "name"))
    unit, total = find_unit(row.get_text("unit")), row.get_number("quantity")
    if unit is None:
        raise row.make_error(f"unit {row.get_text('unit')!r} is unknown; use m2, ft2, m, ft or each")
    if total <= 0 or (UNITS[unit].dimension == "each" and not total.is_integer()):
        raise row.make_error(f"quantity {total:g} {unit} is impossible; enter the element's total quantity")
    axis = normalize_key(row.get_text("axis", "horizontal"))
    if axis not in ("horizontal", "vertical"):
        raise row.make_error(f"axis {row.get_text('axis')!r} is unknown; use horizontal or vertical")
    return Element(
        number,
        name,
        row.get_text("material"),
        total,
        unit,
        tuple(filter(None, map(str.strip, re.split(r"[;\n]", row.get_text("images", ""))))),
        "vertical" if axis == "vertical" else "horizontal",
        _read_inspector_quantities(row, total),
    )


def read_elements(path: Path) -> list[Element]:
    elements, row_numbers = [], dict[str, int]()
    for row in read_table(path, _COLUMNS, _OPTIONAL_COLUMNS):
        element = _read_element(row)
        first_row = row_numbers.setdefault(_normalize_name(element.id), row.row_number)
        if first_row != row.row_number:
            raise row.make_error(f"element {element.id!r} repeats row {first_row}; give it another number or name")
        elements.append(element)
    # A program has saved integers as floats, unless the numbers are decimal throughout, as in 1.0, 1.1 and 2.0.
    if any(re.search(r"\d[.,]0*[1-9]", element.number) for element in elements):
        return elements
    return [replace(element, number=re.sub(r"^(\d+)[.,]0+$", r"\1", element.number)) for element in elements]


def _index_elements(elements: Sequence[Element]) -> dict[str, list[Element]]:
    index: dict[str, list[Element]] = {}
    for element in elements:
        for key in {_normalize_name(element.number), _normalize_name(element.name)} - {""}:
            index.setdefault(key, []).append(element)
    return index | {_normalize_name(element.id): [element] for element in elements}


def _select_element(reference: str, index: dict[str, list[Element]]) -> Element:
    matches = index.get(_normalize_name(reference), [])
    if len(matches) == 1:
        return matches[0]
    ids = list(dict.fromkeys(element.id for group in ([matches] if matches else index.values()) for element in group))
    cause = "ambiguous" if matches else "not in the element table"
    raise CodebrimError(f"element {reference!r} is {cause}; use one of {format_name_list(ids)}")


def find_element(reference: str, elements: Sequence[Element]) -> Element:
    """The one element whose number, name or id is `reference`."""
    return _select_element(reference, _index_elements(elements))


def _split_path(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path).casefold().replace("\\", "/").strip("/")).parts


class _ImageIndex:
    """Finds images by any consecutive components of their path, with or without the file's suffix."""

    def __init__(self, image_names: Iterable[str]) -> None:
        self._names: dict[str, set[str]] = {}
        self._full_names: dict[str, set[str]] = {}
        self._names_by_integer: dict[str, set[str]] = {}
        for name in image_names:
            parts = _split_path(name)
            self._full_names.setdefault("/".join(parts), set()).add(name)
            keys = ["/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)]
            keys += ["/".join((*parts[start:-1], PurePosixPath(parts[-1]).stem)) for start in range(len(parts))]
            for key in keys:
                self._names.setdefault(key, set()).add(name)
                if key.isdigit():
                    self._names_by_integer.setdefault(normalize_integers(key), set()).add(name)

    def find_images(self, pattern: str) -> set[str]:
        pattern = "/".join(_split_path(pattern))
        if pattern in self._names or not re.search(r"[*?\[]", pattern):
            names = self._full_names.get(pattern) or self._names.get(pattern)
            return names or self._names_by_integer.get(normalize_integers(pattern), set())
        return {name for key, names in self._names.items() if fnmatchcase(key, pattern) for name in names}


def read_assignments(path: Path, elements: Sequence[Element], image_names: Iterable[str]) -> list[Assignment]:
    """A table with the columns `image` and `element`. Each row must match one of `image_names`."""
    element_index, image_index = _index_elements(elements), _ImageIndex(image_names)
    assignments = []
    for row in read_table(path, _ASSIGNMENT_COLUMNS):
        pattern, reference = row.get_text("image"), row.get_text("element")
        try:
            assignments.append(Assignment(pattern, _select_element(reference, element_index).id))
        except CodebrimError as error:
            raise row.make_error(str(error)) from error
        names = sorted(image_index.find_images(pattern))
        namesakes = [name for name in names if _split_path(name)[-1:] == _split_path(pattern)[-1:]]
        if len(namesakes) > 1:
            raise row.make_error(f"image {pattern!r} is ambiguous; use one of {format_name_list(namesakes)}")
        if not names:
            raise row.make_error(f"image {pattern!r} is not in the survey; use its name in photos.csv")
    return assignments


def _match_patterns(assignments: Iterable[Assignment], index: _ImageIndex) -> dict[str, set[str]]:
    """The element ids of each image. A pattern overrides another if it matches a proper subset of its images."""
    matches: dict[str, list[tuple[set[str], str]]] = {}
    for assignment in assignments:
        names = index.find_images(assignment.pattern)
        for name in names:
            matches.setdefault(name, []).append((names, assignment.element_id))
    return {
        name: {element_id for names, element_id in pairs if not any(other < names for other, _ in pairs)}
        for name, pairs in matches.items()
    }


def _match_directories(image_name: str, index: dict[str, list[Element]]) -> set[str]:
    """The ids of the elements that the innermost matching directory names."""
    keys = [_normalize_name(part) for part in _split_path(image_name)[:-1]]
    if sum(key.isdigit() for key in keys) > 1:  # a date, such as 2026/12
        keys = [key for key in keys if not key.isdigit()]
    return next(({element.id for element in index[key]} for key in reversed(keys) if key in index), set())


def assign_images(
    image_names: Sequence[str], elements: Sequence[Element], assignments: Sequence[Assignment] = ()
) -> dict[str, str]:
    """The element id of each image that has one: by `assignments`, else `Element.patterns`, else a directory's name."""
    image_index, element_index = _ImageIndex(image_names), _index_elements(elements)
    patterns = [Assignment(pattern, element.id) for element in elements for pattern in element.patterns]
    matches = _match_patterns(patterns, image_index) | _match_patterns(assignments, image_index)
    element_ids = {}
    for name in image_names:
        ids = sorted(matches.get(name) or _match_directories(name, element_index))
        if len(ids) > 1:
            raise CodebrimError(f"{name}: matches the elements {format_name_list(ids)}; assign it to one by its name")
        if ids:
            element_ids[name] = _select_element(ids[0], element_index).id
    return element_ids
