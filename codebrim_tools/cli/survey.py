"""`detect`, `review`, `remove` and `enhance`."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from codebrim_tools import api
from codebrim_tools.cli.arguments import MODEL_HELP, AddCommand, call_with_arguments
from codebrim_tools.cli.lengths import parse_length
from codebrim_tools.cli.output import print_table, report_unreadable
from codebrim_tools.system.errors import CodebrimError, format_name_list

if TYPE_CHECKING:
    from codebrim_tools.survey.results import Survey


def register_commands(add_command: AddCommand) -> None:
    parser = add_command("detect", _handle_detect, "find defects in images and videos, and write an inspection report")
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{MODEL_HELP}; or `none`, to draw every finding")
    parser.add_image_arguments("the directory for findings.csv and the report; a survey that it holds is extended")
    add("--csv-only", action="store_true", help="start no report and no annotated images")
    add("--save-masks", action="store_true", help="write masks/<label>/<image>.png, and update them after each review")
    add("--explain", action="store_true", help="show a heatmap for each finding")
    add("--every", type=float, default=2.0, metavar="SECONDS", help="between the frames of a video; default: 2")
    add("--mm-per-pixel", type=parse_length, metavar="X", help="the scale of these images, for sizes in millimetres")
    add(
        "--marker-mm",
        type=parse_length,
        metavar="MM",
        help="take the scale from a printed marker of this size, if seen",
    )
    for name in ("structure", "date", "inspector"):
        add(f"--{name}", metavar="TEXT", help="for the report's heading")
    parser.add_inference_flags()

    parser = add_command("review", _handle_review, "review findings in the browser, or apply a saved review file")
    add = parser.add_argument
    add("survey", metavar="DIR", help="the --out of `detect`")
    add("file", nargs="?", metavar="FILE", help="from `Save review` in report.html; without it, serve the application")
    add("--previous", metavar="DIR", help="an earlier survey, to confirm what is new or has grown")
    add("--author", metavar="NAME", help="of the decisions; default: the survey's inspector, or else your login name")
    add("--port", type=int, metavar="N", help="on 127.0.0.1; default: one that belongs to the survey")
    add("--no-browser", dest="open_browser", action="store_false", help="only print the address")

    add = add_command("remove", _handle_remove, "remove images from a survey; no finding number is reused").add_argument
    add("survey", metavar="DIR", help="the --out of `detect`")
    add("images", nargs="+", metavar="IMAGE", help="a name, directory or video in the image column of photos.csv")

    parser = add_command("enhance", _handle_enhance, "correct dark, tinted, noisy and blurred images")
    parser.add_image_arguments("a new directory for the copies")


def _print_survey(survey: "Survey", directory: str) -> None:
    images, inspected_count, model_count = survey.record.photos, len(survey.photos), len(survey.record.models)
    method = f"with {model_count} models or settings" if model_count > 1 else survey.record.model.describe_stages()
    verb = "Inspected" if model_count > 1 or survey.record.model.inspected else "Added"
    print(f"{verb} {inspected_count} images, {method}.")
    rows = [[name, *(counts or ("not inspected", ""))] for name, counts in survey.count_findings().items()]
    print_table(["Class", "Findings", "Photos"], *rows)
    for name, image_count in survey.count_inspected_images().items():
        if 0 < image_count < inspected_count:
            print(f"{name} was inspected in only {image_count} of them.")
    superseded_findings = {row.finding for row in survey.rejected if row.status == "superseded"}
    for count, description in (
        (len(survey.unreadable), "Not inspected, for the reasons in photos.csv"),
        (len(superseded_findings), "No longer detected, in rejected.csv"),
        (sum(bool(image.tile) for image in images), "In tiles, being much larger than the training images"),
        (sum(bool(image.corrections) for image in images), "Enhanced"),
        (len(survey.retake), "To be taken again, for the reasons in photos.csv"),
    ):
        if count:
            print(f"{description}: {count}")
    if survey.unfamiliar:
        print(f"Unlike the model's training images, so check them by eye: {format_name_list(survey.unfamiliar)}")
    print("Written:", Path(directory, "findings.csv"), *[Path(directory, "report.html")] * (not survey.record.csv_only))


def _handle_detect(arguments: Namespace) -> int:
    if not (survey := call_with_arguments(api.detect, arguments)):
        return 0  # None in torchrun's other processes
    _print_survey(survey, arguments.out)
    return report_unreadable(survey.failed_inputs)


def _print_address(url: str) -> None:
    print(f"Reviewing at {url}\nEach decision is saved at once. Press Ctrl+C to finish.")


def _handle_review(arguments: Namespace) -> int:
    if arguments.file is None:
        result = call_with_arguments(api.serve_review, arguments, on_start=_print_address)
    elif arguments.previous or arguments.author or arguments.port is not None:
        raise CodebrimError("--previous, --author and --port apply to the served application; omit them, or omit FILE")
    else:
        result = call_with_arguments(api.review, arguments)
    _print_survey(result.survey, arguments.survey)
    print(f"The survey holds {result.decision_count} decisions.")
    if result.dataset:
        print(
            f"Wrote {result.image_count} reviewed images to {result.dataset}, a dataset for `codebrim train --weights`."
        )
    if result.unfinished:
        condition = 'all their findings are decided and "Nothing is missed here" is ticked'
        print(f"Left out of the dataset until {condition}: {format_name_list(result.unfinished)}")
    return report_unreadable(result.unreadable)


def _handle_remove(arguments: Namespace) -> int:
    result = call_with_arguments(api.remove_images, arguments)
    _print_survey(result.survey, arguments.survey)
    return report_unreadable(result.unreadable)


def _handle_enhance(arguments: Namespace) -> int:
    result = call_with_arguments(api.enhance, arguments)
    counts = Counter(name for image in result.photos.values() for name in image.corrections or ["none"])
    print_table(["Correction", "Photos"], *counts.most_common())
    print(f"Wrote {len(result.photos)} images, and what was done to each: {Path(arguments.out, 'enhance.csv')}")
    return report_unreadable(result.unreadable)
