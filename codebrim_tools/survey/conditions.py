"""Condition states, suggested from a defect's class, size and material."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from codebrim_tools.storage.files import validate_format_version
from codebrim_tools.storage.tables import normalize_key
from codebrim_tools.structures.class_names import normalize_class_name
from codebrim_tools.survey.defects import Defect, DefectSize
from codebrim_tools.survey.units import parse_us_length
from codebrim_tools.system.errors import CodebrimError

DEFAULT_LIMITS_PATH = Path(__file__).with_name("condition_limits.toml")
_Millimeters = Annotated[float, Meta(gt=0, le=1e6)]


class ConditionRule(Struct, frozen=True, forbid_unknown_fields=True):
    code: str
    name: str
    classes: tuple[str, ...]
    materials: tuple[str, ...] = ()  # empty for all
    min_state: Literal[1, 2, 3] = 1
    measure: Literal["width", "extent"] | None = None
    state_2_from_mm: _Millimeters | None = None
    state_3_above_mm: _Millimeters | None = None
    not_visible: str = ""  # what may raise the state, and an image does not show

    def __post_init__(self) -> None:
        thresholds = [value for value in (self.state_2_from_mm, self.state_3_above_mm) if value]
        if bool(thresholds) != bool(self.measure):
            raise ValueError("measure needs state_2_from_mm or state_3_above_mm, and they need measure")
        if thresholds != sorted(thresholds):
            raise ValueError("state_2_from_mm exceeds state_3_above_mm")

    def get_state(self, size_mm: float) -> int:
        if self.state_3_above_mm and size_mm > self.state_3_above_mm:
            return 3
        return max(self.min_state, 2 if self.state_2_from_mm and size_mm >= self.state_2_from_mm else 1)


class ConditionLimits(Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    source: str
    crack_strip_width_mm: _Millimeters
    min_length_mm: _Millimeters
    materials: dict[str, tuple[str, ...]]
    rules: tuple[ConditionRule, ...]

    def __post_init__(self) -> None:
        if unknown := {name for rule in self.rules for name in rule.materials} - set(self.materials):
            raise ValueError(f"the material {min(unknown)!r} of a rule is not in [materials]")

    def find_material(self, text: str) -> str | None:
        key = normalize_key(text)
        return next((name for name, other in self.materials.items() if key in map(normalize_key, (name, *other))), None)

    def find_rule(self, label: str, material: str | None) -> ConditionRule | None:
        """The first rule for the class `label` and for `material`, which is a key of `materials` or None."""
        key = normalize_class_name(label)
        rules = (rule for rule in self.rules if not rule.materials or material in rule.materials)
        return next((rule for rule in rules if key in map(normalize_class_name, rule.classes)), None)


@dataclass(frozen=True)
class Suggestion:
    state: int | None
    codes: tuple[str, ...] = ()
    possible_states: tuple[int, int] | None = None  # lowest and highest, if the uncertainty includes a limit
    remarks: tuple[str, ...] = ()  # why there is no state, or why it is a lower bound


def _convert_us_lengths(value: object, key: str = "") -> object:
    """`value` with text such as "0.012 in" under each `_mm` key as a number of millimeters."""
    if isinstance(value, dict):
        return {name: _convert_us_lengths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_us_lengths, value))
    return (isinstance(value, str) and key.endswith("_mm") and parse_us_length(value, "mm")) or value


def read_limits(path: Path | None = None) -> ConditionLimits:
    """The limits in the TOML file `path`; by default, those that ship in the package."""
    path = path or DEFAULT_LIMITS_PATH
    try:
        document = _convert_us_lengths(msgspec.toml.decode(path.read_text("utf-8-sig")))
        limits = msgspec.convert(document, ConditionLimits)
    except OSError as error:
        raise CodebrimError(f"{path}: cannot be read: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CodebrimError(f"{path}: {error}; compare it with {DEFAULT_LIMITS_PATH}") from error
    validate_format_version(path, limits.format)
    return limits


def _apply_rule(rule: ConditionRule, size: DefectSize) -> tuple[list[int], str]:
    """The states at the lower bound, the value and the upper bound of `size`, or none; and a remark."""
    remark = f"{rule.not_visible} not assessed" if rule.not_visible else ""
    if rule.measure is None:
        return [rule.min_state] * 3, remark
    is_width = rule.measure == "width"
    value, uncertainty = (size.width, size.width_uncertainty) if is_width else (size.extent, size.extent_uncertainty)
    if size.unit == "mm" and value is not None:
        return [rule.get_state(value + sign * uncertainty) for sign in (-1, 0, 1)], remark
    cause = "no scale" if size.unit == "px" else f"{rule.measure} not measured"
    return [rule.min_state] * 3 if rule.min_state > 1 else [], cause


def suggest_state(defect: Defect, material: str | None, limits: ConditionLimits) -> Suggestion:
    """The worst state among the labels of `defect`. `material` is None for a defect without an element."""
    known_material = limits.find_material(material) if material else None
    if material and not known_material:
        return Suggestion(None, remarks=(f"no limits for the material {material}",))
    codes, remarks, label_states = [], [], []
    for label in defect.labels:
        if rule := limits.find_rule(label, known_material):
            states, remark = _apply_rule(rule, defect.size)
            codes.append(rule.code)
        else:
            states, remark = [], f"no limits for {label}" + ("" if material else " without an element")
        label_states.append(states)
        remarks.append(remark)
    unique_codes, unique_remarks = (tuple(dict.fromkeys(filter(None, values))) for values in (codes, remarks))
    if not any(label_states):
        return Suggestion(None, unique_codes, None, unique_remarks)
    lowest, state, highest = map(max, zip(*filter(None, label_states), strict=True))
    if state == 1 and not all(label_states):
        return Suggestion(None, unique_codes, None, unique_remarks)
    return Suggestion(state, unique_codes, (lowest, highest) if lowest < highest else None, unique_remarks)
