"""`verifier`: train the second stage on a run's detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from codebrim_tools.artifacts.crop_model import VerifierOptions
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.backends.device import select_device
from codebrim_tools.commands.run_report import write_run_report
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.eval.operating import select_thresholds, validate_threshold_options
from codebrim_tools.inference.loading import read_verifier
from codebrim_tools.modeling.recipes import get_verifier_recipe
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.output_directory import lock_output_directory
from codebrim_tools.storage.sources import escape_surrogates
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, validate_minimums
from codebrim_tools.system.summary import summarize_fields
from codebrim_tools.training.verifier.extra_patches import read_extra_patches
from codebrim_tools.training.verifier.stage import store_verifier, train_verifier_stage

DEFAULT_MINUTES = 5.0


@dataclass(frozen=True)
class VerifierTraining:
    """Figures on `val`, where the fusion was chosen, so they are optimistic. `eval` gives those on `test`."""

    crop_count: int
    map_alone: float
    map_verified: float
    unverified: list[str]  # classes that it did not help, and that keep the detector's score
    notes: IssueLog  # on the extra patches

    __repr__ = summarize_fields


def resolve_paths(paths: Sequence[PathLike]) -> tuple[str, ...]:
    return tuple(escape_surrogates(str(Path(path).resolve())) for path in paths)


def update_thresholds(run: RunDirectory, precision: float | None, recall: float | None) -> None:
    """Store the thresholds that give `precision` or `recall` on val, without training the verifier again."""
    with lock_output_directory(run.path):
        file = read_verifier(run, read_model(run.weights))
        settings = file.metadata.verifying
        assert settings
        thresholds = select_thresholds(settings.points, settings.thresholds, file.metadata.classes, precision, recall)
        metadata = replace(file.metadata, verifying=replace(settings, thresholds=thresholds))
        options = replace(run.read_record().applied_verifier_options, precision=precision, recall=recall)
        store_verifier(run, metadata, file.read_tensors(), options)


def train_verifier(
    run: PathLike,
    *,
    model: str = "vgg16",
    minutes: float = DEFAULT_MINUTES,
    extra: Sequence[PathLike] = (),
    precision: float | None = None,
    recall: float | None = None,
    device: str | None = None,
) -> VerifierTraining:
    """Train the run's verifier for `minutes`, then choose the fusion and thresholds. It replaces a previous one."""
    validate_minimums(minutes=(minutes, 0.01))
    validate_threshold_options(None, precision, recall)
    directory, device, issues = RunDirectory(Path(run)), select_device(device), IssueLog()
    recipe, record = get_verifier_recipe(model), directory.read_record()
    options = VerifierOptions(minutes, resolve_paths(extra), precision, recall)
    with lock_output_directory(directory.path):
        if record.state != "finished":
            raise CodebrimError(f"{run}: its training has not finished; finish it with `codebrim train --resume`")
        patches = read_extra_patches(extra, tuple(record.classes), issues)
        crop_count, fit = train_verifier_stage(directory, recipe, patches, options, device)
        if (directory.path / "report.html").exists():  # it describes the verifier that has just been replaced
            write_run_report(run, device)
    pairs = zip(record.classes, fit.settings.weights, strict=True)
    unverified = [name for name, weights in pairs if not weights and name not in record.not_inspected]
    return VerifierTraining(crop_count, fit.detector_map, fit.verified_map, unverified, issues)
