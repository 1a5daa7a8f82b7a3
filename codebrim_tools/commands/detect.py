"""`detect`: from a survey's images to findings and a report."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from codebrim_tools.commands.survey_outputs import DERIVED_ENTRIES, publish_survey, select_outputs
from codebrim_tools.imaging.discovery import find_images
from codebrim_tools.inference.detector import SCORE_FLOOR
from codebrim_tools.inference.device_selection import load_for_job
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.measurement.scale import Scale, build_uniform_scale
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.output_directory import validate_output_directory
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.edits import update_heading
from codebrim_tools.survey.execution import inspect_inputs, run_job
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.ingest import ingest_results
from codebrim_tools.survey.inspection import ImageJob, list_skipped_files, list_survey_inputs
from codebrim_tools.survey.json_import import RECORD_FILE
from codebrim_tools.survey.model_card import build_model_card
from codebrim_tools.survey.no_model import NO_MODEL, NullPredictor
from codebrim_tools.survey.opening import open_store
from codebrim_tools.survey.records import ImageResult
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.scales import ScaleOptions, build_scales
from codebrim_tools.survey.store import DATABASE, SurveyImage, SurveyStore
from codebrim_tools.system.errors import CodebrimError, validate_minimums
from codebrim_tools.system.logging import logger


def _build_flag_scale(mm_per_pixel: float) -> Scale:
    try:
        return build_uniform_scale(mm_per_pixel)
    except CodebrimError as error:
        raise CodebrimError(f"--mm-per-pixel: {error}") from error


def _update_scales(
    store: SurveyStore,
    digests: set[str],
    previous_images: list[SurveyImage],
    uniform_scale: Scale | None,
    marker_mm: float | None,
) -> None:
    """Apply the scale flags to the images with `digests`. Repeating a command keeps what `scale` has set since."""
    decisions, scales = store.read_review().scales, {}
    if uniform_scale:
        changed = (
            image.result for image in previous_images if image.result.mm_per_pixel != uniform_scale.homography[0]
        )
        scales = {
            image.digest: uniform_scale for image in changed if image.digest in digests and image.digest in decisions
        }
    if marker_mm:
        sources = {digest: entry.scale and entry.scale.source for digest, entry in decisions.items()}
        images = [
            image.result for image in store.list_images() if not image.is_removed and image.result.digest in digests
        ]
        images = [
            image for image in images if sources.get(image.digest, "marker") == "marker" or image.digest in scales
        ]
        scales |= build_scales(ScaleOptions(marker_mm=marker_mm), images, store.directory)
    if changes := {
        key: scale for key, scale in scales.items() if key not in decisions or decisions[key].scale != scale
    }:
        SurveyEditor(store).set_scales(changes)


def detect(
    model: PathLike | None,
    photos: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    csv_only: bool = False,
    save_masks: bool = False,
    explain: bool = False,
    every: float = 2.0,
    mm_per_pixel: float | None = None,
    marker_mm: float | None = None,
    structure: str | None = None,
    date: str | None = None,
    inspector: str | None = None,
    **inference_keywords: Any,
) -> Survey | None:
    """Inspect images and videos, and add them to the survey in `out`. Returns the complete survey.

    With `model` None or "none", the images are only added, for an inspector who draws every finding.
    Under torchrun, every process except rank 0 returns None.
    """
    validate_minimums(every=(every, 0.001), marker_mm=(marker_mm, 1))
    uniform_scale = None if mm_per_pixel is None else _build_flag_scale(mm_per_pixel)
    model = NO_MODEL if model is None else model
    options, directory, issues = InferenceOptions(**inference_keywords), Path(out), IssueLog()
    is_main_process = os.environ.get("RANK", "0") == "0"
    input_files = find_images(photos, issues, videos=True)
    if is_main_process:
        record_name = DATABASE if (directory / DATABASE).exists() else RECORD_FILE
        validate_output_directory(directory, input_files.values(), record=record_name, replaced_entries=DERIVED_ENTRIES)
    inputs, failures = list_survey_inputs(input_files, every, directory)
    image_files, load_predictor, render_heatmap = [item.file for item in inputs], partial(load_model, model), None
    predictor = NullPredictor.create() if model == NO_MODEL else load_for_job(load_predictor, options, image_files)
    if options.threshold and options.threshold < SCORE_FLOOR:
        logger.warning("The detector proposes no box that scores under %g", SCORE_FLOOR)
    if explain:
        from codebrim_tools.inference.finding_maps import create_heatmap_function  # imports torch

        render_heatmap = create_heatmap_function(predictor, options.device, csv_only)
    job = ImageJob(predictor, directory, not csv_only, render_heatmap)
    if not is_main_process:
        list(run_job(job, inputs))
        return None
    with open_store(directory, create=True) as store:
        select_outputs(store, csv_only, save_masks)
        files = GeneratedFiles(store)
        attempts = [*failures, *inspect_inputs(job, inputs, files), *list_skipped_files(issues, input_files, directory)]
        with store.transaction():
            model_id = store.save_model(build_model_card(predictor, model))
            previous_images = store.list_images()
            failures = ingest_results(store, attempts, model_id, mm_per_pixel)
            update_heading(store, structure=structure, date=date, inspector=inspector)
        digests = {attempt.digest for attempt in attempts if isinstance(attempt, ImageResult)}
        _update_scales(store, digests, previous_images, uniform_scale, marker_mm)
        survey = publish_survey(files)  # a copy would lose its cached rows
        return replace(survey, failed_inputs=sorted(map(str, failures))) if failures else survey
