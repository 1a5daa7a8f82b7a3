"""The settings of a survey's condition report. Files are copied into the store, so the survey stays portable."""

from pathlib import Path
from typing import get_args

from msgspec import Struct, convert
from msgspec.structs import replace

from codebrim_tools.storage.files import PathLike
from codebrim_tools.survey.conditions import ConditionLimits, read_limits
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.survey.units import UnitSystem
from codebrim_tools.system.errors import CodebrimError


class ReportSettings(Struct, frozen=True):
    firm: str = ""
    units: UnitSystem = "metric"
    limits: ConditionLimits | None = None  # None: those that ship in the package


def read_report_settings(store: SurveyStore) -> ReportSettings:
    return convert(store.get_setting("report", {}), ReportSettings)


def update_report_settings(
    store: SurveyStore, firm: str | None = None, units: str | None = None, limits: PathLike | None = None
) -> None:
    """None keeps a setting, and an empty string restores its default."""
    settings = read_report_settings(store)
    if units and units not in get_args(UnitSystem):
        raise CodebrimError(f"--units {units}: is unknown; use metric or us")
    if units is not None:
        settings = replace(settings, units=units or "metric")
    if firm is not None:
        settings = replace(settings, firm=firm)
    if limits is not None:
        settings = replace(settings, limits=read_limits(Path(limits)) if limits else None)
    store.set_setting("report", settings)


def extract_attachment(store: SurveyStore, name: str, directory: Path) -> Path | None:
    if (content := store.get_attachment(name)) is None:
        return None
    (directory / name).write_bytes(content)
    return directory / name
