"""`demo`, `run`, `train`, `experiment`, `verifier` and `export`."""

from argparse import Namespace
from typing import TYPE_CHECKING

from codebrim_tools import api
from codebrim_tools.artifacts.detector_recipe import RECIPE_FIELDS
from codebrim_tools.cli.arguments import DATA_HELP, SPLIT_HELP, AddCommand, CommandParser, call_with_arguments
from codebrim_tools.cli.evaluation import print_evaluation
from codebrim_tools.cli.output import log_warnings, print_table, report_unreadable
from codebrim_tools.system.errors import format_flag, format_name_list

if TYPE_CHECKING:
    from codebrim_tools.commands.train import TrainingResult

_DARKNET_HELP = "the darknet program; default: $DARKNET, then PATH"


def register_commands(add_command: AddCommand) -> None:
    add = add_command("demo", _handle_run, "run the pipeline on synthetic images, in a few minutes").add_argument
    add("--out", metavar="RUN", help="default: runs/demo")
    add("--photos", type=int, default=300, metavar="N", help="how many images to draw; default: 300")
    add("--minutes", type=float, default=1.5, metavar="M", help="the detector's training time; default: 1.5")

    parser = add_command("run", _handle_run, "train the detector, verifier and segmenter, then score and report")
    _add_training_flags(parser)
    for flag in ("--verifier-minutes", "--segmenter-minutes"):
        parser.add_argument(flag, type=float, metavar="M", help="default: half of --minutes up to 10, or 5")
    parser.add_argument("--no-segment", dest="segment", action="store_false", help="train no segmenter")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="train no verifier")
    _add_verifier_flags(parser)

    _add_training_flags(add_command("train", _handle_train, "train a detector, or fine-tune `starter`"))

    parser = add_command(
        "experiment", _handle_experiment, "train a TOML file's variants with each seed or fold, and compare them"
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="the experiment, as TOML")
    add("--out", required=True, metavar="DIR", help="the directory for the runs and the table")
    add("--data", action="append", metavar="DATA", help="replaces the file's `data`; can be repeated")
    add("--darknet", metavar="PATH", help=_DARKNET_HELP)
    add("--resume", action="store_true", help="implied: the runs that --out has are kept or continued")
    parser.add_device_flag()

    parser = add_command("verifier", _handle_verifier, "train the verifier on a run's detections")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--model", default="vgg16", metavar="NAME", help="vgg16 (default), cnn, or a timm backbone")
    parser.add_argument("--minutes", type=float, default=5, metavar="M", help="default: 5")
    _add_verifier_flags(parser)
    parser.add_device_flag()

    parser = add_command("export", _handle_export, "write a model as ONNX")
    parser.add_argument("model", metavar="MODEL", help="`starter`, a run directory, or a .weights file")
    parser.add_argument("--out", required=True, metavar="FILE", help="NAME.onnx; a verifier goes to NAME.verifier.onnx")
    parser.add_model_file_flags()


def _add_training_flags(parser: CommandParser) -> None:
    parser.add_read_flags(None)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help=f"{DATA_HELP}; each has its own annotated classes and splits")
    add("--out", required=True, metavar="RUN", help="the run directory to create")
    add("--engine", choices=("auto", "darknet", "torch"), help="default: darknet if a working CUDA build is there")
    add("--darknet", metavar="PATH", help=_DARKNET_HELP)
    add(
        "--model",
        metavar="NAME|CFG",
        help="yolov4, yolov4-tiny, yolov4-resnet18 or -resnet34, a timm backbone, or a cfg file",
    )
    add("--size", type=int, metavar="N", help="the network's input size, a multiple of 32")
    add("--iterations", type=int, metavar="N", help="default: 1500")
    add("--epochs", type=float, metavar="N", help="the length in passes over the training images")
    add(
        "--minutes",
        type=float,
        metavar="M",
        help="the training time of the detector (built-in engine), or of `starter`",
    )
    add("--weights", metavar="MODEL", help="`starter` or a run to fine-tune, a file, or `none`; default: published")
    add("--batch", type=int, metavar="N", help="images for each iteration")
    add("--lr", type=float, metavar="X", help="the learning rate")
    parser.add_seed_flags()
    add("--split", metavar="A/B/C", help=SPLIT_HELP)
    add("--fold", metavar="K/N", help="cross-validate: test on fold K of N")
    add("--gpus", metavar="LIST", help="the GPUs that darknet uses, such as 0,1")
    add("--keep-checkpoints", action="store_true", help="keep every scored checkpoint")
    add("--resume", action="store_true", help="continue an interrupted run")
    parser.add_config_flag()
    parser.add_device_flag()
    add = parser.add_argument_group("the detector's recipe").add_argument
    for name, entry in RECIPE_FIELDS.items():
        choices, description = (
            entry.metadata.get("choices"),
            f"{entry.metadata['description']}; default: {entry.default}",
        )
        add(
            format_flag(name),
            type=type(entry.default),
            choices=choices,
            metavar=None if choices else "X",
            help=description,
        )


def _add_verifier_flags(parser: CommandParser) -> None:
    extra_help = "also learn from patches in class directories, such as Positive and Negative; can be repeated"
    parser.add_argument("--extra", action="append", default=[], metavar="DATA", help=extra_help)
    parser.add_target_flags()


def _report_training(result: "TrainingResult") -> int:
    from codebrim_tools.report.tables import format_percent

    if not result.record:
        print(f"Trained the segmenter in {result.path}")
        return report_unreadable(result.notes["unreadable"])
    print("AP on the val split, protocol voc12")
    rows = [[row.iteration, *map(format_percent, (row.map, *row.ap))] for row in result.record.history]
    print_table(["Iteration", "mAP", *result.record.classes], *rows)
    print(f"Kept iteration {result.record.best.iteration} as {result.path / 'model.weights'}")
    return report_unreadable(result.notes["unreadable"])


def _handle_train(arguments: Namespace) -> int:
    result = call_with_arguments(api.train, arguments)
    return _report_training(result) if result else 0  # None in torchrun's other processes


def _handle_run(arguments: Namespace) -> int:
    if not (result := call_with_arguments(api.demo if arguments.command == "demo" else api.run, arguments)):
        return 0
    status = _report_training(result.training)
    print()
    print_evaluation(result.evaluation)
    print(f"\nReport: {result.report}")
    return status


def _handle_experiment(arguments: Namespace) -> int:
    result = call_with_arguments(api.experiment, arguments)
    print(f"{result.table.format_caption()}.")
    print_table(*result.table.build_cells())
    print(f"Tables: {result.path / 'table'}.csv, .md and .tex")
    log_warnings(f"not in the table: {failure}" for failure in result.failures)
    return report_unreadable(result.unreadable) or int(bool(result.failures))


def _handle_verifier(arguments: Namespace) -> int:
    from codebrim_tools.report.tables import format_percent

    result = call_with_arguments(api.train_verifier, arguments)
    detector_map, verified_map = map(format_percent, (result.map_alone, result.map_verified))
    print(f"Trained on {result.crop_count} crops. mAP on the val split, protocol voc12, where the fusion was chosen:")
    print(f"{detector_map} for the detector alone, {verified_map} with the verifier")
    if result.unverified:
        print(f"It did not help for {format_name_list(result.unverified, 20)}, so the score there is the detector's.")
    return report_unreadable(result.notes["unreadable"])


def _handle_export(arguments: Namespace) -> int:
    print("Written:", *call_with_arguments(api.export, arguments))
    return 0
