"""From a user's options to a complete, checked plan: the cfg and the starting weights."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from codebrim_tools.artifacts.run_directory import RunSettings, find_run
from codebrim_tools.darknet_cfg import initialization
from codebrim_tools.darknet_cfg.anchors import fit_anchors
from codebrim_tools.darknet_cfg.architectures import ARCHITECTURES, generate_cfg, get_default_anchors
from codebrim_tools.darknet_cfg.graph import Backbone, Graph, build_graph
from codebrim_tools.darknet_cfg.model import DarknetModel, build_model, read_cfg
from codebrim_tools.darknet_cfg.schedule import set_schedule
from codebrim_tools.darknet_cfg.text import Section, format_cfg
from codebrim_tools.darknet_cfg.weights import Weights
from codebrim_tools.inference.loading import read_model_files
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.storage.download import fetch_hub_weights
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures import boxes
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.training.darknet.binary import Darknet
from codebrim_tools.training.detector.recipes import override_cfg_keys, resolve_recipe
from codebrim_tools.training.options import BASE_MODEL, TrainOptions, is_cfg_path, is_timm_name

ITERATIONS = 1500
TORCH_LEARNING_RATE = 0.001
_SGD_LEARNING_RATE = 0.01
# (model, size, batch) for each engine.
_DEFAULTS = {"darknet": ("yolov4", 608, 64), "torch": ("yolov4-resnet18", 384, 8)}
_DEFAULT_CHUNK_SIZE = 4  # darknet's initial images per forward pass


def read_base_model(options: TrainOptions) -> DarknetModel | None:
    """The model that --weights names, if its class names and its cfg are known."""
    path = Path(options.weights or "none")
    if options.weights in (None, "none") or path.suffix == ".safetensors":
        return None
    if run := find_run(path):
        run.read_record()
    elif not all(path.with_suffix(suffix).exists() for suffix in (".cfg", ".names")):
        return None
    return read_model_files(path, InferenceOptions())


@dataclass(frozen=True)
class TrainingPlan:
    settings: RunSettings
    sections: list[Section]
    source_model: DarknetModel | None
    cfg_digest: str | None  # of a user's cfg

    @property
    def graph(self) -> Graph:
        return build_graph(self.sections)


def compute_cfg_digest(path: Path) -> str:
    return compute_digest(format_cfg(read_cfg(path)).encode())


def _find_generated_network(model: str) -> str | Backbone | None:
    """The argument of `generate_cfg`; None for a user's cfg and for the base model's network."""
    if is_timm_name(model):
        from codebrim_tools.modeling.timm_backbone import describe_backbone  # timm is slow to import

        return describe_backbone(model)
    return model if model in ARCHITECTURES else None


def _get_default_size(network: str | Backbone, engine_size: int) -> int:
    if isinstance(network, Backbone) and network.input_size:
        return math.ceil(network.input_size / 32) * 32
    return min(engine_size, 416) if network == "yolov4-tiny" else engine_size


def _build_sections(model: str, size: int | None, base_model: DarknetModel | None, class_count: int) -> list[Section]:
    if network := _find_generated_network(model):
        assert size
        return generate_cfg(network, class_count, size)
    is_from_base = model == BASE_MODEL
    sections = copy.deepcopy(base_model.sections) if base_model and is_from_base else read_cfg(Path(model), "--model")
    if size:
        sections[0].set_options(width=size, height=size)
    graph = build_graph(sections)
    if is_from_base:
        for head in graph.heads:
            sections[head.inputs[0] + 1].set_options(filters=len(head.anchors) * (5 + class_count))
            sections[head.inputs[0] + 2].set_options(classes=class_count).options.pop("counters_per_class", None)
    elif graph.classes != class_count:
        filters = len(graph.heads[0].anchors) * (5 + class_count)
        raise CodebrimError(
            f"{model}: has {graph.classes} classes, and the data has {class_count}; "
            f"set classes={class_count} in each [yolo], and filters={filters} in the layer before it"
        )
    return sections


def set_batch_size(net: Section, batch_size: int, max_chunk_size: int) -> None:
    """Set `batch`, and the fewest `subdivisions` that divide it into chunks of at most `max_chunk_size` images."""
    counts = (n for n in range(1, batch_size + 1) if batch_size % n == 0 and batch_size <= n * max_chunk_size)
    net.set_options(batch=batch_size, subdivisions=next(counts))


def make_plan(
    options: TrainOptions,
    dataset: Dataset,
    class_count: int,
    base_model: DarknetModel | None,
    darknet: Darknet | None,
) -> TrainingPlan:
    """The plan lacks its schedule, which `complete_plan` adds once the training images are known."""
    default_model, default_size, batch = _DEFAULTS["darknet" if darknet else "torch"]
    model = options.model or (BASE_MODEL if base_model else default_model)
    size = options.size
    if not size and (network := _find_generated_network(model)):
        size = _get_default_size(network, default_size)
    sections = _build_sections(model, size, base_model, class_count)
    if darknet and build_graph(sections).backbone:
        raise CodebrimError(
            f"{options.model or options.weights}: darknet cannot run its timm backbone; use --engine torch"
        )
    is_user_cfg = is_cfg_path(model)
    recipe = resolve_recipe(options.get_recipe_values(), bool(darknet), is_user_cfg, has_new_heads=not base_model)

    net = sections[0]
    chunk_size = _DEFAULT_CHUNK_SIZE
    if is_user_cfg and net.get_int("batch", 1) > 1:  # batch=1 is a cfg that was set up for detecting
        chunk_size = max(net.get_int("batch") // net.get_int("subdivisions", 1, 1), 1)
        batch = net.get_int("batch")
    elif is_user_cfg and not darknet:
        chunk_size = options.batch or batch
    batch = options.batch or batch
    torch_lr = _SGD_LEARNING_RATE if options.optimizer == "sgd" else TORCH_LEARNING_RATE
    lr = options.lr or (net.get_number("learning_rate", 0.001) if darknet or is_user_cfg else torch_lr)
    iterations = None if options.minutes else options.iterations or ITERATIONS
    set_batch_size(net, batch, chunk_size)
    if is_user_cfg and not (options.iterations or options.epochs or options.minutes):
        message = "%s: max_batches=%d is rescaled to %d iterations; give --iterations to set the length"
        if (max_batches := net.get_int("max_batches", ITERATIONS)) != ITERATIONS:
            logger.warning(message, model, max_batches, ITERATIONS)
    if darknet:
        net.set_options(learning_rate=lr)
        if net.get_int("mosaic", 0) and not darknet.opencv:
            logger.warning("This darknet was built without OpenCV, so it trains without mosaic")
            net.set_options(mosaic=0)
        max_box_count = 4 * int(dataset.count_labels().sum(1).max())  # a mosaic's four images share the limit
        for section in sections:
            if section.kind == "yolo" and section.get_int("max", 200) < max_box_count:
                section.set_options(max=max_box_count)
    resolved: dict[str, Any] = {"engine": "darknet" if darknet else "torch", "model": model, "size": size}
    resolved |= {"iterations": iterations, "batch": batch, "lr": lr, "recipe": recipe}
    resolved |= {"seed": options.seed or 0, "split_seed": options.split_seed or 0}
    copied_names = ("minutes", "epochs", "weights", "split", "fold", "gpus", "keep_checkpoints")
    copied = {name: getattr(options, name) for name in copied_names}
    settings = RunSettings(**(copied | resolved))
    return TrainingPlan(settings, sections, base_model, compute_cfg_digest(Path(model)) if is_user_cfg else None)


def _fit_anchors(plan: TrainingPlan, train: Dataset) -> None:
    """Fit a generated network's anchors to the training boxes, unless trained heads depend on the ones it has."""
    network, size = _find_generated_network(plan.settings.model), plan.settings.size
    if not network or not size or plan.settings.recipe.get("anchors") == "stock":
        return
    heads = [section for section in plan.sections if section.kind == "yolo"]
    if plan.source_model:
        anchors = next(section for section in plan.source_model.sections if section.kind == "yolo").options["anchors"]
    else:
        scaled = [boxes.rescale_boxes(sample.annotations.xyxy, sample.size, (size, size)) for sample in train.samples]
        fitted = fit_anchors(boxes.to_cxcywh(np.concatenate(scaled))[:, 2:], get_default_anchors(network, size))
        anchors = ",".join(str(length) for anchor in fitted for length in anchor)
    for head in heads:
        head.set_options(anchors=anchors)


def complete_plan(plan: TrainingPlan, train: Dataset) -> TrainingPlan:
    """Add what depends on the training split: the iterations of `epochs`, the schedule and the anchors."""
    settings = plan.settings
    if settings.epochs:
        iterations = math.ceil(round(settings.epochs * len(train.samples) / settings.batch, 6))
        settings = msgspec.structs.replace(settings, iterations=iterations)
    set_schedule(plan.sections, settings.iterations or ITERATIONS)
    if settings.engine == "darknet" or plan.cfg_digest:
        override_cfg_keys(plan.sections[0], settings.recipe, settings.iterations or ITERATIONS)
    _fit_anchors(plan, train)
    return replace(plan, settings=settings)


def _find_timm_checkpoint(settings: RunSettings) -> Path | None:
    """The timm weights that a `[timm]` layer starts from."""
    from codebrim_tools.modeling.timm_backbone import get_hub_repository

    if settings.weights is None and is_timm_name(settings.model):
        if not (repository := get_hub_repository(settings.model)):
            raise CodebrimError(f"--model {settings.model}: timm has no pretrained weights; give --weights none")
        return fetch_hub_weights(repository)
    path = Path(settings.weights or "none")
    return path if path.suffix == ".safetensors" and path.is_file() else None


def build_initial_weights(plan: TrainingPlan, classes: tuple[str, ...]) -> tuple[Weights, list[int]]:
    """Weights for every layer, and the layers among them that are pretrained."""
    settings, graph = plan.settings, plan.graph
    initial = initialization.create_random_weights(graph, settings.seed)
    heads = {head.inputs[0] for head in graph.heads}
    checkpoint = None
    if graph.backbone:
        from codebrim_tools.backends.timm_onnx import trace_backbone
        from codebrim_tools.modeling.timm_backbone import create_backbone_weights

        checkpoint = _find_timm_checkpoint(settings)
        initial[0] = create_backbone_weights(graph.backbone, settings.seed, checkpoint)
        trace_backbone(graph.backbone, graph.size)  # a model that inference cannot run is refused before training
    if checkpoint:
        pretrained = {0: initial[0]}
    elif plan.source_model:
        shapes = [
            {index: (conv.kernel_shape[index in heads :], conv.batch_norm) for index, conv in network.convs.items()}
            for network in (graph, plan.source_model.graph)
        ]
        layouts = {network.backbone and network.backbone.layout for network in (graph, plan.source_model.graph)}
        if shapes[0] != shapes[1] or len(layouts) > 1:
            raise CodebrimError(f"{settings.weights}: is another network than {settings.model}; leave --model out")
        pretrained = initialization.transfer_weights(plan.source_model, graph, classes, initial)
    elif settings.weights not in (None, "none"):
        path = Path(settings.weights or "")
        pretrained = initialization.read_partial_weights(path, graph, settings.model)
        if path.with_suffix(".names").is_file() and heads <= pretrained.keys():  # match the classes by name
            pretrained = initialization.transfer_weights(build_model(plan.sections, path), graph, classes, initial)
    elif settings.weights is None and settings.model in ARCHITECTURES:
        pretrained = initialization.fetch_published_weights(settings.model, graph)
    else:
        logger.info("Starting from random weights")
        pretrained = {}
    return initial | pretrained, sorted(pretrained.keys() - heads)
