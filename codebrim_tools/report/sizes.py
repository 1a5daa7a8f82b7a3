"""Sizes of defects in a unit system, as numbers and as text."""

import math

from codebrim_tools.survey.defects import DefectSize
from codebrim_tools.survey.units import MM_PER_INCH, UnitSystem, convert_quantity

_MIN_LARGE_AREA_MM2 = 1e4  # from which text gives an area in m² or ft²
_LENGTH_UNITS = {"metric": ("mm", 1.0), "us": ("in", MM_PER_INCH), "px": ("px", 1.0)}
# Attribute of `DefectSize`: its heading, and the exponent of its unit.
_MEASURES = {
    "length": ("Length", 1),
    "width": ("Width", 1),
    "width_uncertainty": ("Width uncertainty", 1),
    "median_width": ("Median width", 1),
    "extent": ("Extent", 1),
    "area": ("Area", 2),
}


def format_number(value: float) -> str:
    """With three significant digits, or all digits of its integer part."""
    decimals = min(max(2 - math.floor(math.log10(abs(value))), 0), 4) if value else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def format_length(length_mm: float, units: UnitSystem) -> str:
    unit, factor = _LENGTH_UNITS[units]
    return f"{length_mm / factor:g} {unit}"


def format_size(size: DefectSize, units: UnitSystem) -> str:
    unit, factor = _LENGTH_UNITS["px" if size.unit == "px" else units]
    texts = []
    for name in ("length", "width", "extent", "area"):
        if (value := getattr(size, name)) is not None and not (name == "extent" and size.length is not None):
            exponent = _MEASURES[name][1]
            if name == "area" and size.unit == "mm" and value >= _MIN_LARGE_AREA_MM2:
                value, factor, unit = convert_quantity(value / 1e6, "m²", units), 1, "ft" if units == "us" else "m"
            text = f"{name} {format_number(value / factor**exponent)}"
            if name == "width" and size.width_uncertainty:
                text += f" ± {format_number(float(f'{size.width_uncertainty / factor:.2g}'))}"
            texts.append(f"{text} {unit}{'²' * (exponent - 1)}".replace(" ", "\u00a0"))
    is_untraced_crack = bool(texts) and size.area is None and size.width is None
    return ", ".join(texts) + " (box)" * bool(texts and size.is_from_box) + ", width not measured" * is_untraced_crack


def list_size_headings(units: UnitSystem) -> list[str]:
    """Pixels have separate columns, so that the sum of a column never mixes units."""
    return [
        f"{heading} ({unit}{'²' * (exponent - 1)})"
        for unit in (_LENGTH_UNITS[units][0], "px")
        for heading, exponent in _MEASURES.values()
    ]


def convert_size(size: DefectSize | None, units: UnitSystem) -> list[float | None]:
    """The values for `list_size_headings`."""
    empty: list[float | None] = [None] * len(_MEASURES)
    if size is None:
        return empty * 2
    factor = _LENGTH_UNITS["px" if size.unit == "px" else units][1]
    values = [None if size.width is None and name == "width_uncertainty" else getattr(size, name) for name in _MEASURES]
    converted = [
        None if value is None else float(value) / factor**exponent
        for value, (_, exponent) in zip(values, _MEASURES.values(), strict=True)
    ]
    return empty + converted if size.unit == "px" else converted + empty
