"""`classify train`, `classify eval`, `classify predict` and `explain`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from codebrim_tools import api
from codebrim_tools.cli.arguments import SPLIT_HELP, SPLIT_NAME_HELP, AddCommand, call_with_arguments
from codebrim_tools.cli.output import log_warnings, print_table, report_unreadable

_PATCHES_HELP = "a directory for each class, CODEBRIM's crop archive, or a detection dataset to cut crops from"
_CLASSIFIER_HELP = "the --out of `classify train`"
_LIMIT_HELP = "use only N patches, with the classes as balanced as possible"


def register_commands(add_command: AddCommand) -> None:
    add_action = add_command("classify", None, "train, score and use patch classifiers").add_command_group("action")

    parser = add_action("train", _handle_train, "train a classifier, and score it on the test split")
    parser.add_read_flags(_PATCHES_HELP)
    add = parser.add_argument
    add("--out", required=True, metavar="CLASSIFIER", help="the directory to create")
    add("--recipe", metavar="LIST", help="default; cnn, the detection paper's; or VGG16's schemes a, b, c, or a,b,c")
    add("--model", metavar="NAME", help="a timm backbone for the default recipe; default: resnet18.tv_in1k")
    add("--size", type=int, metavar="N", help="the default recipe's input size; default: 128")
    add("--epochs", type=int, metavar="N", help="default: the paper's, or 3 to 30 by the data's size")
    add("--minutes", type=float, metavar="M", help="end each training after this time")
    add("--batch", type=int, metavar="N", help="default: 32")
    add("--lr", type=float, metavar="X", help="the learning rate")
    add("--optimizer", metavar="NAME", help="adamw, with cosine decay, adam or sgd; default: the recipe's")
    add("--augment", metavar="NAME", help="none, turns (flips and rotations), or full (also zoom and lighting)")
    add("--views", type=int, metavar="N", help="the schemes' fixed views of a patch, or 0: new each epoch; default: 8")
    add("--folds", type=int, metavar="K", help="cross-validate in K folds")
    add("--split", metavar="A/B/C", help=SPLIT_HELP)
    add("--limit", type=int, metavar="N", help=_LIMIT_HELP)
    parser.add_seed_flags()
    parser.add_config_flag()
    add("--resume", action="store_true", help="continue an interrupted training")
    parser.add_device_flag()

    parser = add_action("eval", _handle_eval, "score a classifier")
    parser.add_read_flags(_PATCHES_HELP)
    add = parser.add_argument
    add("--model", required=True, metavar="CLASSIFIER", help=_CLASSIFIER_HELP)
    add("--split", metavar="NAME", help=SPLIT_NAME_HELP)
    add("--limit", type=int, metavar="N", help=_LIMIT_HELP)
    add("--json", metavar="FILE", help="write the scores as JSON")
    add("--html", metavar="FILE", help="write a page with ROC curves, the confusion matrix and the errors")
    parser.add_charts_flag()
    parser.add_device_flag()

    parser = add_action("predict", _handle_predict, "classify images, each as one patch")
    parser.add_argument("model", metavar="CLASSIFIER", help=_CLASSIFIER_HELP)
    parser.add_image_arguments()
    parser.add_argument("--csv", metavar="FILE", help="write every class's probability")
    parser.add_device_flag()

    parser = add_command("explain", _handle_explain, "map a classifier's defects: Grad-CAM(++) and a finer default")
    add = parser.add_argument
    add("model", metavar="CLASSIFIER", help=_CLASSIFIER_HELP)
    parser.add_image_arguments("the directory for the maps and their page")
    add("--method", default="layered,gradcam,gradcam++", metavar="LIST", help="default: %(default)s")
    add("--label", metavar="CLASS", help="map this class, whether it is predicted or not; default: those predicted")
    add("--threshold", type=float, metavar="T", help="of the masks; default: 0.5, or what --tune has chosen")
    add("--split", metavar="NAME", help="PHOTOS is a dataset: take this split of it")
    add("--masks", metavar="DIR", help="score the maps against ground-truth masks that have the images' names")
    add("--mask-bits", metavar="LIST", help="each class's bit, as Crack=1,Spallation=2; default: CODEBRIM's order")
    add("--tune", action="store_true", help="keep in the classifier the layered thresholds that fit these masks best")
    parser.add_device_flag()


def _print_scores(scores: dict[str, Any]) -> None:
    from codebrim_tools.report.classifier_tables import build_class_table
    from codebrim_tools.report.tables import format_percent

    log_warnings(scores["warnings"])
    metric = "Exact match" if scores["multi_label"] else "Accuracy"
    subset = f"all {scores['patches']}" if scores["split"] == "all" else f"{scores['patches']} {scores['split']}"
    print(f"{metric} {format_percent(scores['accuracy'], 2)}%, RMSE {scores['rmse']:.3f}, on {subset} patches")
    print_table(*build_class_table(scores))


def _handle_train(arguments: Namespace) -> int:
    from codebrim_tools.report.classifier_tables import build_comparison_table, format_fold_means

    result = call_with_arguments(api.train_classifier, arguments)
    log_warnings(result.notes.format_lines().values())
    if len(result.records) == 1:
        _print_scores(result.records[0].scores)
        print()
    print_table(*build_comparison_table(result.records))
    print(*format_fold_means(result.records), f"Report: {result.path / 'report.html'}", sep="\n")
    return report_unreadable(result.notes["unreadable"])


def _handle_eval(arguments: Namespace) -> int:
    from codebrim_tools.report.figures import write_charts
    from codebrim_tools.report.pages import render_classifier_page
    from codebrim_tools.storage.files import format_json, write_file

    result = call_with_arguments(api.evaluate_classifier, arguments)
    log_warnings(result.data.issues.format_lines().values())
    _print_scores(result.as_dict())
    if arguments.json:
        write_file(arguments.json, format_json(result.as_dict()))
    if arguments.html:
        write_file(arguments.html, render_classifier_page(result, result.build_charts(with_training=False)))
    if arguments.charts:
        write_charts(result.build_charts(), arguments.charts)
    return report_unreadable(result.data.issues["unreadable"])


def _handle_predict(arguments: Namespace) -> int:
    from codebrim_tools.storage.files import write_file

    result = call_with_arguments(api.predict, arguments)
    for name, labels, probabilities in zip(result.photos, result.labels, result.probabilities, strict=True):
        scored_labels = [f"{label} {probabilities[result.classes.index(label)]:.3f}" for label in labels]
        print(f"{name}\t{', '.join(scored_labels) or 'no label'}")
    if arguments.csv:
        write_file(arguments.csv, result.as_csv())
    return report_unreadable(result.unreadable)


def _handle_explain(arguments: Namespace) -> int:
    from codebrim_tools.report.tables import build_map_table

    result = call_with_arguments(api.explain, arguments, methods=list(dict.fromkeys(arguments.method.split(","))))
    if result.scores:
        print_table(*build_map_table(result.scores))
    positive_count = sum(map(bool, result.maps.values()))
    print(f"Mapped {len(result.maps)} images, {positive_count} with a defect: {Path(arguments.out, 'report.html')}")
    return report_unreadable(result.unreadable)
