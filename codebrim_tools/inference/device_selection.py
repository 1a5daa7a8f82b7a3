"""Whether a job is large enough to repay a GPU's start-up: importing torch, then initializing CUDA and cuDNN."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.imaging.crops import compute_tile_windows
from codebrim_tools.imaging.image_io import read_header
from codebrim_tools.imaging.mosaic import read_mosaic_tags
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.inference.tiling import OVERLAP
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.boxes import Size
from codebrim_tools.system.errors import UnreadableImageError
from codebrim_tools.system.hardware import may_have_gpu
from codebrim_tools.system.parallel import count_cores

MIN_GPU_JOB_SECONDS = 20.0  # of network time on the CPU; about twice a GPU's start-up
# Throughput of one AVX2 core.
_FLOAT_MACS_PER_SECOND, _INT8_MACS_PER_SECOND = 45e9, 90e9
_VERIFIER_SECONDS_PER_VIEW = 0.05
_SEGMENTER_SECONDS_PER_IMAGE, _SEGMENTER_SECONDS_PER_PIXEL = 0.7, 0.35e-6
_PIXELS_PER_WEIGHT_USE = 300  # as in ResNet-18 and ResNet-50
_SAMPLED_FILE_COUNT = 16
_DEFAULT_SIZE = 1920, 1080  # of a video frame, or of a file without a readable header


def count_macs(graph: Graph) -> int:
    """The multiply-accumulate operations for one input: exact for convolutions, estimated for a timm backbone."""
    backbone_macs = (
        graph.backbone.value_count * math.prod(graph.size) // _PIXELS_PER_WEIGHT_USE if graph.backbone else 0
    )
    return backbone_macs + sum(
        math.prod(conv.kernel_shape) * math.prod(conv.shape[1:]) for conv in graph.convs.values()
    )


def _estimate_core_seconds(predictor: Predictor, size: Size) -> float:
    """The time of one CPU core in the networks, for an image of `size`."""
    seconds = (
        _SEGMENTER_SECONDS_PER_IMAGE + _SEGMENTER_SECONDS_PER_PIXEL * math.prod(size) if predictor.segmenter else 0
    )
    if not predictor.detector:
        return seconds
    tile = predictor.get_tile_size(size)
    view_count = 1 + (len(compute_tile_windows(size, tile, OVERLAP)) if tile else 0)
    macs_per_second = _INT8_MACS_PER_SECOND if predictor.int8 else _FLOAT_MACS_PER_SECOND
    verifier_seconds = _VERIFIER_SECONDS_PER_VIEW if predictor.verifier_stage else 0
    return seconds + view_count * (count_macs(predictor.detector.graph) / macs_per_second + verifier_seconds)


def _read_size(file: FileRef) -> Size:
    if tags := read_mosaic_tags(file):
        return tags[256], tags[257]  # ImageWidth and ImageLength
    try:
        return read_header(file).size
    except UnreadableImageError:
        return _DEFAULT_SIZE


def load_for_job(
    load_predictor: Callable[[InferenceOptions], Predictor], options: InferenceOptions, files: Sequence[FileRef]
) -> Predictor:
    """The default device is the CPU unless `files`, one for each image or frame, repay a GPU."""
    if options.device not in (None, "auto") or not may_have_gpu() or os.environ.get("WORLD_SIZE", "1") != "1":
        return load_predictor(options)
    predictor = load_predictor(replace(options, device="cpu"))
    sampled_files = files[:: len(files) // _SAMPLED_FILE_COUNT + 1]
    sampled_seconds = sum(_estimate_core_seconds(predictor, _read_size(file)) for file in sampled_files)
    seconds = sampled_seconds * len(files) / max(len(sampled_files), 1) / count_cores()
    return load_predictor(options) if seconds > MIN_GPU_JOB_SECONDS else predictor
