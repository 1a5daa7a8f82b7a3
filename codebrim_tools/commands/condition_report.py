"""`report`: the condition report of a survey, as a PDF and a workbook."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from codebrim_tools.commands.survey_outputs import publish_tables
from codebrim_tools.report import survey_condition
from codebrim_tools.report.condition_report import Comparison, ConditionReport
from codebrim_tools.report.match_decisions import apply_match_decisions
from codebrim_tools.report.survey_condition import ComparedSurvey, list_report_images
from codebrim_tools.storage.files import PathLike, compute_digest, compute_file_digest, write_file
from codebrim_tools.survey import report_settings
from codebrim_tools.survey.conditions import read_limits
from codebrim_tools.survey.defect_register import assign_survey_images, build_defects
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.edits import update_heading
from codebrim_tools.survey.elements import read_assignments, read_elements
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.opening import open_store
from codebrim_tools.survey.overlaps import (
    OpenSurvey,
    register_to_previous,
    register_within_survey,
    update_merge_proposals,
)
from codebrim_tools.survey.quantities import assess_conditions
from codebrim_tools.survey.reading import read_survey
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.errors import CodebrimError


def _validate_outputs(outputs: Mapping[str, Path], inputs: list[PathLike | None]) -> None:
    for kind, path in outputs.items():
        if path.suffix.lower() != f".{kind}" or path.is_dir():
            raise CodebrimError(f"--{kind} {path}: name a file that ends in .{kind}")
        if path.resolve() in [Path(other).resolve() for other in inputs if other]:
            raise CodebrimError(f"--{kind} {path}: is one of the inputs; name another file")


def _update_elements(store: SurveyStore, elements_path: PathLike | None, assignments_path: PathLike | None) -> None:
    table = store.read_review().element_table
    elements, assignments = table.elements, table.assignments
    if elements_path is not None:
        elements = read_elements(Path(elements_path)) if elements_path else []
    if assignments_path and not elements:
        raise CodebrimError(f"{assignments_path}: the survey has no elements; give --elements too")
    if assignments_path is not None:
        names = [image.result.name for image in store.list_images() if not image.is_removed]
        assignments = read_assignments(Path(assignments_path), elements, names) if assignments_path else []
    if unknown_ids := {entry.element_id for entry in assignments} - {element.id for element in elements}:
        raise CodebrimError(
            f"{elements_path}: lacks {min(unknown_ids)!r}, which images are assigned to; add it, or give --assignments"
        )
    if (elements, assignments) != (table.elements, table.assignments):
        SurveyEditor(store).set_elements(elements, assignments)


def _update_attachments(store: SurveyStore, logo: PathLike | None, font: PathLike | None) -> None:
    """The files are parsed first, so that an error names the user's path."""
    if logo or font:
        from codebrim_tools.report.pdf_fonts import Fonts
        from codebrim_tools.report.pdf_summary import read_logo

        Fonts(Path(font) if font else None)
        if logo:
            read_logo(Path(logo))
    for name, path in (("logo", logo), ("font", font)):
        if path is not None:
            store.set_attachment(name, Path(path).read_bytes() if path else None)


def _compare_with_previous(directory: Path, current: OpenSurvey, compared: ComparedSurvey) -> Comparison:
    """The previous survey's pictures are read later, after its store is closed."""
    with open_store(directory) as store:
        previous = OpenSurvey(GeneratedFiles(store), read_survey(store))
        registrations = register_within_survey(previous)
        previous = update_merge_proposals(previous, registrations)
    survey = previous.survey
    defects = build_defects(survey, registrations, assign_survey_images(survey))
    comparison = survey_condition.build_comparison(
        ComparedSurvey(survey, list_report_images(previous), defects),
        compared,
        register_to_previous(previous, current),
        survey.review.heading.date or directory.resolve().name,
    )
    return apply_match_decisions(comparison, current.survey.review.matches.values(), survey.record.id)


def _build_report(files: GeneratedFiles, previous: PathLike | None) -> ConditionReport:
    source, settings = OpenSurvey(files, read_survey(files.store)), report_settings.read_report_settings(files.store)
    image_elements = assign_survey_images(source.survey)
    registrations = register_within_survey(source)
    source = update_merge_proposals(source, registrations)
    survey, images, heading = source.survey, list_report_images(source), source.survey.review.heading
    defects, elements = build_defects(survey, registrations, image_elements), survey.review.element_table.elements
    compared = ComparedSurvey(survey, images, defects)
    return ConditionReport(
        assessment=assess_conditions(elements, defects, image_elements, settings.limits or read_limits()),
        images=images,
        structure=heading.structure,
        date=heading.date,
        inspector=heading.inspector,
        firm=settings.firm,
        units=settings.units,
        method=list(survey_condition.generate_method_paragraphs(survey)),
        not_inspected=survey_condition.list_not_inspected(survey),
        comparison=_compare_with_previous(Path(previous), source, compared) if previous else None,
    )


def _render_output(store: SurveyStore, report: ConditionReport, kind: str) -> bytes:
    with TemporaryDirectory() as name:
        path = Path(name, f"report.{kind}")
        if kind == "pdf":
            from codebrim_tools.report.pdf import write_pdf

            logo, font = (report_settings.extract_attachment(store, key, Path(name)) for key in ("logo", "font"))
            write_pdf(path, replace(report, logo=logo, font=font))
        else:
            from codebrim_tools.report.xlsx import write_xlsx

            write_xlsx(path, report)
        return path.read_bytes()


def _write_output(files: GeneratedFiles, path: Path, content: bytes) -> None:
    """A file at `path` that this survey did not write, such as a signed or edited report, moves to backup/."""
    digests = files.store.get_setting("report_digests", [])
    if path.exists() and compute_file_digest(path) not in digests:
        files.move_to_backup(path.name, path)
    files.store.set_setting("report_digests", [*digests, compute_digest(content)])
    write_file(path, content)


def write_condition_report(
    survey: PathLike,
    *,
    pdf: PathLike | None = None,
    xlsx: PathLike | None = None,
    previous: PathLike | None = None,
    elements: PathLike | None = None,
    assignments: PathLike | None = None,
    limits: PathLike | None = None,
    units: str | None = None,
    firm: str | None = None,
    logo: PathLike | None = None,
    font: PathLike | None = None,
    structure: str | None = None,
    date: str | None = None,
    inspector: str | None = None,
) -> ConditionReport:
    """Assess the survey in the directory `survey`, compare it with the one in `previous`, and write the given files.

    The keywords from `elements` on are stored in the survey, unless the call fails: None keeps the stored value, and
    an empty string deletes it.
    """
    outputs = {kind: Path(path) for kind, path in (("pdf", pdf), ("xlsx", xlsx)) if path}
    _validate_outputs(outputs, [elements, assignments])
    if previous and Path(previous).resolve() == Path(survey).resolve():
        raise CodebrimError(f"--previous {previous}: is the survey itself; name the earlier survey's directory")
    with open_store(Path(survey)) as store:
        files = GeneratedFiles(store)
        with store.transaction():
            update_heading(store, structure=structure, date=date, inspector=inspector)
            _update_elements(store, elements, assignments)
            report_settings.update_report_settings(store, firm, units, limits)
            _update_attachments(store, logo, font)
            report = _build_report(files, previous)
            contents = {path: _render_output(store, report, kind) for kind, path in outputs.items()}
        publish_tables(files)
        for path, content in contents.items():
            _write_output(files, path, content)
        return report
