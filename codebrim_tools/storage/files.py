"""Atomic file writes, digests and versioned JSON records."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from codebrim_tools.storage.output_directory import format_output_path, make_partial_path
from codebrim_tools.system.errors import CodebrimError

PathLike = str | os.PathLike[str]
T = TypeVar("T")


def write_file(path: PathLike, content: str | bytes) -> None:
    """Write, then rename: a reader, or a process after a kill, sees the old file or the new one."""
    path = Path(path)
    partial_path = make_partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.write_bytes(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
        partial_path.replace(path)
    except OSError as error:
        raise CodebrimError(f"{format_output_path(path)}: cannot be written: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def format_json(value: object) -> str:
    """Indented JSON, with NaN as null."""
    encoded = msgspec.json.encode(value, enc_hook=lambda array: array.tolist())
    return msgspec.json.format(encoded, indent=1).decode() + "\n"


def validate_format_version(path: PathLike, version: object, latest_version: int = 1) -> None:
    """Raise CodebrimError unless the `version` that is stored in `path` is in 1..`latest_version`."""
    if version not in range(1, latest_version + 1):
        raise CodebrimError(f"{path}: format {version} is unknown; upgrade codebrim-tools")


def decode_json(data: bytes | str, value_type: Any = Any) -> Any:
    """`msgspec.json.decode`, which raises its `DecodeError` for too deep a nesting as well."""
    try:
        return msgspec.json.decode(data, type=value_type)
    except RecursionError as error:
        raise msgspec.DecodeError("JSON is nested too deeply") from error


def read_record(path: Path, record_type: type[T], latest_version: int = 1) -> T:
    """Decode the JSON file `path` as `record_type`. Its key `format` may not exceed `latest_version`."""
    try:
        content = decode_json(path.read_text("utf-8-sig"), dict)
        validate_format_version(path, content.get("format"), latest_version)
        return msgspec.convert(content, record_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CodebrimError(f"{path}: damaged ({error}); restore it from a copy") from error
