"""The edits that the front end cannot make by itself, since they need the server's validation or numbering."""

from typing import Annotated

from msgspec import Meta, Struct

from codebrim_tools.server import element_edits
from codebrim_tools.survey.cuts import parse_line
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.records import Line, MatchDecision
from codebrim_tools.survey.report_settings import update_report_settings
from codebrim_tools.survey.scales import ScaleOptions, build_scales
from codebrim_tools.system.errors import CodebrimError


class SetScale(Struct, tag=True):
    digests: Annotated[list[str], Meta(min_length=1)]  # the points of `options` are on the first
    options: ScaleOptions | None  # None clears the scale

    def apply_to(self, editor: SurveyEditor) -> None:
        images = [image.result for image in editor.store.list_images(self.digests[:1])][:1]
        if not images:
            raise CodebrimError("the image is no longer in the survey; reload the page")
        scale = (
            build_scales(self.options, images, editor.store.directory).get(self.digests[0]) if self.options else None
        )
        editor.set_scales(dict.fromkeys(self.digests, scale))


class Merge(Struct, tag=True):
    numbers: list[int]

    def apply_to(self, editor: SurveyEditor) -> None:
        editor.merge_findings(self.numbers)


class ConfirmMerges(Struct, tag=True):
    def apply_to(self, editor: SurveyEditor) -> None:
        editor.confirm_proposed_merges()


class Separate(Struct, tag=True):
    numbers: list[int]

    def apply_to(self, editor: SurveyEditor) -> None:
        editor.split_findings(self.numbers)


class Cut(Struct, tag=True):
    number: int
    line: Line

    def apply_to(self, editor: SurveyEditor) -> None:
        editor.cut_finding(self.number, parse_line(None, None, self.line) or self.line)


class SetMatches(Struct, tag=True):
    decisions: list[MatchDecision]

    def apply_to(self, editor: SurveyEditor) -> None:
        editor.set_matches(self.decisions)


class SaveElement(Struct, tag=True):
    id: str | None  # None adds one
    cells: dict[str, str | float | None] | None  # None deletes it

    def apply_to(self, editor: SurveyEditor) -> None:
        element_edits.replace_element(editor, self.id, element_edits.parse_element(self.cells) if self.cells else None)


class ImportElements(Struct, tag=True):
    name: str
    content: bytes

    def apply_to(self, editor: SurveyEditor) -> None:
        element_edits.add_elements(editor, element_edits.parse_elements(self.content, self.name))


class AssignImages(Struct, tag=True):
    names: set[str]
    element: str | None

    def apply_to(self, editor: SurveyEditor) -> None:
        element_edits.assign_element(editor, self.names, self.element)


class SetReportSettings(Struct, tag=True):
    firm: str | None = None
    units: str | None = None

    def apply_to(self, editor: SurveyEditor) -> None:
        update_report_settings(editor.store, self.firm, self.units)


Command = (
    SetScale
    | Merge
    | ConfirmMerges
    | Separate
    | Cut
    | SetMatches
    | SaveElement
    | ImportElements
    | AssignImages
    | SetReportSettings
)
