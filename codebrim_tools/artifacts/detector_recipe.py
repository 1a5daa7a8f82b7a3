"""The detector's training recipe. Each field is also a flag, an API keyword and a key of a configuration file."""

from dataclasses import dataclass, field, fields
from typing import Any

from codebrim_tools.system.errors import CodebrimError, format_flag


def _declare_number(default: float, minimum: float, maximum: float, description: str) -> Any:
    return field(default=default, metadata={"range": (minimum, maximum), "description": description})


def _declare_choice(choices: str, description: str) -> Any:
    """The first of the space-separated `choices` is the default."""
    return field(default=choices.split()[0], metadata={"choices": choices.split(), "description": description})


@dataclass(frozen=True)
class DetectorRecipe:
    """The field names are keys in run.json."""

    optimizer: str = _declare_choice("adamw adam sgd", "the optimizer")
    momentum: float = _declare_number(0.9, 0, 0.99999, "SGD's momentum, or Adam's beta1")
    weight_decay: float = _declare_number(0.05, 0, 1, "of the kernels (0.0005 under adam and sgd)")
    pretrained_lr: float = _declare_number(0.2, 0, 100, "the factor of --lr for pretrained layers")
    freeze_stride: int = _declare_number(4, 0, 32, "freeze the pretrained layers up to this stride")
    average_span: float = _declare_number(0.1, 0, 1, "the fraction of the iterations in the weights' running average")

    schedule: str = _declare_choice("cosine linear step constant", "the decay of the learning rate")
    warmup: float = _declare_number(0.03, 0, 1, "the fraction of the run in which the learning rate rises")
    final_lr: float = _declare_number(0.02, 0, 1, "the factor of --lr at which cosine and linear end")
    start_scale: float = _declare_number(0.5, 0.25, 1, "the factor of --size at the first iteration")
    mild_after: float = _declare_number(0.85, 0, 1, "the fraction of the run after which augmentation is reduced")

    box_weight: float = _declare_number(3.0, 0, 1000, "the weight of the box loss")
    class_weight: float = _declare_number(0.5, 0, 1000, "the weight of the class loss")
    objectness_weight: float = _declare_number(1.0, 0, 1000, "the weight of the objectness loss")
    anchors: str = _declare_choice("fitted stock", "fitted to the training boxes, or upstream's")

    zoom: float = _declare_number(1.4, 1, 4, "the maximum zoom factor, in and out")
    stretch: float = _declare_number(1.15, 1, 4, "the maximum further factor of each axis")
    shift: float = _declare_number(0.05, 0, 0.5, "the maximum shift, as a fraction of the input")
    flip_horizontal: float = _declare_number(0.5, 0, 1, "the probability of a horizontal flip")
    flip_vertical: float = _declare_number(0.5, 0, 1, "the probability of a vertical flip")
    rotate90: float = _declare_number(0.0, 0, 1, "the probability of a rotation by 90 degrees")
    mosaic: float = _declare_number(0.0, 0, 1, "the probability of a mosaic of four images")
    brightness: float = _declare_number(0.15, 0, 1, "the maximum change of brightness")
    contrast: float = _declare_number(0.25, 0, 1, "the maximum change of contrast")
    hue: float = _declare_number(8.0, 0, 180, "the maximum hue shift, in degrees")
    saturation: float = _declare_number(20.0, 0, 255, "the maximum saturation shift, in 8-bit levels")


RecipeValues = dict[str, int | float | str]
RECIPE_FIELDS = {entry.name: entry for entry in fields(DetectorRecipe)}
CFG_OPTIONS = ("momentum", "weight_decay", "warmup", "hue")  # a darknet cfg has a key for each of these


def validate_recipe_values(values: RecipeValues) -> None:
    for name, value in values.items():
        metadata = RECIPE_FIELDS[name].metadata
        if "choices" in metadata:
            if value not in metadata["choices"]:
                raise CodebrimError(f"{format_flag(name)} {value}: choose among {', '.join(metadata['choices'])}")
        elif isinstance(value, str) or not metadata["range"][0] <= value <= metadata["range"][1]:
            raise CodebrimError(
                "{} {}: must be between {:g} and {:g}".format(format_flag(name), value, *metadata["range"])
            )
