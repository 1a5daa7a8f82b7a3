"""Training the segmenter stage, from datasets to its file."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from codebrim_tools.artifacts.model_file import write_model_file
from codebrim_tools.artifacts.run_directory import MIN_BOX_COUNT
from codebrim_tools.artifacts.segmenter_model import (
    REFERENCE_TENSOR,
    SEGMENTER_FILE,
    SegmenterFile,
    SegmenterMetadata,
)
from codebrim_tools.backends.device import select_device
from codebrim_tools.converters.merging import align_datasets
from codebrim_tools.converters.originals import identify_sample
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.modeling.segmenter_serialization import create_networks, export_networks, transfer_weights
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.dataset import SPLITS, Dataset
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.training.segmenter.calibration import calibrate_detail_network
from codebrim_tools.training.segmenter.staging import stage_images
from codebrim_tools.training.segmenter.trainer import NetworkTrainingConfig, train_network
from codebrim_tools.training.segmenter.tuning import tune_segmenter
from codebrim_tools.training.segmenter.views import SegmenterViews

CONTEXT_SIZE = 448
_CHECKPOINT_DIRECTORY = "segmenter_checkpoints"
# (view size, batch size) of the detail network, and the batch size of the context network, on CUDA and elsewhere
_CUDA_BATCHES, _CPU_BATCHES = ((288, 32), 16), ((256, 8), 1)
_CALIBRATION_BATCH = 384, 48
_REFERENCES_PER_MINUTE = 10


def build_metadata(
    datasets: list[Dataset], base: SegmenterFile | None, detector: Predictor | None
) -> SegmenterMetadata:
    classes, base_metadata = datasets[0].classes, base.metadata if base else None
    label_counts = sum(dataset.select_split("train").count_labels().sum(0) for dataset in datasets)
    retained_classes = base_metadata.inspected_classes if base_metadata else ()
    is_inspected = (np.array(label_counts) >= MIN_BOX_COUNT) | np.isin(classes, retained_classes)
    if not is_inspected.any():
        raise CodebrimError(f"no class has {MIN_BOX_COUNT} labels in the train split; add labelled images")
    digests = {split: set(base_metadata.digests.get(split, ()) if base_metadata else ()) for split in SPLITS}
    samples = [sample for dataset in datasets for sample in dataset.samples if sample.split]
    for sample, identity in map_readable_images(identify_sample, samples, "identifying images", IssueLog()):
        digests[str(sample.split)] |= identity.aliases
    return SegmenterMetadata(
        classes=classes,
        not_inspected=tuple(name for name, flag in zip(classes, is_inspected, strict=True) if not flag),
        context_size=base_metadata.context_size if base_metadata else CONTEXT_SIZE,
        thresholds=base_metadata.thresholds if base_metadata else {},
        digests={split: sorted(values) for split, values in digests.items()},
        max_embedding_distance=base_metadata.max_embedding_distance if base_metadata else None,
        detector_digest=read_model(detector.run.weights).digest if detector and detector.run else None,
    )


def train_segmenter(
    output_directory: Path,
    datasets: Mapping[str, Dataset],
    *,
    minutes: float,
    device: str | None,
    seed: int,
    base: SegmenterFile | None = None,
    detector: Predictor | None = None,
) -> SegmenterFile:
    """Train on the `train` splits for `minutes` in all, tune on the `val` splits, and write the segmenter's file.

    `base` is a segmenter to fine-tune, whose classes are kept. `detector` holds the earlier stages of the same run,
    and decides the classes.
    """
    first_classes = detector.classes if detector else base.metadata.classes if base else ()
    aligned = align_datasets(list(datasets.values()), first_classes)
    if detector and aligned[0].classes != detector.classes:
        raise CodebrimError(f"{output_directory}: its detector lacks some of {', '.join(aligned[0].classes)}")
    device, metadata = select_device(device), build_metadata(aligned, base, detector)
    torch.manual_seed(seed)
    networks = transfer_weights(base, metadata) if base else create_networks(metadata, pretrained=True)
    columns = [metadata.classes.index(name) for name in metadata.inspected_classes]
    images = [staged for dataset in aligned if (staged := stage_images(dataset.select_split("train"), columns))]
    thin_classes = np.array([is_thin_class(name) for name in metadata.inspected_classes])
    (detail_size, detail_batch), context_batch = _CUDA_BATCHES if device.startswith("cuda") else _CPU_BATCHES
    # A checkpoint is resumed only by the same training.
    key = compute_digest(repr((metadata, minutes, seed, base and base.digest)).encode())
    directory = output_directory / _CHECKPOINT_DIRECTORY
    for name, network in networks.items():
        view_size, batch_size = (
            (detail_size, detail_batch) if name == "detail" else (metadata.context_size, context_batch)
        )
        views = SegmenterViews(images, thin_classes, name == "context", view_size, batch_size, seed)
        config = NetworkTrainingConfig(
            60 * minutes / len(networks), device, directory / f"{name}-{key}.state", bool(base)
        )
        networks[name], iteration_count = train_network(network, views, config)
        logger.info("Trained the segmenter's %s network for %d iterations on %s", name, iteration_count, device)
    tensors = export_networks(networks, metadata)
    if base and (references := base.read_reference_embeddings()) is not None:
        tensors[REFERENCE_TENSOR] = references
    write_model_file(directory / SEGMENTER_FILE, metadata, tensors)
    file, reference_count = SegmenterFile(directory / SEGMENTER_FILE, metadata), int(_REFERENCES_PER_MINUTE * minutes)
    if "detail" in networks:
        views = SegmenterViews(images, thin_classes, False, *_CALIBRATION_BATCH, seed)
        file = file.update(detail_ranges=calibrate_detail_network(file, views[0].images))
    file = tune_segmenter(file, dict(zip(datasets, aligned, strict=True)), device, detector, reference_count)
    path = file.path.replace(output_directory / SEGMENTER_FILE)
    shutil.rmtree(directory)
    return SegmenterFile(path, file.metadata)
