"""Which options of the recipe apply to a run, and their resolved values."""

from dataclasses import asdict

from codebrim_tools.artifacts.detector_recipe import CFG_OPTIONS, DetectorRecipe, RecipeValues
from codebrim_tools.darknet_cfg.text import Section
from codebrim_tools.system.errors import CodebrimError, format_flag

# A user's cfg has no key for these, so the built-in engine takes them from the recipe.
_ENGINE_OPTIONS = ["optimizer", "pretrained_lr", "freeze_stride", "average_span"]
_ENGINE_OPTIONS += ["box_weight", "class_weight", "objectness_weight"]
_COUPLED_WEIGHT_DECAY = 0.0005  # AdamW's default would swamp the gradients of Adam and SGD


def resolve_recipe(requested: RecipeValues, is_darknet: bool, is_user_cfg: bool, has_new_heads: bool) -> RecipeValues:
    """The value of every option that applies. Where a cfg drives the training, CFG_OPTIONS default to its keys."""
    defaults: RecipeValues = asdict(DetectorRecipe())
    if requested.get("optimizer", "adamw") != "adamw":
        defaults["weight_decay"] = _COUPLED_WEIGHT_DECAY
    if is_user_cfg or not has_new_heads:
        if "anchors" in requested:
            raise CodebrimError("--anchors: a cfg file and a fine-tuned model keep their own anchors; omit it")
        del defaults["anchors"]
    if is_darknet or is_user_cfg:
        applied = ["anchors", *([] if is_darknet else _ENGINE_OPTIONS)]
        defaults = {name: value for name, value in defaults.items() if name in applied}
        if flags := [format_flag(name) for name in requested if name not in (*applied, *CFG_OPTIONS)]:
            raise CodebrimError(
                f"{', '.join(flags)}: a cfg file sets its own schedule and augmentation; omit that, and edit the cfg"
            )
    return defaults | {name: type(getattr(DetectorRecipe, name))(value) for name, value in requested.items()}


def override_cfg_keys(net: Section, values: RecipeValues, iterations: int) -> None:
    """Write those of `values` that are CFG_OPTIONS into the [net] section of a run of `iterations`."""
    numbers = {name: float(values[name]) for name in CFG_OPTIONS if name in values}
    if "momentum" in numbers:
        net.set_options(**{"B1" if net.get_int("adam", 0) else "momentum": numbers["momentum"]})
    if "weight_decay" in numbers:
        net.set_options(decay=numbers["weight_decay"])
    if "warmup" in numbers:
        net.set_options(burn_in=round(numbers["warmup"] * iterations))
    if "hue" in numbers:
        net.set_options(hue=numbers["hue"] / 360)
