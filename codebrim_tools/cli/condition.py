"""`marker`, `scale`, `assess`, `merge`, `split` and `report`."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from codebrim_tools import api
from codebrim_tools.cli.arguments import AddCommand, Handler, call_with_arguments
from codebrim_tools.cli.lengths import parse_length
from codebrim_tools.cli.output import print_table

if TYPE_CHECKING:
    from codebrim_tools.survey.results import Survey


def _add_survey_command(add_command: AddCommand, name: str, handler: Handler, summary: str) -> ArgumentParser:
    parser = add_command(name, handler, summary)
    parser.add_argument("survey", metavar="DIR", help="the --out of `detect`")
    if name != "report":
        parser.add_argument("--author", metavar="NAME", help="of this decision; default: the survey's inspector")
    return parser


def _register_scale_commands(add_command: AddCommand) -> None:
    add = add_command("marker", _handle_marker, "write a sheet with a scale marker, to print at true size").add_argument
    add("out", metavar="FILE", help="a new .pdf")
    add(
        "--size-mm", type=parse_length, default=150.0, metavar="MM", help="of the black square, 20 to 160; default: 150"
    )

    parser = _add_survey_command(add_command, "scale", _handle_scale, "set the scale of a survey's images")
    parser.epilog = "Every length may be in inches or feet instead: 6in, 2.5ft, 3ft6in."
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE", help="a name, directory or video in photos.csv; default: all")
    add("--mm-per-pixel", type=parse_length, metavar="X", help="for images that are taken square-on from one distance")
    add("--marker-mm", type=parse_length, metavar="MM", help="find a printed marker of this size in each image")
    add(
        "--distance-m",
        type=partial(parse_length, unit="m"),
        metavar="M",
        help="to the surface; the focal length is read from EXIF",
    )
    add(
        "--sensor-width-mm", type=parse_length, metavar="MM", help="for a distance or a laser reading, if EXIF lacks it"
    )
    add("--points", type=float, nargs="+", metavar="X Y", help="two points, or the four corners of a rectangle")
    add("--length-mm", type=parse_length, metavar="MM", help="between the two points")
    add("--width-mm", type=parse_length, metavar="MM", help="of the rectangle, from its first corner to its second")
    add("--height-mm", type=parse_length, metavar="MM", help="of the rectangle")
    add("--table", metavar="FILE", help="CSV or XLSX with the column image, and columns named like these flags")
    add("--clear", action="store_true", help="leave the images without a scale")


def _register_finding_commands(add_command: AddCommand) -> None:
    def quantity(text: str) -> float | str:  # argparse shows this name in its error
        return text if text == "auto" else float(text)

    def state(text: str) -> int | str:
        return text if text == "auto" else int(text)

    summary = "accept or reject findings, and give their state, quantity or element"
    add = _add_survey_command(add_command, "assess", _handle_assess, summary).add_argument
    add("findings", type=int, nargs="+", metavar="NUMBER", help="of a finding")
    add("--reject", action="store_true", help="reject them; default: accept")
    add("--state", type=state, choices=(1, 2, 3, 4, "auto"), help="the condition state; auto restores the suggestion")
    add("--quantity", type=quantity, metavar="Q", help="in the unit of the element's row, or auto")
    add("--element", metavar="NAME", help="an element's number or name, or auto for that of the image")
    add("--note", metavar="TEXT", help="for the defect register")

    summary = "count the findings that show one defect once"
    add = _add_survey_command(add_command, "merge", _handle_merge, summary).add_argument
    add("findings", type=int, nargs="*", metavar="NUMBER", help="default: propose merges from overlapping images")
    add("--confirm", action="store_true", help="confirm every proposed merge")

    summary = "take findings out of their merge, or cut one finding in two"
    add = _add_survey_command(add_command, "split", _handle_split, summary).add_argument
    add("findings", type=int, nargs="+", metavar="NUMBER", help="of a merged finding, or of the one to cut")
    add("--x", type=float, help="cut along the vertical line at this pixel column")
    add("--y", type=float, help="cut along the horizontal line at this pixel row")
    add("--points", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"), help="cut along the line through two points")


def register_commands(add_command: AddCommand) -> None:
    _register_scale_commands(add_command)
    _register_finding_commands(add_command)
    parser = _add_survey_command(add_command, "report", _handle_report, "write a survey's condition report")
    parser.add_argument("--pdf", metavar="FILE", help="write the report")
    parser.add_argument("--xlsx", metavar="FILE", help="write its tables as a workbook")
    parser.add_argument("--previous", metavar="DIR", help="an earlier survey of the structure, to compare with")
    add = parser.add_argument_group('stored in the survey until they are given again; "" deletes one').add_argument
    add("--elements", metavar="FILE", help="CSV or XLSX with the columns number, name, material, quantity and unit")
    add("--assignments", metavar="FILE", help="CSV or XLSX with the columns image and element")
    add("--limits", metavar="FILE", help="TOML with the limits of the condition states; default: AASHTO's")
    add("--units", metavar="SYSTEM", help="metric (on A4) or us (on Letter); default: metric")
    add("--logo", metavar="FILE", help="a PNG or JPEG for the cover")
    add("--font", metavar="FILE", help="a TrueType font for scripts other than Latin, Greek and Cyrillic")
    for name in ("firm", "structure", "date", "inspector"):
        add(f"--{name}", metavar="TEXT", help="for the cover")


def _handle_marker(arguments: Namespace) -> int:
    path = call_with_arguments(api.write_marker_sheet, arguments)
    print(f"Written: {path}. Print it at 100%, and give `detect` --marker-mm {arguments.size_mm:g}.")
    return 0


def _handle_scale(arguments: Namespace) -> int:
    survey = call_with_arguments(api.set_scale, arguments)
    counts = Counter(scale.source if scale else "none" for scale in map(survey.get_scale, survey.record.photos))
    print_table(["Scale", "Photos"], *counts.most_common())
    return 0


def _handle_assess(arguments: Namespace) -> int:
    call_with_arguments(api.assess_findings, arguments)
    print("Rejected:" if arguments.reject else "Accepted:", *arguments.findings)
    return 0


def _print_merges(survey: "Survey") -> None:
    groups = sorted(map(sorted, set(survey.groups.values())))
    rows = [
        [" ".join(map(str, numbers)), "confirmed" if survey.is_merge_confirmed(numbers[0]) else "proposed"]
        for numbers in groups
        if numbers[1:]
    ]
    if rows:
        print_table(["Findings", "Merge"], *rows)
    print(f"{len(survey.groups)} findings show {len(groups)} defects.")


def _handle_merge(arguments: Namespace) -> int:
    _print_merges(call_with_arguments(api.merge_findings, arguments))
    return 0


def _handle_split(arguments: Namespace) -> int:
    survey = call_with_arguments(api.split_findings, arguments)
    if (arguments.x, arguments.y, arguments.points) != (None, None, None):
        from codebrim_tools.survey.parts import list_parts

        first, second = list_parts(survey, arguments.findings[0])[-2:]
        print(f"Finding {arguments.findings[0]} is now findings {first.number} and {second.number}.")
    _print_merges(survey)
    return 0


def _handle_report(arguments: Namespace) -> int:
    from codebrim_tools.report import condition_tables as tables
    from codebrim_tools.report.sizes import format_number

    report = call_with_arguments(api.write_condition_report, arguments)
    summary_tables = [tables.build_summary_table(report), tables.build_element_table(report)]
    if report.comparison:
        summary_tables.append(tables.build_change_table(report.comparison.changes, report.units))
    for table in (table for table in summary_tables if table.rows):
        indices = [index for index, column in enumerate(table.columns) if column.pdf_width]
        cells = ([row[index] for index in indices] for row in table.rows)
        rows = ([format_number(c) if isinstance(c, float) else "" if c is None else c for c in row] for row in cells)
        print_table([table.columns[index].heading for index in indices], *rows)
        print()
    paths = [path for path in (arguments.pdf, arguments.xlsx) if path]
    print(f"Written: {' '.join(paths)}" if paths else "Give --pdf FILE or --xlsx FILE to write the report.")
    return 0
