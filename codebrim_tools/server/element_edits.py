"""Edits of the element table. Each one changes single rows of the stored table, so two tabs' edits add up."""

from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from codebrim_tools.storage.spreadsheet import format_csv
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.elements import Assignment, Element, assign_images, read_elements
from codebrim_tools.system.errors import CodebrimError


def parse_elements(content: bytes, name: str) -> list[Element]:
    """`content` is that of the CSV or XLSX file `name`."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "elements.xlsx" if name.lower().endswith(".xlsx") else "elements.csv")
        path.write_bytes(content)
        try:
            return read_elements(path)
        except CodebrimError as error:
            raise CodebrimError(str(error).replace(str(path), name)) from error


def parse_element(cells: Mapping[str, str | float | None]) -> Element:
    """`cells` are one row of an element table, by heading, and are validated as such."""
    try:
        (element,) = parse_elements(format_csv([cells.keys(), cells.values()]).encode(), "element")
    except CodebrimError as error:
        raise CodebrimError(str(error).removeprefix("element, row 2: ")) from error
    return element


def _save_table(editor: SurveyEditor, elements: list[Element], assignments: list[Assignment]) -> None:
    names = [image.result.name for image in editor.store.list_images() if not image.is_removed]
    assign_images(names, elements, assignments)  # raises if an image matches two elements
    editor.set_elements(elements, assignments)


def add_elements(editor: SurveyEditor, elements: list[Element]) -> None:
    """An element replaces the stored one with its id."""
    table = editor.store.read_review(()).element_table
    merged = {element.id: element for element in (*table.elements, *elements)}
    _save_table(editor, list(merged.values()), table.assignments)


def replace_element(editor: SurveyEditor, element_id: str | None, element: Element | None) -> None:
    """Add `element` if `element_id` is None, and delete `element_id` if `element` is None."""
    review = editor.store.read_review()
    table, new_id = review.element_table, element.id if element else None
    elements = {other.id: other for other in table.elements}
    if new_id != element_id and new_id in elements:
        raise CodebrimError(f"element {new_id!r} exists already; give it another number or name")
    if element_id and new_id != element_id:
        keys = {key for key, decision in review.decisions.items() if decision.element == element_id}
        images = editor.store.read_record({review.decisions[key].digest for key in keys}).photos
        for number in (finding.number for image in images for finding in image.findings if finding.key in keys):
            if not element:
                raise CodebrimError(f"finding {number} belongs to {element_id!r}; give it another element first")
            editor.update_finding(number, element=new_id)
    updated = (elements | {element_id or "": element}).values()
    renamed_ids = {element_id: new_id}
    assignments = [
        replace(entry, element_id=target)
        for entry in table.assignments
        if (target := renamed_ids.get(entry.element_id, entry.element_id))
    ]
    _save_table(editor, list(filter(None, updated)), assignments)


def assign_element(editor: SurveyEditor, image_names: Collection[str], element_id: str | None) -> None:
    """None returns the images to the element that a pattern or their directory gives."""
    table = editor.store.read_review(()).element_table
    if element_id and element_id not in (element.id for element in table.elements):
        raise CodebrimError(f"element {element_id!r} is not in the element table; add it first")
    assignments = [entry for entry in table.assignments if entry.pattern not in image_names]
    assignments += [Assignment(name, element_id) for name in sorted(image_names)] if element_id else []
    _save_table(editor, table.elements, assignments)
