"""Networks are stored as safetensors, with all that is needed to use them as JSON metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from codebrim_tools.storage.files import compute_file_digest, decode_json, validate_format_version, write_file
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError

T = TypeVar("T")

GRAPH_TENSOR = "onnx"  # the tensor whose bytes are an ONNX graph, less the weights that the other tensors hold
METADATA_KEY = "codebrim"


def make_damaged_model_error(path: Path, error: Exception) -> CodebrimError:
    return CodebrimError(f"{path}: damaged, or no model of this toolkit ({str(error)[:80]}); train it again")


@contextmanager
def _open_model_file(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise make_damaged_model_error(path, error) from error


def write_model_file(path: Path, metadata: msgspec.Struct, tensors: dict[str, Array]) -> None:
    write_file(path, safetensors.numpy.save(tensors, {METADATA_KEY: msgspec.json.encode(metadata).decode()}))


def read_metadata(path: Path, metadata_type: type[T], latest_version: int = 1) -> T:
    with _open_model_file(path) as file:
        content = decode_json(file.metadata()[METADATA_KEY])
        validate_format_version(path, content["format"], latest_version)
        return msgspec.convert(content, metadata_type)


def read_tensors(path: Path, prefix: str = "") -> dict[str, Array]:
    """The tensors whose names start with `prefix`, which is removed."""
    with _open_model_file(path) as file:
        return {name.removeprefix(prefix): file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118


@dataclass(frozen=True)
class ModelFile(Generic[T]):
    """A stored network whose tensors are not yet read. A subclass names the type and version of its metadata."""

    metadata_type: ClassVar[Any]
    latest_version: ClassVar[int] = 1

    path: Path
    metadata: T

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, read_metadata(path, cls.metadata_type, cls.latest_version))

    @cached_property
    def digest(self) -> str:
        return compute_file_digest(self.path)
