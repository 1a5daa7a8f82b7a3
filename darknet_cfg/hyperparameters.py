"""The training keys of a cfg, with the meanings and defaults that darknet gives them."""

import math
from dataclasses import dataclass

from codebrim_tools.darknet_cfg.graph import GRAPH_KEYS, Graph
from codebrim_tools.darknet_cfg.schedule import POLICY_KEYS, LearningRateSchedule, read_schedule
from codebrim_tools.darknet_cfg.text import Section

_NET_KEYS = (
    "width height channels letter_box batch subdivisions max_batches learning_rate decay adam policy burn_in power "
    "flip hue saturation exposure mosaic mixup blur gaussian_noise resize_step"
)
_LAST_YOLO_KEYS = ("jitter", "resize", "random")  # darknet reads these from the last [yolo] section only
_UPDATE_KEYS = ("learning_rate", "dont_update", "burnin_update")
_MOSAIC_MIXUP_VALUES = (3, 4)  # darknet stores mosaic=1 as mixup=3, and accepts that spelling too


@dataclass(frozen=True)
class Augmentation:
    flip: bool  # horizontal
    hue: float  # maximum shift, as a fraction of the hue circle
    saturation: float  # maximum factor, or its reciprocal
    exposure: float  # likewise
    jitter: float  # maximum displacement of each crop edge, as a fraction of the image size
    resize: float  # maximum zoom factor; below 1 it only zooms out
    mosaic: bool
    mixup: bool
    blur: int  # 1 blurs the background; a larger value is also a kernel size for the full image
    gaussian_noise: int  # standard deviation, in 8-bit levels


@dataclass(frozen=True)
class LayerUpdate:
    lr_multiplier: float | None = None  # None if the layer has no `learning_rate`
    first_iteration: float = 0  # of the schedule; the layer's parameters are constant before it


@dataclass(frozen=True)
class Hyperparameters:
    schedule: LearningRateSchedule
    augmentation: Augmentation
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    subdivisions: int
    max_input_scale: float  # `random`; 1 keeps the input size constant
    resize_step: int
    layer_updates: dict[int, LayerUpdate]  # by layer index


def _read_augmentation(net: Section, last_yolo: Section) -> Augmentation:
    mosaic = bool(net.get_int("mosaic", 0)) or net.get_int("mixup", 0) in _MOSAIC_MIXUP_VALUES
    return Augmentation(
        flip=bool(net.get_int("flip", 1)),
        hue=net.get_float("hue", 0, minimum=0, maximum=1),
        saturation=net.get_float("saturation", 1, minimum=0.01),
        exposure=net.get_float("exposure", 1, minimum=0.01),
        jitter=last_yolo.get_float("jitter", 0.2, minimum=0, maximum=1),
        resize=last_yolo.get_float("resize", 1, minimum=0.01),
        mosaic=mosaic,
        mixup=not mosaic and net.get_int("mixup", 0) == 1,
        blur=net.get_int("blur", 0),
        gaussian_noise=min(net.get_int("gaussian_noise", 0), 127),
    )


def _read_layer_updates(sections: list[Section], burn_in: int) -> dict[int, LayerUpdate]:
    updates, first_backward_iteration = {}, 0.0
    for index, section in reversed(list(enumerate(sections[1:]))):
        # `stopbackward` applies to this layer and all before it; 1 means permanently.
        stopbackward = section.get_int("stopbackward", 0)
        first_backward_iteration = max(first_backward_iteration, math.inf if stopbackward == 1 else stopbackward)
        dont_update = section.get_int("dont_update", 0)
        first_update_iteration = max(dont_update and dont_update + 1, section.get_int("burnin_update", 0) * burn_in)
        updates[index] = LayerUpdate(
            section.get_float("learning_rate", 1, minimum=0) if "learning_rate" in section.options else None,
            max(first_backward_iteration, first_update_iteration),
        )
    return updates


def _get_last_yolo(sections: list[Section]) -> Section:
    return next(section for section in reversed(sections) if section.kind == "yolo")


def read_hyperparameters(sections: list[Section], graph: Graph) -> Hyperparameters:
    """Raises a `CodebrimError` that names the line of an invalid value."""
    net, last_yolo, schedule = sections[0], _get_last_yolo(sections), read_schedule(sections[0])
    if net.get_int("adam", 0):
        betas = net.get_float("B1", 0.9, 0, 0.99999), net.get_float("B2", 0.999, 0, 0.99999)
        epsilon = net.get_float("eps", 1e-6, minimum=0)
    else:
        betas, epsilon = (net.get_float("momentum", 0.9, 0, 0.99999), 0.99), 1e-8
    random_scale, resize_step = last_yolo.get_float("random", 0, 0, 10), net.get_int("resize_step", 32, 1)
    max_stride = graph.size[0] // min(layer.shape[2] for layer in graph.layers)
    if random_scale and resize_step % max_stride:
        message = f"with `random`, set `resize_step` to a multiple of the stride {max_stride}"
        raise net.make_error(message, "resize_step")
    return Hyperparameters(
        schedule=schedule,
        augmentation=_read_augmentation(net, last_yolo),
        betas=betas,
        epsilon=epsilon,
        weight_decay=net.get_float("decay", 0.0001, minimum=0),
        subdivisions=net.get_int("subdivisions", 1, 1),
        max_input_scale={0: 1, 1: 1.4}.get(random_scale, random_scale),  # type: ignore[call-overload]
        resize_step=resize_step,
        layer_updates=_read_layer_updates(sections, schedule.burn_in),
    )


def list_unapplied_keys(sections: list[Section], frozen_layer_count: int) -> list[str]:
    """Each distinct `[section] key=value` that affects neither the graph nor `read_hyperparameters`."""
    net, last_yolo = sections[0], _get_last_yolo(sections)
    net_keys = [*_NET_KEYS.split(), *POLICY_KEYS[read_schedule(net).policy]]
    net_keys += ["B1", "B2", "eps"] if net.get_int("adam", 0) else ["momentum"]
    if net.get_int("mixup", 0) not in (0, *_MOSAIC_MIXUP_VALUES) and not _read_augmentation(net, last_yolo).mixup:
        net_keys.remove("mixup")
    unapplied = [f"[net] {key}={value}" for key, value in net.options.items() if key not in net_keys]
    for index, section in enumerate(sections[1:]):
        applied_keys = [*GRAPH_KEYS[section.kind], "stopbackward"]
        applied_keys += _UPDATE_KEYS if index >= frozen_layer_count else ()
        applied_keys += [key for key in _LAST_YOLO_KEYS if section.options.get(key) == last_yolo.options.get(key)]
        keys = [key for key in section.options if key not in applied_keys]
        unapplied += [f"[{section.kind}] {key}={section.options[key]}" for key in keys]
    return list(dict.fromkeys(unapplied))
