"""A user's training options: validation, and merging with those of a resumed run."""

import re
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from codebrim_tools.artifacts.crop_model import VerifierOptions
from codebrim_tools.artifacts.detector_recipe import CFG_OPTIONS, RECIPE_FIELDS, RecipeValues, validate_recipe_values
from codebrim_tools.artifacts.run_directory import RunRecord
from codebrim_tools.artifacts.segmenter_model import STARTER
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.converters.splits import parse_split
from codebrim_tools.darknet_cfg.architectures import ARCHITECTURES
from codebrim_tools.structures.boxes import Size
from codebrim_tools.system.errors import CodebrimError, format_flag, format_name_list, suggest_name, validate_minimums

if TYPE_CHECKING:
    from codebrim_tools.training.monitoring import TrainingCallback  # imports torch

T = TypeVar("T")

BASE_MODEL = "earlier"  # the stored `model` of a run that takes its network from --weights


@dataclass(frozen=True)
class TrainOptions:
    """`train`'s flags. None takes the default or, on resuming, what the run was started with."""

    engine: str | None = None  # auto, darknet or torch
    model: str | None = None  # a network's name, a timm backbone, or a cfg file
    size: int | None = None
    iterations: int | None = None
    minutes: float | None = None
    weights: str | None = None  # a file, a run directory, "starter", or "none" for random weights
    batch: int | None = None
    lr: float | None = None
    seed: int | None = None
    split: str | None = None
    gpus: str | None = None
    darknet: str | None = None
    device: str | None = None
    keep_checkpoints: bool = False
    split_seed: int | None = None
    _: KW_ONLY
    epochs: float | None = None
    fold: str | None = None  # "2/5" tests on the second of five folds
    # `DetectorRecipe` has the defaults and ranges of the following fields.
    optimizer: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    pretrained_lr: float | None = None
    freeze_stride: int | None = None
    average_span: float | None = None
    schedule: str | None = None
    warmup: float | None = None
    final_lr: float | None = None
    start_scale: float | None = None
    mild_after: float | None = None
    box_weight: float | None = None
    class_weight: float | None = None
    objectness_weight: float | None = None
    anchors: str | None = None
    zoom: float | None = None
    stretch: float | None = None
    shift: float | None = None
    flip_horizontal: float | None = None
    flip_vertical: float | None = None
    rotate90: float | None = None
    mosaic: float | None = None
    brightness: float | None = None
    contrast: float | None = None
    hue: float | None = None
    saturation: float | None = None

    def get_recipe_values(self) -> RecipeValues:
        return {name: value for name in RECIPE_FIELDS if (value := getattr(self, name)) is not None}


class TrainingRequest(NamedTuple):
    options: TrainOptions
    resume: bool
    read_options: ReadOptions | None
    keeps_base_verifier: bool = True
    verifier_options: VerifierOptions = VerifierOptions()  # recorded, so that a resumed `run` has them
    segmenter_minutes: float | None = None  # likewise
    callback: "TrainingCallback | None" = None

    def merge_verifier_options(self, stored: VerifierOptions) -> VerifierOptions:
        """Each requested option replaces the stored one; --precision and --recall also replace each other."""
        new = self.verifier_options
        target = new if new.precision or new.recall else stored
        return msgspec.structs.replace(target, minutes=new.minutes or stored.minutes, extra=new.extra or stored.extra)


def parse_fold(fold: str) -> tuple[int, int]:
    """The fold's 1-based number, and the fold count."""
    match = re.fullmatch(r"(\d{1,3})/(\d{1,3})", fold)
    if not match or not 1 <= int(match[1]) <= int(match[2]) or int(match[2]) < 2:
        raise CodebrimError(f"--fold {fold}: give a fold's number and the fold count, such as 2/5")
    return int(match[1]), int(match[2])


def is_cfg_path(model: str | None) -> bool:
    """Exact for validated options and for runs, where a path is absolute."""
    return bool(model and re.search(r"[/\\]|\.cfg$", model))


def is_timm_name(model: str | None) -> bool:
    return model not in (None, BASE_MODEL, *ARCHITECTURES) and not is_cfg_path(model)


def _resolve_model(model: str) -> str:
    """An absolute cfg path, a named network, or a timm name for which no named network exists."""
    if model in ARCHITECTURES:
        return model
    if Path(model).is_file():
        return str(Path(model).resolve())
    from codebrim_tools.modeling import timm_backbone  # timm is slow to import

    if model not in (timm_names := timm_backbone.list_timm_names()):
        fix = (
            "check the path"
            if is_cfg_path(model)
            else f"did you mean {suggest_name(model, [*ARCHITECTURES, *timm_names])}?"
        )
        raise CodebrimError(
            f"--model {model}: neither a cfg file nor one of {', '.join(ARCHITECTURES)} nor in timm; {fix}"
        )
    repository = timm_backbone.get_hub_repository(model)
    return next((name for name, entry in ARCHITECTURES.items() if entry.pretrained_source == repository), model)


def _resolve_engine(options: TrainOptions) -> str | None:
    """`options.engine`, or torch if an option needs the built-in engine."""
    flags = [format_flag(name) for name in options.get_recipe_values() if name not in (*CFG_OPTIONS, "anchors")]
    flags = [f"--model {options.model}"] * is_timm_name(options.model) + flags
    if flags and (options.engine == "darknet" or options.gpus):
        raise CodebrimError(
            f"{format_name_list(flags)}: a darknet cfg cannot express that; omit it, or use --engine torch"
        )
    return "torch" if flags else options.engine


def validate_train_options(options: TrainOptions) -> TrainOptions:
    """Validate what is independent of the data. Paths become absolute, so a run can resume from any directory."""
    if options.engine not in (None, "auto", "darknet", "torch"):
        raise CodebrimError(f"--engine {options.engine}: choose auto, darknet or torch")
    for alternatives in (("iterations", "epochs", "minutes"), ("split", "fold")):
        if len(flags := [format_flag(name) for name in alternatives if getattr(options, name) is not None]) > 1:
            raise CodebrimError(f"{' and '.join(flags)} exclude each other; give one")
    validate_minimums(iterations=(options.iterations, 1), minutes=(options.minutes, 0.01), batch=(options.batch, 2))
    validate_minimums(lr=(options.lr, 1e-9), seed=(options.seed, 0), size=(options.size, 32))
    validate_minimums(split_seed=(options.split_seed, 0), epochs=(options.epochs, 0.001))
    validate_recipe_values(options.get_recipe_values())
    if options.fold is not None:
        parse_fold(options.fold)
    if options.size and options.size % 32:
        lower_size = options.size // 32 * 32
        raise CodebrimError(f"--size {options.size}: must be a multiple of 32; use {lower_size} or {lower_size + 32}")
    if options.gpus is not None and not all(index.isdecimal() for index in options.gpus.split(",")):
        raise CodebrimError(f"--gpus {options.gpus}: give GPU numbers with commas between, such as 0,1")
    if options.split:
        parse_split(options.split)
    model, weights = options.model and _resolve_model(str(options.model)), options.weights and str(options.weights)
    if weights not in (None, "none") and options.weights != STARTER:
        weights = str(Path(weights or "").resolve())
    options = replace(options, model=model, weights=weights)
    return replace(options, engine=_resolve_engine(options))


def merge_stored_options(options: T, stored: dict[str, Any]) -> T:
    """The options that a training was started with; any that is given again must be the same."""
    for name, value in stored.items():
        if getattr(options, name) not in (None, "auto", value):
            raise CodebrimError(
                f"cannot resume: {format_flag(name)} was {'not given' if value is None else value}, "
                f"and is now {getattr(options, name)}; leave it out, or train into a new directory"
            )
    return replace(options, **stored)  # type: ignore[type-var]


def _get_stored_options(record: RunRecord) -> dict[str, Any]:
    settings = record.settings
    names = [field.name for field in fields(TrainOptions) if hasattr(settings, field.name)]
    recipe = {name: settings.recipe.get(name) for name in RECIPE_FIELDS}
    return {name: getattr(settings, name) for name in names} | recipe | {"split_seed": settings.get_split_seed()}


def get_resolved_options(record: RunRecord) -> TrainOptions:
    """The options that repeat the run of `record`. A user's cfg is given as the run's copy, by its relative path."""
    settings = record.settings
    model = "model.cfg" if record.cfg_digest else None if settings.model == BASE_MODEL else settings.model
    device = record.device if settings.engine == "torch" else None
    return replace(TrainOptions(**_get_stored_options(record)), model=model, epochs=None, device=device)


def merge_restart_options(options: TrainOptions, record: RunRecord) -> TrainOptions:
    """For a run without a checkpoint, which starts again: every given option replaces the stored one."""
    stored = _get_stored_options(record)
    if options.iterations or options.epochs or options.minutes:
        stored |= {"iterations": None, "epochs": None, "minutes": None}
    elif stored["epochs"]:
        stored["iterations"] = None
    if options.split or options.fold:
        stored |= {"split": None, "fold": None}
    stored |= dict.fromkeys(RECIPE_FIELDS) | record.requested_recipe  # the defaults depend on the other options
    if options.engine not in (None, "auto", stored["engine"]):  # these were the other engine's defaults
        stored |= {"batch": None, "lr": None, "gpus": None}
    if options.weights and stored["model"] == BASE_MODEL:
        stored["model"] = None
    kept = {name: value for name, value in stored.items() if getattr(options, name) in (None, "auto")}
    return replace(options, **kept, keep_checkpoints=options.keep_checkpoints or stored["keep_checkpoints"])


def merge_resume_options(options: TrainOptions, record: RunRecord, input_size: Size) -> TrainOptions:
    """The options with which a run of `input_size` continues from a checkpoint.

    After a failure, the options that error messages advise may change. The data's splits and a user's cfg are
    compared by content elsewhere, so a --split that is spelled differently, or a moved cfg, is accepted here.
    """
    stored = _get_stored_options(record)
    keep_checkpoints = stored.pop("keep_checkpoints") or options.keep_checkpoints
    if stored["size"] is None and (options.size, options.size) == input_size:
        options = replace(options, size=None)
    if options.split:
        stored["split"] = options.split
    if record.cfg_digest and is_cfg_path(options.model):
        stored["model"] = options.model
    if options.weights and stored["weights"] not in (None, "none") and not Path(stored["weights"]).exists():
        stored["weights"] = options.weights  # the starting weights have been moved
    if record.state == "failed":
        # darknet derives the iteration from the batch size, so there the batch size is fixed.
        for name in ("size", "lr", "gpus" if record.settings.engine == "darknet" else "batch"):
            stored[name] = getattr(options, name) or stored[name]
    return replace(merge_stored_options(options, stored), keep_checkpoints=keep_checkpoints)
