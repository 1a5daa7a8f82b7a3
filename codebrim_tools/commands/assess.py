"""`assess`, `merge` and `split`: an inspector's decisions on numbered findings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from codebrim_tools.commands.survey_outputs import publish_review, publish_tables
from codebrim_tools.storage.files import PathLike
from codebrim_tools.survey.cuts import parse_line
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.opening import open_store
from codebrim_tools.survey.overlaps import OpenSurvey, register_within_survey, update_merge_proposals
from codebrim_tools.survey.reading import read_survey
from codebrim_tools.survey.results import Survey
from codebrim_tools.system.errors import CodebrimError


def assess_findings(
    survey: PathLike,
    findings: Sequence[int],
    *,
    reject: bool = False,
    state: int | Literal["auto"] | None = None,
    quantity: float | Literal["auto"] | None = None,
    element: str | None = None,
    note: str | None = None,
    author: str | None = None,
) -> Survey:
    """Accept or reject `findings`, and store the values that are not None. "auto" restores a suggestion."""
    if reject and (state, quantity, element) != (None, None, None):
        raise CodebrimError("a rejected finding has no state, quantity or element; leave them out")
    with open_store(Path(survey)) as store:
        editor = SurveyEditor(store, author)
        with store.transaction():
            for number in findings:
                changes = {} if note is None else {"note": note}
                editor.update_finding(number, status="rejected" if reject else "accepted", **changes)
                if element is not None:
                    editor.set_finding_element(number, None if element == "auto" else element)
                if state is not None:
                    editor.set_finding_state(number, None if state == "auto" else state)
                if quantity is not None:
                    editor.set_finding_quantity(number, None if quantity == "auto" else quantity)
        return publish_review(store).survey


def merge_findings(
    survey: PathLike, findings: Sequence[int] = (), *, confirm: bool = False, author: str | None = None
) -> Survey:
    """Merge `findings` into one defect. Without any, propose merges from overlapping images.

    `confirm` instead confirms the proposals that are stored.
    """
    if confirm and findings:
        raise CodebrimError("--confirm applies to every proposed merge; leave out either it or the numbers")
    with open_store(Path(survey)) as store:
        files, editor = GeneratedFiles(store), SurveyEditor(store, author)
        if findings:
            editor.merge_findings(findings)
        elif confirm:
            editor.confirm_proposed_merges()
        else:
            source = OpenSurvey(files, read_survey(store))
            update_merge_proposals(source, register_within_survey(source))
        return publish_tables(files)


def split_findings(
    survey: PathLike,
    findings: Sequence[int],
    *,
    x: float | None = None,
    y: float | None = None,
    points: Sequence[float] | None = None,
    author: str | None = None,
) -> Survey:
    """Take each of `findings` out of its proposed or confirmed merge.

    With `x`, `y` or `points` (x1, y1, x2, y2), in pixels of the upright image, instead cut one finding along that line.
    Its two parts get the survey's next two numbers, the left or upper one first.
    """
    line = parse_line(x, y, points)
    if line and len(findings) != 1:
        raise CodebrimError(f"a cut applies to one finding, not to {len(findings)}; give one number")
    with open_store(Path(survey)) as store:
        editor = SurveyEditor(store, author)
        if line:
            editor.cut_finding(findings[0], line)
            return publish_review(store).survey
        editor.split_findings(findings)
        return publish_tables(GeneratedFiles(store))
