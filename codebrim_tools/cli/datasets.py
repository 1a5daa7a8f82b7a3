"""`convert` and `check`."""

from argparse import Namespace

from codebrim_tools import api
from codebrim_tools.cli.arguments import MODEL_HELP, SPLIT_HELP, AddCommand, call_with_arguments
from codebrim_tools.cli.output import print_table, report_unreadable


def register_commands(add_command: AddCommand) -> None:
    parser = add_command("convert", _handle_convert, "write a dataset as YOLO, VOC, COCO, masks or Label Studio tasks")
    parser.add_read_flags()
    add = parser.add_argument
    add("out", metavar="OUT", help="a new directory")
    add(
        "--to",
        choices=("yolo", "voc", "coco", "yolo-seg", "masks", "label-studio"),
        default="yolo",
        help="default: yolo, the boxes that darknet reads",
    )
    add("--split", metavar="A/B/C", help=SPLIT_HELP)
    add("--folds", type=int, metavar="K", help="write K datasets for cross-validation")
    add("--seed", type=int, default=0, metavar="N", help="of the split; default: 0")
    add("--max-side", type=int, metavar="N", help="shrink images to at most N pixels")
    add("--tiles", type=int, metavar="N", help="add overlapping tiles of N pixels, at full resolution")
    add("--labels-only", action="store_true", help="write no images")

    parser = add_command("check", _handle_check, "audit a dataset; status 1 if it has errors")
    parser.add_read_flags()
    parser.add_argument("--model", help="rank the labels that this model disagrees with: " + MODEL_HELP)
    parser.add_argument("--json", metavar="FILE", help="write the audit as JSON")
    parser.add_argument("--html", metavar="FILE", help="write a page with boxes drawn on images")
    parser.add_device_flag()


def _print_split_counts(image_counts: dict[str, int], label_counts: dict[str, dict[str, int]]) -> None:
    rows = [[name, *counts.values()] for name, counts in [("Photos", image_counts), *label_counts.items()]]
    print_table(["", *image_counts], *rows)


def _handle_convert(arguments: Namespace) -> int:
    result = call_with_arguments(api.convert, arguments)
    print(f"Converted {result.source_format} to {result.format} in {arguments.out}; split by {result.split_by}.")
    _print_split_counts(result.photos, result.labels)
    for line in result.notes.format_lines().values():
        print(line)
    return report_unreadable(result.notes["unreadable"])


def _handle_check(arguments: Namespace) -> int:
    from codebrim_tools.report.tables import format_percent
    from codebrim_tools.storage.files import format_json, write_file
    from codebrim_tools.structures.issues import ISSUE_KINDS

    audit = call_with_arguments(api.check, arguments)
    summary = audit.as_dict()
    unit = "cells" if audit.dataset.has_cells else "boxes"
    box_counts = f"{summary['boxes']} {unit}, {summary['boxes_with_several_labels']} with several labels"
    print(f"{audit.source}: {summary['format']}, {box_counts}")
    _print_split_counts(summary["photos"], summary["labels"])
    print()
    classes, pair_counts = summary["co_occurrence"].values()
    rows = []
    for (name, area_fractions), counts in zip(summary["box_share_of_photo"].items(), pair_counts, strict=True):
        count, other = max((pair for pair in zip(counts, classes, strict=True) if pair[1] != name), default=(0, ""))
        percentiles = [format_percent(area_fractions[key]) for key in ("p5", "median", "p95")]
        rows.append([name, *percentiles, f"{other} ({count})" if count else "-"])
    print_table(["Class", "Box area 5%", "Median", "95%", "Most often with"], *rows)
    print("Areas are in percent of the image.\n")
    for kind, line in audit.dataset.issues.format_lines().items():
        print("error:" if ISSUE_KINDS[kind][1] else "note: ", line)
    if audit.suspects:
        print("\nThe likeliest label faults; --json and --html list more:")
        rows = [[suspect.image, suspect.label, suspect.kind, f"{suspect.score:.2f}"] for suspect in audit.suspects[:10]]
        print_table(["Photo", "Label", "Fault", "Score"], *rows)
    print(f"Errors: {audit.errors}")
    if arguments.json:
        write_file(arguments.json, format_json(summary))
    if arguments.html:
        from codebrim_tools.report.pages import render_audit_page

        write_file(arguments.html, render_audit_page(audit))
    return int(audit.errors > 0)
