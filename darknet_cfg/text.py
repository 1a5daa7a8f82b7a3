"""The text of a .cfg file: sections of `key=value` lines."""

import math
import re
from dataclasses import dataclass, field

from codebrim_tools.system.errors import MAX_BATCH_SIZE, MAX_NETWORK_SIZE, CodebrimError

_MAX_SECTION_COUNT = 10_000
_INTEGER_MAXIMUMS = {
    **dict.fromkeys(("width", "height", "size", "stride", "padding", "resize_step"), MAX_NETWORK_SIZE),
    **dict.fromkeys(("batch", "subdivisions"), MAX_BATCH_SIZE),
}


@dataclass
class Section:
    kind: str
    options: dict[str, str] = field(default_factory=dict)
    origin: str = "cfg"  # the file, for messages
    lines: dict[str, int] = field(default_factory=dict)  # of each key; the heading's is under ""

    def set_options(self, **options: object) -> "Section":
        for key, value in options.items():
            self.options[key] = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return self

    def make_error(self, problem: str, key: str = "") -> CodebrimError:
        line = self.lines.get(key) or self.lines.get("")
        return CodebrimError(f"{self.origin}{f', line {line}' if line else ''}: {problem}")

    def get_numbers(self, key: str, default: list[float] | None = None) -> list[float]:
        if key not in self.options:
            if default is None:
                raise self.make_error(f"[{self.kind}] needs `{key}`")
            return default
        try:
            values = [float(value) for value in self.options[key].rstrip(",").split(",")]
        except ValueError:
            values = []
        if not values or not all(abs(value) < 1e12 for value in values):
            raise self.make_error(f"`{key}={self.options[key]}` is not a number", key)
        return values

    def get_number(self, key: str, default: float | None = None) -> float:
        values = self.get_numbers(key, None if default is None else [default])
        if len(values) > 1:
            raise self.make_error(f"`{key}={self.options[key]}` must be one number, with a decimal point", key)
        return values[0]

    def get_float(self, key: str, default: float, minimum: float, maximum: float = math.inf) -> float:
        value = self.get_number(key, default)
        if not minimum <= value <= maximum:
            limits = f"at least {minimum:g}" if maximum == math.inf else f"between {minimum:g} and {maximum:g}"
            raise self.make_error(f"`{key}={value:g}` must be {limits}", key)
        return value

    def get_int(self, key: str, default: int | None = None, minimum: int = 0) -> int:
        value = int(self.get_number(key, default))
        if value < minimum:
            raise self.make_error(f"`{key}` must be at least {minimum}", key)
        if value > (maximum := _INTEGER_MAXIMUMS.get(key, math.inf)):
            raise self.make_error(f"`{key}={value}` exceeds the limit; give at most {maximum}", key)
        return value


def parse_options(text: str) -> dict[str, str]:
    """Space-separated `key=value` pairs."""
    return dict(pair.split("=") for pair in text.split())


def parse_cfg(text: str, origin: str = "cfg") -> list[Section]:
    """Read as darknet does: whitespace is ignored, and the first of two equal keys wins."""
    sections: list[Section] = []
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = re.sub(r"\s+|[#;].*", "", raw_line)
        if not line:
            continue
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1], {}, origin, {"": line_number}))
            if len(sections) > _MAX_SECTION_COUNT:
                raise sections[-1].make_error(f"more than the limit of {_MAX_SECTION_COUNT:,} sections")
        elif not equals or not sections:
            raise CodebrimError(f"{origin}, line {line_number}: neither a [section] nor key=value; not a darknet cfg?")
        elif key not in sections[-1].options:
            sections[-1].options[key] = value
            sections[-1].lines[key] = line_number
    if not sections or sections[0].kind not in ("net", "network"):
        raise CodebrimError(f"{origin}: a darknet cfg starts with [net]")
    return sections


def format_cfg(sections: list[Section]) -> str:
    return "\n".join(
        f"[{section.kind}]\n" + "".join(f"{key}={value}\n" for key, value in section.options.items())
        for section in sections
    )
