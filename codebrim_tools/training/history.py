"""Scoring checkpoints as they appear, and keeping a run's files consistent with its record.

A checkpoint counts once `run.json` lists it. Its files are complete before that, and nothing is deleted until after,
so a kill at any moment leaves a run that can resume.
"""

import math
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
from safetensors import SafetensorError, safe_open

from codebrim_tools.artifacts.run_directory import (
    LOSS_COLUMNS,
    RunDirectory,
    RunRecord,
    ScoredCheckpoint,
    get_best_checkpoint,
)
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.darknet_cfg.weights import read_weights
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.eval.scores import choose_thresholds
from codebrim_tools.imaging.image_io import read_sample_image
from codebrim_tools.inference.detector import Detector
from codebrim_tools.storage.files import compute_file_digest, write_file
from codebrim_tools.storage.spreadsheet import format_csv
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads
from codebrim_tools.training.checkpoint import Checkpoint


def record_checkpoint(
    run: RunDirectory, record: RunRecord, checkpoint: Checkpoint, graph: Graph, val: Dataset, device: str
) -> None:
    backend = TorchBackend(graph, read_weights(checkpoint.weights, graph), device)
    detector = Detector(graph, backend, uninspected_classes=record.get_not_inspected_indices())
    # On a GPU, concurrent images share batches; on a CPU, PyTorch already uses every core.
    map_samples = map if device == "cpu" else partial(map_in_threads, description="scoring val")
    detections = list(map_samples(lambda s: detector(read_sample_image(s, detector.max_image_size)), val.samples))
    table = DetectionTable.from_detections(detections)
    ground_truth = val.build_ground_truth_table()
    mean_ap, per_class = compute_mean_ap(table, ground_truth, len(val.classes))

    new_losses = pd.DataFrame(checkpoint.losses, columns=[*LOSS_COLUMNS])
    old_losses = run.read_losses()
    old_losses = old_losses[old_losses.iteration <= (record.history[-1].iteration if record.history else 0)]
    write_file(run.path / "loss.csv", pd.concat([old_losses, new_losses]).to_csv(index=False, float_format="%.6g"))

    loss = round(float(new_losses.loss.tail(50).mean()), 6) if len(new_losses) else None
    aps = [None if math.isnan(ap) else ap for ap in per_class.tolist()]
    thresholds = record.apply_retained_thresholds(choose_thresholds(table, ground_truth, len(aps)), val)
    state_path = checkpoint.weights.with_suffix(".state")
    digests = compute_file_digest(checkpoint.weights), compute_file_digest(state_path) if state_path.exists() else None
    record.history.append(ScoredCheckpoint(checkpoint.iteration, loss, mean_ap, aps, thresholds, *digests))
    record.state = "finished" if checkpoint.is_final else "training"
    run.write_record(record)
    suffix = ", the best so far" if record.best.iteration == checkpoint.iteration else ""
    message = "Iteration %d: loss %.2f, val mAP@0.5 %.1f%s"
    logger.info(message, checkpoint.iteration, loss or math.nan, 100 * mean_ap, suffix)


def get_latest_metrics(record: RunRecord) -> dict[str, float]:
    """The last checkpoint's scores, by TensorBoard tag."""
    scored = record.history[-1]
    aps = {f"val/ap/{name}": ap for name, ap in zip(record.classes, scored.ap, strict=True) if ap is not None}
    return {"val/map": scored.map} | aps


def _has_intact_weights(path: Path, scored: ScoredCheckpoint | None, graph: Graph) -> bool:
    """Without a recorded digest, only truncation and non-finite values are detected."""
    if scored and scored.weights_digest:
        return path.is_file() and compute_file_digest(path) == scored.weights_digest
    try:
        read_weights(path, graph)
    except CodebrimError:
        return False
    return True


def _has_intact_state(path: Path, scored: ScoredCheckpoint) -> bool:
    try:
        with safe_open(path, "np"):
            return scored.state_digest in (None, compute_file_digest(path))
    except (SafetensorError, OSError):
        return False


def _restore_weights(run: RunDirectory, scored: ScoredCheckpoint, graph: Graph, copies: list[Path]) -> bool:
    """Whether the weights of `scored` are intact in checkpoints/, after restoring them from `copies` if need be."""
    path = run.checkpoints / f"{scored.iteration}.weights"
    source = next((source for source in (path, *copies) if _has_intact_weights(source, scored, graph)), None)
    if source and source != path:
        write_file(path, source.read_bytes())
    return source is not None


def recover_checkpoints(run: RunDirectory, record: RunRecord, graph: Graph) -> None:
    """Truncate `record.history` to the last checkpoint from which training can resume, and repair model.weights."""
    history = record.history
    if record.state == "finished":
        if not _has_intact_weights(run.weights, None, graph):
            _restore_weights(run, record.best, graph, [run.path / "last.weights"] * (record.best == history[-1]))
        return

    def restore(scored: ScoredCheckpoint) -> bool:
        may_match_model = scored.weights_digest or scored == record.best
        return _restore_weights(run, scored, graph, [run.weights] if may_match_model else [])

    def can_resume(count: int) -> bool:
        if not count:
            return _has_intact_weights(run.checkpoints / "0.weights", None, graph)
        last = history[count - 1]
        state_path = run.checkpoints / f"{last.iteration}.state"
        has_state = record.settings.engine == "darknet" or _has_intact_state(state_path, last)
        return has_state and restore(last) and restore(get_best_checkpoint(history[:count]))

    count = next((count for count in range(len(history), -1, -1) if can_resume(count)), None)
    if count is None:
        raise CodebrimError(
            f"{run.checkpoints}: holds no intact checkpoint to resume from; restore it from a copy, "
            f"or train into a new directory with --weights {run.path}"
        )
    if count < len(history):
        iteration = history[count - 1].iteration if count else 0
        logger.warning("A checkpoint in %s is damaged; resuming from iteration %d", run.checkpoints, iteration)
        record.history = history[:count]
        run.write_record(record)
        for path in run.checkpoints.glob("*"):
            if path.stem.isdecimal() and int(path.stem) > iteration:
                path.unlink()


def publish_checkpoints(run: RunDirectory, record: RunRecord) -> None:
    """Make history.csv and the model follow the record, then delete the checkpoints that are no longer needed."""
    rows = [[scored.iteration, scored.loss, scored.map, *scored.ap] for scored in record.history]
    header = ["iteration", "loss", "map", *record.classes]
    write_file(run.path / "history.csv", format_csv([header, *rows], for_excel=True))
    best, last = record.best.iteration, record.history[-1].iteration
    finished = record.state == "finished"
    for iteration, target in [(best, run.weights)] + [(last, run.path / "last.weights")] * finished:
        if (source := run.checkpoints / f"{iteration}.weights").exists():
            write_file(target, source.read_bytes())
    # The previous checkpoint, and the best one at that time, are the fallback if the last one gets damaged.
    previous = record.history[:-1]
    resumable = set() if finished else {last, previous[-1].iteration if previous else 0}
    kept = set() if finished else resumable | {best, get_best_checkpoint(previous).iteration if previous else 0}
    if record.settings.keep_checkpoints:
        kept |= {scored.iteration for scored in record.history}
    needed = {f"{iteration}.weights" for iteration in kept} | {f"{iteration}.state" for iteration in resumable}
    for path in run.checkpoints.glob("*"):
        # A later file is one that darknet completed, but that was not scored before a kill.
        if path.name not in needed and not (path.stem.isdecimal() and int(path.stem) > last):
            path.unlink()
    if finished:
        shutil.rmtree(run.path / "darknet", ignore_errors=True)
        if not kept:
            shutil.rmtree(run.checkpoints, ignore_errors=True)
