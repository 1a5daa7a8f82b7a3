"""The recipes, patches and partitions of a classifier training."""

from dataclasses import asdict, replace

import numpy as np

from codebrim_tools.artifacts.classifier_directory import ClassifierOptions, ClassifierTrainingRecord
from codebrim_tools.modeling.recipes import RECIPES, Recipe
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.patches import PatchDataset
from codebrim_tools.system.errors import CodebrimError, format_name_list, validate_minimums
from codebrim_tools.training.classifier.patch_store import Partition, PatchStore, move_leaked_rows
from codebrim_tools.training.options import merge_stored_options

_CHOICES = {"optimizer": ("adamw", "adam", "sgd"), "augment": ("none", "turns", "full")}


def resolve_options(options: ClassifierOptions, record: ClassifierTrainingRecord | None) -> ClassifierOptions:
    """`options` with `split_seed` set. A stored training without `split_seed` drew its split with `seed`."""
    if not record:
        return replace(options, split_seed=options.split_seed or 0)
    stored = record.options
    split_seed = (stored.seed or 0) if stored.split_seed is None else stored.split_seed
    return merge_stored_options(options, asdict(replace(stored, split_seed=split_seed)))


def build_recipes(options: ClassifierOptions) -> dict[str, Recipe]:
    validate_minimums(size=(options.size, 32), epochs=(options.epochs, 1), minutes=(options.minutes, 0.01))
    validate_minimums(batch=(options.batch, 4), lr=(options.lr, 1e-9), views=(options.views, 0))
    validate_minimums(folds=(options.folds, 2), limit=(options.limit, 10))
    validate_minimums(seed=(options.seed, 0), split_seed=(options.split_seed, 0))
    if options.folds and options.split:
        raise CodebrimError("--folds and --split exclude each other; give one")
    for name, choices in _CHOICES.items():
        if (value := getattr(options, name)) not in (None, *choices):
            raise CodebrimError(f"--{name} {value}: choose among {', '.join(choices)}")
    recipes = {}
    for name in map(str.strip, (options.recipe or "default").lower().split(",")):
        if name not in RECIPES:
            raise CodebrimError(f"--recipe {name}: choose among {', '.join(RECIPES)}, with commas between")
        overrides: dict = {"epochs": options.epochs, "batch_size": options.batch, "learning_rate": options.lr}
        overrides |= {"optimizer": options.optimizer, "augment": options.augment}
        overrides |= {"backbone": options.model, "crop_size": options.size} if name == "default" else {}
        overrides |= {"view_count": options.views} if RECIPES[name].view_count else {}
        recipes[name] = replace(RECIPES[name], **{key: value for key, value in overrides.items() if value is not None})
    if (options.model or options.size) and "default" not in recipes:
        raise CodebrimError("--model and --size belong to the default recipe; the papers' recipes fix both")
    return recipes


def fill_recipe_defaults(options: ClassifierOptions, recipes: dict[str, Recipe]) -> ClassifierOptions:
    """`options` with the values of its recipe. Several recipes differ in those, so their names stand for them."""
    options = replace(options, recipe=",".join(recipes), seed=options.seed or 0)
    if len(recipes) > 1:
        return options
    (recipe,) = recipes.values()
    if "default" in recipes:
        options = replace(options, model=recipe.backbone, size=recipe.crop_size)
    options = replace(options, epochs=recipe.epochs, batch=recipe.batch_size, lr=recipe.learning_rate)
    return replace(options, optimizer=recipe.optimizer, augment=recipe.augment, views=recipe.view_count)


def drop_unused_classes(data: PatchDataset, path: PathLike) -> PatchDataset:
    """`data` without the classes that no patch has; two or more must remain."""
    used = np.flatnonzero(data.build_label_matrix().any(0)).tolist()
    if len(used) < 2:
        raise CodebrimError(f"{path}: has only the class {data.classes[used[0]]}; a classifier needs two or more")
    patches = [replace(patch, labels=tuple(map(used.index, patch.labels))) for patch in data.patches]
    return replace(data, classes=tuple(data.classes[label] for label in used), patches=patches)


def validate_partitions(store: PatchStore, partitions: list[Partition], path: PathLike) -> None:
    labels = store.data.build_label_matrix()
    for partition in partitions:
        counts = zip(store.data.classes, labels[partition["train"]].sum(0), strict=True)
        if absent := format_name_list([name for name, count in counts if not count]):
            raise CodebrimError(f"{path}: no training patch shows {absent}; add some, or use --classes")
        distinct = move_leaked_rows(store, partition)
        if not len(partition["val"]) or not len(distinct["val"]) + len(distinct["test"]):
            raise CodebrimError(f"{path}: too few distinct images to hold some out; add more")
