"""The lifecycle of a detector's run, for both engines: start or resume, record checkpoints, then tune."""

import shutil
import tempfile
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import msgspec

from codebrim_tools.artifacts.crop_model import VerifierOptions
from codebrim_tools.artifacts.detector_recipe import DetectorRecipe
from codebrim_tools.artifacts.run_directory import RunDirectory, RunRecord, StoredImage
from codebrim_tools.backends.device import select_device, select_scoring_device
from codebrim_tools.backends.distributed import ProcessGroup, join_process_group
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.model import read_cfg
from codebrim_tools.darknet_cfg.text import format_cfg
from codebrim_tools.darknet_cfg.weights import read_weights
from codebrim_tools.inference.detector import get_working_size
from codebrim_tools.storage.files import write_file
from codebrim_tools.storage.output_directory import lock_output_directory, validate_output_directory
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.training import history
from codebrim_tools.training.checkpoint import Checkpoint
from codebrim_tools.training.config_file import CONFIG_FILE, write_config
from codebrim_tools.training.darknet import driver
from codebrim_tools.training.darknet.binary import Darknet
from codebrim_tools.training.detector import trainer
from codebrim_tools.training.detector.new_run import prepare_new_run
from codebrim_tools.training.detector.resuming import append_replayed, apply_changed_options, restage_data, restage_run
from codebrim_tools.training.detector.staging import StagedDataset, copy_into_run
from codebrim_tools.training.engine_selection import select_engine
from codebrim_tools.training.monitoring import TENSORBOARD_DIRECTORY, TrainingMonitor
from codebrim_tools.training.options import (
    TrainingRequest,
    get_resolved_options,
    merge_restart_options,
    merge_resume_options,
)
from codebrim_tools.training.tuning import tune_run
from codebrim_tools.training.verifier.stage import adopt_base_verifier


def _read_resumable_record(run: RunDirectory, resume: bool) -> RunRecord | None:
    """The record to resume from; None if training starts at iteration 0."""
    validate_output_directory(run.path, record="run.json", fix="name a new directory for the run")
    record = run.read_record() if run.exists() else None
    if record and not resume and (record.history or record.state != "failed"):
        raise CodebrimError(f"{run.path}: is a run already, and is never overwritten; add --resume, or change --out")
    return record if resume else None


def _get_annotated_classes(record: RunRecord, images: list[StoredImage]) -> tuple[bool, ...] | None:
    """False for a retained class of which no image is replayed: the data alone would teach that it never occurs."""
    if not record.fine_tuning:
        return None
    replayed = {label for image in images if image.is_replayed for labels in image.labels for label in labels}
    retained = record.fine_tuning.retained_thresholds
    return tuple(name not in retained or index in replayed for index, name in enumerate(record.classes))


def _iter_checkpoints(
    run: RunDirectory,
    record: RunRecord,
    staged: StagedDataset,
    darknet: Darknet | None,
    device: str,
    group: ProcessGroup,
    monitor: TrainingMonitor,
) -> Generator[Checkpoint, None, None]:
    settings, sections = record.settings, read_cfg(run.path / "model.cfg")
    graph, train = build_graph(sections), run.read_dataset().select_split("train").samples
    iteration = record.history[-1].iteration if record.history else 0
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.iterations} iterations"
    network = f"{Path(settings.model).name} at {graph.size[0]}x{graph.size[1]}, batch {settings.batch}"
    source = f"{len(train)} images" + (f", resuming at iteration {iteration}" if iteration else "")
    logger.info("Training %s, on %s for %s, from %s", network, record.device if darknet else device, length, source)
    if darknet:
        files = [image.file for image in staged.images if image.split == "train"]
        darknet_config = driver.DarknetTrainingConfig(darknet, sections, files, settings.gpus)
        with closing(driver.iter_checkpoints(darknet_config, run, iteration)) as checkpoints:  # type: ignore[type-var]
            for checkpoint in checkpoints:
                monitor.report_metrics({step: {"train/loss": loss} for step, loss in checkpoint.losses})
                yield checkpoint
        return
    weights_path = run.checkpoints / f"{iteration}.weights"
    config = trainer.DetectorTrainingConfig(
        graph,
        read_weights(weights_path, graph),
        frozenset(record.pretrained_layers),
        settings.batch,
        settings.lr,
        settings.iterations or 1,
        settings.minutes and settings.minutes * 60,
        settings.seed,
        _get_annotated_classes(record, staged.images),
        sections if record.cfg_digest else None,
        record.get_not_inspected_indices(),
        msgspec.convert(settings.recipe, DetectorRecipe),
    )
    state = weights_path.with_suffix(".state").read_bytes() if iteration else None
    if group.size > 1:
        replayed = {image.file: (run.data / image.file).read_bytes() for image in staged.images if image.is_replayed}
        group.broadcast_object((config, state, record, staged.images, replayed))
    yield from trainer.iter_checkpoints(config, train, run.checkpoints, state, device, group, monitor)


def _run_worker(dataset: Dataset, device: str, group: ProcessGroup) -> None:
    """A torchrun process of rank 1 or higher: it trains on its local copy of the data, and writes no checkpoint."""
    if (message := group.broadcast_object(None)) is None:
        return
    config, state, record, images, replayed = message
    try:
        staged = restage_data(dataset, record, images, get_working_size(config.graph))
    except CodebrimError as error:
        raise CodebrimError(f"process {group.rank} sees other data than the first: {error}") from error
    with tempfile.TemporaryDirectory() as temporary_directory:
        for file, content in replayed.items():
            write_file(Path(temporary_directory, file), content)
        files = {file: FileRef.from_path(Path(temporary_directory, file)) for file in replayed}
        samples = append_replayed(staged, images, files).dataset.select_split("train").samples
        list(trainer.iter_checkpoints(config, samples, Path(), state, device, group))


def _finish_run(run: RunDirectory, request: TrainingRequest, device: str) -> RunRecord:
    tune_run(run, run.read_dataset(), device)
    if run.base_verifier.exists() and request.keeps_base_verifier:
        adopt_base_verifier(run, device)
    return run.read_record()


def _run_main_process(
    run: RunDirectory, dataset: Dataset, request: TrainingRequest, device: str, group: ProcessGroup
) -> RunRecord:
    record, cfg_path = _read_resumable_record(run, request.resume), run.path / "model.cfg"
    encoded_record, stored_settings = msgspec.json.encode(record), record and record.settings
    verifier_options = request.merge_verifier_options(record.verifier_options if record else VerifierOptions())
    segmenter_minutes = request.segmenter_minutes or (record.segmenter_minutes if record else None)
    files: dict[str, str | bytes] = {}
    if record and record.history:
        sections = read_cfg(cfg_path)
        options = merge_resume_options(request.options, record, build_graph(sections).size)
        apply_changed_options(record, options, sections)
        darknet = None if record.state == "finished" else select_engine(options, group.size)
        staged = restage_run(run, record, dataset, sections)
    else:  # without a checkpoint there is nothing to lose, so the run starts again
        options = merge_restart_options(request.options, record) if record else request.options
        darknet = select_engine(options, group.size)
        staged, record, files = prepare_new_run(run, dataset, request._replace(options=options), darknet, device)
    record.verifier_options = verifier_options
    record.segmenter_minutes = segmenter_minutes
    if record.settings.batch % group.size or record.settings.batch < 2 * group.size:
        raise CodebrimError(f"--batch {record.settings.batch}: {group.size} processes need 2 or more each, evenly")

    for line in dataset.issues.format_lines().values():
        logger.warning(line)

    with lock_output_directory(run.path, create=True):
        if msgspec.json.encode(_read_resumable_record(run, request.resume)) != encoded_record:
            raise CodebrimError(f"{run.path}: another process has worked on this run meanwhile; try again")
        for partial in run.checkpoints.glob(".*.partial"):  # left by a kill
            partial.unlink()
        if files:
            for path in (cfg_path, run.base_verifier):
                path.unlink(missing_ok=True)
            run.write_record(record)
            for stale_directory in (run.path / "darknet", run.path / TENSORBOARD_DIRECTORY, run.checkpoints):
                shutil.rmtree(stale_directory, ignore_errors=True)
            for name, content in reversed(files.items()):
                write_file(run.path / name, content)
        else:
            history.recover_checkpoints(run, record, build_graph(sections))
            if format_cfg(sections) != format_cfg(read_cfg(cfg_path)):
                write_file(cfg_path, format_cfg(sections))
            run.write_record(record)
        if files or record.settings != stored_settings or not (run.path / CONFIG_FILE).exists():
            write_config(run.path, get_resolved_options(record), request.read_options)
        run.write_images(staged.images)
        copy_into_run(staged, run)
        if record.history:
            history.publish_checkpoints(run, record)
        if record.state == "finished":
            group.broadcast_object(None)
            return _finish_run(run, request, device)
        graph, val = build_graph(read_cfg(cfg_path)), run.read_dataset().select_split("val")
        monitor = TrainingMonitor(run.path, record.history[-1].iteration if record.history else 0, request.callback)
        try:
            with closing(_iter_checkpoints(run, record, staged, darknet, device, group, monitor)) as checkpoints:
                for checkpoint in checkpoints:
                    scoring_device = select_scoring_device(device) if darknet else device
                    history.record_checkpoint(run, record, checkpoint, graph, val, scoring_device)
                    history.publish_checkpoints(run, record)
                    monitor.report_metrics({checkpoint.iteration: history.get_latest_metrics(record)})
        except CodebrimError:
            if record.state != "finished":
                record.state = "failed"
                run.write_record(record)
            raise
        record = _finish_run(run, request, device)
    if record.best.map < 0.01:
        message = "The model has learnt next to nothing (val mAP %.1f); train longer, or check the labels"
        logger.warning(message, 100 * record.best.map)
    return record


def train_run(run: RunDirectory, dataset: Dataset, request: TrainingRequest) -> RunRecord | None:
    """Train `run` to its end. Under torchrun, every process but the first returns None."""
    device = select_device(request.options.device)
    with join_process_group(device) as group:
        if group.rank:
            _run_worker(dataset, device, group)
            return None
        if run.exists():
            with lock_output_directory(run.path, create=True):  # a locked run fails here, before the staging
                pass
        return _run_main_process(run, dataset, request, device, group)
