"""An experiment's directory. `experiment.json` is its record; the tables follow from it."""

import re
from pathlib import Path
from typing import Any

import msgspec

from codebrim_tools.storage.files import compute_digest

RECORD_FILE = "experiment.json"


class Trial(msgspec.Struct, frozen=True):
    """One variant's finished training with one seed or fold. Scores are in 0..1."""

    variant: str
    repeat: str  # `seed-0` or `fold-1`, which is also its directory's name
    split: str  # that was scored
    images_digest: str  # of the scored images
    score: float  # mAP or accuracy
    details: dict[str, float | None]  # other metrics, by their heading


class ExperimentRecord(msgspec.Struct, kw_only=True):
    format: int = 1
    data_digest: str
    settings: dict[str, dict[str, Any]] = {}  # by variant, what a resumed experiment must agree with
    trials: list[Trial] = []


def get_variant_directory(experiment_directory: Path, variant: str) -> Path:
    """A name that is not a safe lowercase file name gets a digest, so that no two variants share a directory."""
    name = re.sub(r"[^a-z0-9_-]+", "-", variant.lower()).strip("-")[:60]
    return (
        experiment_directory
        / "runs"
        / (name if name == variant else f"{name or 'variant'}.{compute_digest(variant.encode())[:8]}")
    )
