"""Options as TOML files and as keywords. The keys are the fields of the options' dataclasses."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec

from codebrim_tools.artifacts.classifier_directory import ClassifierOptions
from codebrim_tools.artifacts.segmenter_model import STARTER
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.system.errors import CodebrimError, suggest_name
from codebrim_tools.training.options import TrainOptions

Options = TypeVar("Options", TrainOptions, ClassifierOptions)
Table = dict[str, Any]

CONFIG_FILE = "config.toml"
READ_KEYS = get_type_hints(ReadOptions)
TASKS: dict[str, Any] = {"detector": TrainOptions, "classifier": ClassifierOptions}
_ALTERNATIVES: dict[type, list[set[str]]] = {
    TrainOptions: [{"iterations", "epochs", "minutes"}, {"split", "fold"}],
    ClassifierOptions: [{"split", "folds"}],
}


def get_key_types(options_type: type) -> Table:
    hints = get_type_hints(options_type)
    return {entry.name: hints[entry.name] for entry in fields(options_type)}


def read_toml(path: Path) -> Table:
    if not path.is_file():
        raise CodebrimError(f"{path}: no such file; give a TOML file")
    try:
        return tomllib.loads(FileRef.from_path(path).read_text())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CodebrimError(f"{path}: not valid TOML ({error}); correct it") from error


def validate_keys(table: Mapping[str, object], known_keys: Collection[str], origin: object) -> None:
    for key in table:
        if key not in known_keys:
            raise CodebrimError(f"{origin}: unknown key `{key}`; did you mean `{suggest_name(key, known_keys)}`?")


def convert_table(table: Table, key_types: Mapping[str, Any], origin: object) -> Table:
    """`table` with each value as the type of its key. `origin` names the table in error messages."""
    validate_keys(table, key_types, origin)
    converted = {}
    for key, value in table.items():
        try:
            converted[key] = msgspec.convert(value, key_types[key])
        except msgspec.ValidationError as error:
            cause = str(error).replace(" | null", "")
            raise CodebrimError(f"{origin}: `{key}`: {cause[0].lower()}{cause[1:]}; correct its value") from error
    return converted


def resolve_file_paths(table: Table, directory: Path) -> Table:
    """Make the paths of a detector's options relative to `directory`, which holds their file."""
    resolved = dict(table)
    if "model" in table and (directory / table["model"]).is_file():
        resolved["model"] = str(directory / table["model"])
    if table.get("weights") not in (None, "none", STARTER):
        resolved["weights"] = str(directory / Path(table["weights"]).expanduser())
    if "darknet" in table and Path(table["darknet"]).name != table["darknet"]:  # a bare name is looked up on PATH
        resolved["darknet"] = str(directory / Path(table["darknet"]).expanduser())
    return resolved


def get_given_values(options: Any) -> Table:
    """The fields of the dataclass `options` that differ from their default."""
    values = {entry.name: (getattr(options, entry.name), entry.default) for entry in fields(options)}
    return {name: value for name, (value, default) in values.items() if value is not default}


def override_values(base: Table, values: Table, options_type: type) -> Table:
    """`base` with `values`. An option also replaces its alternatives, as `epochs` does `iterations`."""
    replaced = {name for group in _ALTERNATIVES[options_type] if group & values.keys() for name in group}
    return {name: value for name, value in base.items() if name not in replaced} | values


def build_options(
    options_type: type[Options],
    config: PathLike | None,
    options: Options | None,
    keywords: Table,
    read: ReadOptions | None,
) -> tuple[Options, ReadOptions | None]:
    """Merge the file `config`, `options` and `keywords`, each overriding the previous one."""
    key_types = get_key_types(options_type)
    table: Table = {}
    validate_keys(keywords, key_types, "the keyword arguments")
    if config:
        table = read_toml(Path(config))
        if TASKS.get(str(task := table.pop("task", "")), options_type) is not options_type:
            raise CodebrimError(f"{config}: is the configuration of a {task}; give it to that training command")
        table = convert_table(table, key_types | READ_KEYS, config)
        read_values = {key: table.pop(key) for key in READ_KEYS if key in table}
        read = ReadOptions(**read_values | get_given_values(read or ReadOptions()))
        table = resolve_file_paths(table, Path(config).parent) if options_type is TrainOptions else table
    given_keywords = {name: value for name, value in keywords.items() if value is not None}
    for values in (get_given_values(options or options_type()), given_keywords):
        table = override_values(table, values, options_type)
    return options_type(**table), read


def write_config(directory: Path, options: TrainOptions | ClassifierOptions, read: ReadOptions | None) -> None:
    """Write the file from which `--config` repeats the training in `directory`."""
    task = next(name for name, options_type in TASKS.items() if isinstance(options, options_type))
    table = {"task": task} | get_given_values(read or ReadOptions()) | asdict(options)
    comment = "# The resolved configuration. Repeat the training with: DATA --out NEW --config THIS_FILE\n"
    if options.minutes:
        comment += "# With `minutes` the schedule follows the clock, so a repetition gives other weights.\n"
    content = msgspec.toml.encode(
        {name: value for name, value in table.items() if value is not None}, enc_hook=lambda number: number.item()
    )  # numpy's
    write_file(directory / CONFIG_FILE, comment.encode() + content)
