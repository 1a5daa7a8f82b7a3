"""Writing the files that are derived from a survey's store."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from codebrim_tools.report.survey_tables import (
    format_findings_csv,
    format_findings_geojson,
    format_geojson,
    format_images_csv,
)
from codebrim_tools.storage.files import format_json
from codebrim_tools.storage.output_directory import validate_output_directory
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.survey import datasets
from codebrim_tools.survey.generated_files import FileContents, GeneratedFiles
from codebrim_tools.survey.json_import import RECORD_FILE, REVIEW_FILE
from codebrim_tools.survey.pictures import rebuild_pictures, render_annotated_images, render_mask_files
from codebrim_tools.survey.reading import read_survey
from codebrim_tools.survey.records import Review
from codebrim_tools.survey.report_settings import read_report_settings
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.logging import logger

REPORT_ENTRIES = ("photos.geojson", "findings.geojson", "report.html", "prelabels", "annotated")
DERIVED_ENTRIES = ("findings.csv", "rejected.csv", "photos.csv", *REPORT_ENTRIES)


@dataclass(frozen=True)
class ReviewResult:
    survey: Survey
    decision_count: int
    dataset: Path | None  # None if no image is completely reviewed
    image_count: int  # images in `dataset`
    unfinished: list[str]  # partly reviewed images: they have an open finding, or are not marked complete
    unreadable: list[str]  # reviewed images whose original is missing or has changed


def select_outputs(store: SurveyStore, csv_only: bool, save_masks: bool) -> None:
    """Store which outputs to write. A report or masks that the survey already has are always kept up to date."""
    if save_masks:
        store.set_setting("save_masks", True)
    was_csv_only = store.get_setting("csv_only", True)
    if was_csv_only and not csv_only:
        validate_output_directory(store.directory, replaced_entries=REPORT_ENTRIES, fix="move them away")
    if csv_only and not was_csv_only:
        logger.info("The survey already has a report, which is updated too")
    store.set_setting("csv_only", csv_only and was_csv_only)


def _generate_tables(files: GeneratedFiles, survey: Survey, without_preview: set[str]) -> FileContents:
    record, review = survey.record, survey.review
    yield RECORD_FILE, msgspec.json.encode(record)
    if review != Review(survey=review.survey):
        yield REVIEW_FILE, format_json(review)
    yield "findings.csv", format_findings_csv(survey, survey.findings)
    yield "photos.csv", format_images_csv(survey)
    if survey.rejected:
        yield "rejected.csv", format_findings_csv(survey, survey.rejected)
    if record.csv_only:
        return
    from codebrim_tools.report.survey_page import render_survey_page

    settings = read_report_settings(files.store)
    yield "report.html", render_survey_page(survey, without_preview, settings.units, settings.limits)
    if geojson := format_geojson(survey):
        yield "photos.geojson", geojson
    if geojson := format_findings_geojson(survey):
        yield "findings.geojson", geojson


def _generate_files(files: GeneratedFiles, survey: Survey, without_preview: set[str]) -> FileContents:
    record = survey.record
    yield from _generate_tables(files, survey, without_preview)
    if files.store.get_setting("save_masks"):
        yield from render_mask_files(survey)
    if record.csv_only:
        return
    # Only inspected images: an empty label file declares its image free of defects.
    yield from datasets.generate_prelabels(survey, survey.inspected_images)
    with_preview = [image for image in record.photos if image.name not in without_preview]
    yield from render_annotated_images(files, survey, with_preview)


def _restore_pictures(files: GeneratedFiles) -> set[str]:
    return set() if files.store.get_setting("csv_only") else rebuild_pictures(files)


def publish_tables(files: GeneratedFiles) -> Survey:
    """Bring the top-level files up to date, after a change that affects no box, label or status."""
    without_preview, survey = _restore_pictures(files), read_survey(files.store)
    files.write_files(_generate_tables(files, survey, without_preview))
    return survey


def publish_survey(files: GeneratedFiles) -> Survey:
    """Bring every derived file up to date with `files.store`, except those in reviewed/."""
    store = files.store
    without_preview, survey = _restore_pictures(files), read_survey(store)
    paths = files.write_files(_generate_files(files, survey, without_preview))
    paths |= {f"pictures/{name}" for image in survey.record.photos for name in image.list_pictures()}
    store.prune_cache()
    files.delete_stale_files((*DERIVED_ENTRIES, "pictures/", "masks/"), paths)
    files.delete_partial_files()
    return survey


def publish_review(store: SurveyStore) -> ReviewResult:
    """Bring every derived file up to date with `store`, including those in reviewed/."""
    files, issues = GeneratedFiles(store), IssueLog()
    survey = publish_survey(files)
    images, unfinished = datasets.select_training_images(survey)
    image_count = datasets.write_reviewed_dataset(files, survey, images, issues)
    dataset = store.directory / datasets.REVIEWED_DIRECTORY if image_count else None
    return ReviewResult(survey, len(survey.review.decisions), dataset, image_count, unfinished, issues["unreadable"])
