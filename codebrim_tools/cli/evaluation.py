"""`eval` and `compare`."""

from argparse import Namespace
from typing import TYPE_CHECKING

from codebrim_tools import api
from codebrim_tools.cli.arguments import MODEL_HELP, REPORT_FORMATS, SPLIT_NAME_HELP, AddCommand, call_with_arguments
from codebrim_tools.cli.output import log_warnings, print_table, report_unreadable

if TYPE_CHECKING:
    from codebrim_tools.eval.evaluation import Evaluation

_PROTOCOLS = ("voc12", "voc07", "darknet", "coco")


def register_commands(add_command: AddCommand) -> None:
    parser = add_command("eval", _handle_eval, "score a model or a file of detections, class by class")
    parser.add_read_flags()
    add = parser.add_argument
    add("--model", help=MODEL_HELP)
    add("--detections", metavar="PATH", help="findings.csv, darknet JSON or comp4 files, COCO results, or YOLO text")
    add("--split", metavar="NAME", help=SPLIT_NAME_HELP)
    add("--protocol", choices=_PROTOCOLS, default="voc12", help="default: voc12")
    add("--iou", type=float, metavar="X", help="the minimum IoU of a true positive; default: 0.5")
    add("--first-id", type=int, choices=(0, 1), help="the category id of the first class in COCO results")
    parser.add_inference_flags()
    for report_format in REPORT_FORMATS:
        add(f"--{report_format.lower()}", metavar="FILE", help=f"write the report as {report_format}")
    add("--predictions", metavar="FILE", help="write the detections as COCO results, and their ground truth beside it")
    parser.add_charts_flag()

    parser = add_command("compare", _handle_compare, "test whether runs differ significantly")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="the first is the baseline")
    add("--data", metavar="DATA", help="compare on this dataset; default: the test images that the runs share")
    add("--split", metavar="NAME", help="default: test")
    add("--protocol", choices=_PROTOCOLS, default="voc12", help="default: voc12")
    add("--json", metavar="FILE", help="write the differences as JSON")
    add("--no-verify", dest="verify", action="store_false", help="use only the detectors")
    parser.add_device_flag()
    parser.add_read_flags(None)


def print_evaluation(result: "Evaluation") -> None:
    from codebrim_tools.report.tables import build_class_table, build_segmentation_tables, format_caption, list_remarks

    log_warnings(result.warnings)
    print(format_caption(result))
    if result.has_boxes:
        print_table(*build_class_table(result))
    for remark in list_remarks(result):
        print(remark)
    for title, table in build_segmentation_tables(result).items():
        print(f"\n{title}")
        print_table(*table)
    if result.has_boxes and (metric_names := result.scores.coco):
        columns = [scores.coco for scores in (result.alone, result.scores) if scores and scores.coco]
        rows = [[name, *(f"{column[name]:.6f}".replace("nan", "n/a") for column in columns)] for name in metric_names]
        print()
        print_table(["COCO", *(["Alone", "Verified"] if result.alone else [""])], *rows)


def _handle_eval(arguments: Namespace) -> int:
    result = call_with_arguments(api.evaluate, arguments)
    log_warnings(result.dataset.issues.format_lines().values())
    print_evaluation(result)
    call_with_arguments(api.write_report, arguments, result=result)
    return report_unreadable(result.dataset.issues["unreadable"])


def _handle_compare(arguments: Namespace) -> int:
    from codebrim_tools.report.tables import format_interval, format_percent
    from codebrim_tools.storage.files import format_json, write_file

    results = call_with_arguments(api.compare, arguments)
    for result in results:
        setting = f"protocol {result.protocol}, {result.split} split, {result.photos} images"
        print(f"{result.other} against {result.baseline}: {setting}")
        rows = []
        for name, delta in [*result.classes.items(), ("mAP", result.map)]:
            percentages = map(format_percent, (delta.baseline, delta.other, delta.difference))
            rows.append([name, *percentages, format_interval(delta.interval), delta.verdict])
        print_table(["Class", "Baseline", "Other", "Difference", "95% interval", "Verdict"], *rows)
        if result.map.verdict in ("better", "worse"):
            print(f"{result.other} is {result.map.verdict}: the gap is more than the choice of images can explain.\n")
        else:
            print("The gap is noise: another draw of images could reverse it.\n")
    if arguments.json:
        write_file(arguments.json, format_json(results))
    return 0
