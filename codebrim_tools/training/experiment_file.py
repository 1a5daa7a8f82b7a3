"""An experiment file: shared options at the top level, and a table for each variant."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from codebrim_tools.artifacts.classifier_directory import ClassifierOptions
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.storage.files import compute_file_digest
from codebrim_tools.system.errors import MAX_SEED, CodebrimError
from codebrim_tools.training import config_file
from codebrim_tools.training.config_file import READ_KEYS, TASKS, Table, convert_table
from codebrim_tools.training.options import TrainOptions

_Seed = Annotated[int, Meta(ge=0, le=MAX_SEED)]
_DataPath = Annotated[str, Meta(min_length=1)]
_EXPERIMENT_KEYS: dict[str, Any] = {
    "task": Literal["detector", "classifier"],
    "data": _DataPath | Annotated[list[_DataPath], Meta(min_length=1)],
    "seeds": Annotated[int, Meta(ge=1, le=1000)] | Annotated[list[_Seed], Meta(min_length=1)],
    "folds": Annotated[int, Meta(ge=2, le=999)],
    "baseline": str,
    "score": Literal["test", "val"],
    "variants": dict[str, Any],
}
_VERIFIER_KEYS = {"verify": bool, "verifier_minutes": Annotated[float, Meta(ge=0.01, le=1e6)]}
_PUBLISHED_KEY = {"published": Annotated[float, Meta(ge=0, le=100)]}
# The paired test needs every variant to have the same images and seeds.
_SHARED_KEYS = {*_EXPERIMENT_KEYS, *READ_KEYS, "split", "split_seed", "fold", "limit", "seed"}
_CHANGEABLE_KEYS = ("device", "darknet", "keep_checkpoints", "published")  # in a resumed experiment


@dataclass(frozen=True)
class Variant:
    name: str
    options: TrainOptions | ClassifierOptions
    settings: Table  # its keys as written, which a resumed experiment must agree with
    verify: bool
    verifier_minutes: float | None
    published: float | None  # a paper's figure, in percent


@dataclass(frozen=True)
class Experiment:
    task: str
    data: list[Path]  # empty if the file names none
    read: ReadOptions
    variants: list[Variant]
    baseline: str
    seeds: list[int]  # one if there are `folds`
    folds: int | None
    score: str  # the split


def _list_seeds(table: Table, path: Path) -> list[int]:
    for first, second in (("seeds", "folds"), ("seeds", "seed"), ("folds", "split"), ("folds", "fold")):
        if first in table and second in table:
            raise CodebrimError(f"{path}: `{first}` and `{second}` exclude each other; give one")
    seeds = table.get("seeds", [table.get("seed", 0)])
    if isinstance(seeds, list) and len(set(seeds)) < len(seeds):
        raise CodebrimError(f"{path}: `seeds` has a value twice, which would count one run twice; remove it")
    return seeds if isinstance(seeds, list) else list(range(seeds))


def _build_variant(name: str, content: object, shared: Table, key_types: Table, path: Path) -> Variant:
    origin, options_type = f"{path}, variant {name!r}", TASKS[shared["task"]]
    if not isinstance(content, dict) or not name.strip() or not name.isprintable():
        raise CodebrimError(f"{origin}: write each variant as a table [variants.NAME], with a printable name")
    if misplaced := [key for key in content if key in _SHARED_KEYS]:
        raise CodebrimError(f"{origin}: `{misplaced[0]}` is the same for all variants; move it above the first table")
    table = config_file.override_values(shared, convert_table(content, key_types, origin), options_type)
    settings = {key: value for key, value in table.items() if key not in _CHANGEABLE_KEYS}
    values = {key: table[key] for key in config_file.get_key_types(options_type) if key in table}
    if options_type is TrainOptions:
        values = config_file.resolve_file_paths(values, path.parent)
        if values.get("model") != table.get("model"):
            settings["content of the cfg"] = compute_file_digest(Path(values["model"]))
    minutes = table.get("verifier_minutes")
    verify = table.get("verify", minutes is not None)
    return Variant(name, options_type(**values), settings, verify, minutes if verify else None, table.get("published"))


def read_experiment(path: Path) -> Experiment:
    """Keys and types are validated here; the commands validate the options' values."""
    table = config_file.read_toml(path)
    task = convert_table({"task": table.get("task", "detector")}, _EXPERIMENT_KEYS, path)["task"]
    key_types = config_file.get_key_types(TASKS[task]) | _PUBLISHED_KEY | (_VERIFIER_KEYS if task == "detector" else {})
    table = convert_table(table, key_types | READ_KEYS | _EXPERIMENT_KEYS, path)
    seeds, data = _list_seeds(table, path), table.pop("data", [])
    contents, baseline = table.pop("variants", None) or {"default": {}}, table.pop("baseline", None)
    shared = {"task": task, "score": "test"} | {key: value for key, value in table.items() if key != "seeds"}
    variants = [_build_variant(name, content, shared, key_types, path) for name, content in contents.items()]
    if baseline is not None and baseline not in contents:
        raise CodebrimError(f"{path}: the baseline {baseline!r} is no variant; choose among {', '.join(contents)}")
    paths = [path.parent / Path(name).expanduser() for name in ([data] if isinstance(data, str) else data)]
    read = ReadOptions(**{key: table[key] for key in READ_KEYS if key in table})
    return Experiment(
        task, paths, read, variants, baseline or variants[0].name, seeds, table.get("folds"), shared["score"]
    )
