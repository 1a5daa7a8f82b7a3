"""Units of lengths and element quantities, and their conversion between the metric and the US system."""

import re
from typing import Literal, NamedTuple

from codebrim_tools.storage.tables import normalize_key

UnitSystem = Literal["metric", "us"]
Dimension = Literal["area", "length", "each"]
MM_PER_INCH = 25.4
_MM_PER_FOOT = 12 * MM_PER_INCH


MM_PER_LENGTH_UNIT = {"mm": 1.0, "m": 1000.0, "in": MM_PER_INCH, "ft": _MM_PER_FOOT}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_US_LENGTH = re.compile(
    rf"""(?:({_NUMBER})\s*(?:ft\.?|foot|feet|['\u2019\u2032])(?:[\s-]*(?=[\d.]))?)?"""
    rf"""(?:(?=\.?\d)({_NUMBER})??(?:(?:(?<!\d)|[\s-]+)(?<!\.)(\d+)/([1-9]\d*))?"""
    r"""\s*(?:in\.?|inch|inches|["\u201d\u2033]))?""",
    re.IGNORECASE,
)


class Unit(NamedTuple):
    dimension: Dimension
    system: UnitSystem | None
    factor: float  # to mm² or mm
    aliases: str


UNITS = {
    "m²": Unit("area", "metric", 1e6, "sqm sm squaremeter squaremeters squaremetre squaremetres qm м2"),
    "ft²": Unit("area", "us", _MM_PER_FOOT**2, "sf sqft sft squarefoot squarefeet"),
    "m": Unit("length", "metric", 1e3, "lm meter meters metre metres м"),
    "ft": Unit("length", "us", _MM_PER_FOOT, "lf lft linft linearfeet foot feet"),
    "each": Unit("each", None, 1, "ea no nr pc pcs count"),
}


def parse_us_length(text: str, unit: str) -> float | None:
    """A length such as `6in`, `2.5 ft` or `3'-6 1/2"`, in `unit` of `MM_PER_LENGTH_UNIT`; None for other text."""
    if not (match := _US_LENGTH.fullmatch(text.strip())) or not match[0]:
        return None
    feet, inches, numerator, denominator = map(float, match.groups("0"))
    return convert_length(12 * feet + inches + numerator / (denominator or 1), "in", unit)


def convert_length(length: float, source_unit: str, unit: str) -> float:
    """Rounded to 15 digits, so that 6 inches equal 152.4 mm."""
    return float(f"{length * MM_PER_LENGTH_UNIT[source_unit] / MM_PER_LENGTH_UNIT[unit]:.15g}")


def find_unit(text: str) -> str | None:
    """The key of `UNITS` that `text` denotes."""
    key = normalize_key(text)
    return next((name for name, unit in UNITS.items() if key in (normalize_key(name), *unit.aliases.split())), None)


def get_system_unit(unit: str, system: UnitSystem) -> str:
    """The unit of `system` that has the dimension of `unit`."""
    dimension = UNITS[unit].dimension
    return next(
        name for name, other in UNITS.items() if other.dimension == dimension and other.system in (system, None)
    )


def convert_quantity(quantity: float | None, unit: str, system: UnitSystem) -> float | None:
    """`quantity`, which is in `unit`, in `get_system_unit(unit, system)`."""
    return None if quantity is None else quantity * (UNITS[unit].factor / UNITS[get_system_unit(unit, system)].factor)
