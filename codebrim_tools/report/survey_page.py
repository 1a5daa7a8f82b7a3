"""The review front end's page: as report.html, with a survey's data embedded, and as the served application."""

from collections import Counter
from collections.abc import Collection

import msgspec

from codebrim_tools.eval.operating import MIN_BOX_COUNT, compute_wilson_interval
from codebrim_tools.report import front_end, review_data
from codebrim_tools.report.render import render_template
from codebrim_tools.structures.operating_points import ClassMeasurement
from codebrim_tools.survey.conditions import ConditionLimits, read_limits
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.units import UnitSystem


def format_fraction(fraction: float | None, success_count: int, total_count: int) -> str:
    if fraction is None:
        return f"too few boxes ({success_count} of {total_count})"
    lower, upper = compute_wilson_interval(success_count, total_count)
    return f"{fraction:.0%} ({success_count} of {total_count}; {lower:.0%} to {upper:.0%})"


def _format_accuracy(measured: ClassMeasurement) -> list[str]:
    """The cells for threshold, precision and recall. A figure without its counts is not shown."""
    threshold, ground_truth_count = f"{measured.threshold:.2f}", measured.ground_truth_count
    true_positives, false_positives = measured.true_positives, measured.false_positives
    if ground_truth_count is None or true_positives is None or false_positives is None:
        return [threshold, *["not measured" if measured.recall is None else "counts not recorded"] * 2]
    return [
        threshold,
        format_fraction(measured.precision, true_positives, true_positives + false_positives),
        format_fraction(measured.recall, true_positives, ground_truth_count),
    ]


def _format_survey_precision(confirmed_count: int, decided_count: int, total_count: int) -> list[str]:
    precision = confirmed_count / decided_count
    return [f"{decided_count} of {total_count}", format_fraction(precision, confirmed_count, decided_count)]


def render_summary(survey: Survey) -> str:
    """The warnings and the models' figures, as an HTML fragment."""
    digests, decisions = {image.digest for image in survey.record.photos}, survey.review.decisions.values()
    return render_template(
        "survey_summary.html",
        survey=survey,
        model_image_counts=Counter(image.model_id for image in survey.record.photos),
        format_accuracy=_format_accuracy,
        format_survey_precision=_format_survey_precision,
        min_box_count=MIN_BOX_COUNT,
        absent_images=sorted({decision.image for decision in decisions if decision.digest not in digests}),
    )


def render_application_page(data: object = None, summary: str = "") -> str:
    """Without `data`, the page requests it from the server."""
    scripts = {"library": front_end.read_viewer_library(), "script": front_end.bundle_modules()}
    sources = " ".join(map(front_end.format_script_source, scripts.values()))
    return render_template("review.html", data=data, summary=summary, script_sources=sources, **scripts)


def render_survey_page(
    survey: Survey, without_preview: Collection[str], units: UnitSystem, limits: ConditionLimits | None = None
) -> str:
    """`without_preview` are the names of the images whose pictures are unavailable."""
    index = review_data.build_index(survey, units, without_preview)
    options = dict(index["imageElements"]), units, limits or read_limits()
    details: dict[int, object] = {}
    for image in survey.record.photos:
        details |= review_data.describe_findings(survey, image, *options)
    return render_application_page(msgspec.to_builtins({"index": index, "details": details}), render_summary(survey))
