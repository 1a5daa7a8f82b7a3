"""Flags that several commands have, and the mapping from parsed arguments to a function's parameters."""

import inspect
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

from codebrim_tools.system.errors import CodebrimError

DATA_HELP = "a dataset, as a directory or zip: CODEBRIM, VOC, YOLO, COCO, CVAT, LabelMe, Label Studio, masks or cells"
MODEL_HELP = "`starter` (the bundled model), a run directory, a .weights file with .cfg and .names, or an .onnx"
SPLIT_HELP = "train/val/test as percentages (70/10/20) or counts (840/0/212); default: the source's, else 70/10/20"
SPLIT_NAME_HELP = "train, val, test or all; default: test, or all if DATA has no splits"
REPORT_FORMATS = ("JSON", "HTML", "CSV", "Markdown", "LaTeX")
_API_ONLY_PARAMETERS = ("callback", "option_keywords")

Result = TypeVar("Result")
Handler = Callable[[Namespace], int]  # returns the exit status
AddCommand = Callable[[str, Handler | None, str], "CommandParser"]  # name, handler, summary


class CommandParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CodebrimError(f"{message}; see `{self.prog} --help`")

    def add_command_group(self, dest: str) -> AddCommand:
        subparsers = self.add_subparsers(dest=dest, required=True, metavar=dest.upper())

        def add_command(name: str, handler: Handler | None, summary: str) -> CommandParser:
            parser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            parser.set_defaults(handler=handler)
            return parser

        return add_command

    def add_read_flags(self, data_help: str | None = DATA_HELP) -> None:
        """Add the flags of `ReadOptions`, and the positional DATA unless `data_help` is None."""
        if data_help:
            self.add_argument("data", metavar="DATA", help=data_help)
        add = self.add_argument_group("reading DATA").add_argument
        add(
            "--from",
            dest="format",
            metavar="FORMAT",
            help="where DATA holds several: codebrim, voc, yolo, coco, cvat, ...",
        )
        add("--classes", metavar="LIST", help="select, order, rename and merge: Crack,Spall=Spallation+ExposedBars")
        add("--negatives", action="store_true", help="take images without labels as defect-free")

    def add_image_arguments(self, output_help: str | None = None) -> None:
        self.add_argument("photos", nargs="+", metavar="PHOTOS", help="files, directories or zips")
        if output_help:
            self.add_argument("--out", required=True, metavar="DIR", help=output_help)

    def add_device_flag(self) -> None:
        self.add_argument("--device", help="cpu, cuda, cuda:N or mps; default: the fastest available")

    def add_seed_flags(self) -> None:
        self.add_argument("--seed", type=int, metavar="N", help="of the initial weights and batch order; default: 0")
        self.add_argument("--split-seed", type=int, metavar="N", help="of the split; default: 0")

    def add_config_flag(self) -> None:
        self.add_argument("--config", metavar="FILE", help="a TOML file of these options, such as a run's config.toml")

    def add_charts_flag(self) -> None:
        self.add_argument("--charts", metavar="DIR", help="write every chart as SVG and PDF, and its data as CSV")

    def add_target_flags(self) -> None:
        for flag, metavar in (("--precision", "P"), ("--recall", "R")):
            self.add_argument(flag, type=float, metavar=metavar, help="use thresholds that gave this on val, 0 to 1")

    def add_model_file_flags(self) -> None:
        self.add_argument("--no-verify", dest="verify", action="store_false", help="use only the detector")
        self.add_argument("--cfg", metavar="FILE", help="the cfg of a .weights file")
        self.add_argument("--names", metavar="FILE", help="the class names of a .weights file, or of YOLO text")

    def add_inference_flags(self) -> None:
        add = self.add_argument
        add("--threshold", type=float, metavar="T", help="one threshold for all classes; default: the best F1 on val")
        self.add_target_flags()
        add("--tile", type=int, metavar="N", help="tiles of N pixels, or 0 for none; default: by the training scale")
        add("--enhance", action=BooleanOptionalAction, help="correct poor images; default: where it helped on val")
        add("--no-int8", dest="int8", action="store_false", help="run in float32, even where int8 was as good on val")
        add("--no-segment", dest="segment", action="store_false", help="run without the segmenter, so without masks")
        self.add_model_file_flags()
        self.add_device_flag()


def call_with_arguments(function: Callable[..., Result], arguments: Namespace, **keywords: Any) -> Result:
    """Call `function` with `keywords`, and with the parsed argument of the same name for each other parameter.

    A parameter typed `SomeDataclass | None` is constructed the same way, and `**inference_keywords` gets the fields
    of `InferenceOptions`.
    """
    for name, parameter in inspect.signature(function).parameters.items():
        inner_type: Any = next(iter(get_args(parameter.annotation)), None)
        if name == "inference_keywords":
            from codebrim_tools.inference.options import InferenceOptions

            keywords |= {field.name: getattr(arguments, field.name) for field in fields(InferenceOptions)}
        elif name not in (*keywords, *_API_ONLY_PARAMETERS):
            is_options: bool = is_dataclass(inner_type)
            keywords[name] = call_with_arguments(inner_type, arguments) if is_options else getattr(arguments, name)
    return function(**keywords)


def validate_report_paths(arguments: Namespace) -> None:
    """Raise CodebrimError if the file of --json, --html or another report flag is an input or a directory."""
    values = (vars(arguments).get(name) for name in ("data", "detections", "model"))
    inputs = [Path(path).resolve() for path in values if isinstance(path, str)]  # a list is `train`'s, without reports
    for flag in (*map(str.lower, REPORT_FORMATS), "predictions"):
        if (path := vars(arguments).get(flag)) and (Path(path).resolve() in inputs or Path(path).is_dir()):
            raise CodebrimError(f"--{flag} {path}: is a directory, or one of the inputs; name another file")
