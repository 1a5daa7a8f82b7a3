"""Short `repr`s for results that hold whole datasets."""

from collections.abc import Sized
from dataclasses import fields
from pathlib import PurePath
from typing import Any

_MAX_VALUE_LENGTH = 80


def _summarize_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, PurePath | str):
        return repr(str(value))
    if getattr(value, "shape", None):
        return f"<array {value.shape}>"
    if isinstance(value, Sized) and len(value) > _MAX_VALUE_LENGTH // 4:
        return f"<{len(value)} items>"
    if len(text := repr(value)) <= _MAX_VALUE_LENGTH:
        return text
    return f"<{len(value)} items>" if isinstance(value, Sized) else f"<{type(value).__name__}>"


def format_summary(instance: object, **values: object) -> str:
    """The class name of `instance` with `values`, of which a large one is reduced to its size or type."""
    items = ", ".join(f"{name}={_summarize_value(value)}" for name, value in values.items())
    return f"{type(instance).__name__}({items})"


def summarize_fields(instance: Any) -> str:
    """A `__repr__` for a dataclass or a `msgspec.Struct`."""
    names = getattr(instance, "__struct_fields__", None) or [entry.name for entry in fields(instance)]
    return format_summary(instance, **{name: getattr(instance, name) for name in names if not name.startswith("_")})
