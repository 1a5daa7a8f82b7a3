"""Selecting the int8 quantization and the image corrections of a finished detector on `val`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np

from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.artifacts.model_file import write_model_file
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.artifacts.tuning import ActivationRanges, CorrectionGain, Int8Calibration, Tuning
from codebrim_tools.backends.onnx_models import build_detector_onnx
from codebrim_tools.darknet_cfg.model import DarknetModel, read_model
from codebrim_tools.eval.operating import compute_operating_points
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.eval.scores import choose_thresholds
from codebrim_tools.imaging.degradation import degrade_image
from codebrim_tools.imaging.enhance import CORRECTIONS
from codebrim_tools.imaging.image_io import DecodedImage, read_sample_image
from codebrim_tools.inference.decoding import prepare_network_input
from codebrim_tools.inference.device_selection import count_macs
from codebrim_tools.inference.loading import create_detector_backend, load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.storage.files import format_json, read_record, write_file
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads

T = TypeVar("T")

INT8_COST = 0.005  # of mAP, for detector and verifier together
CALIBRATION_IMAGE_COUNT = 40
_MIN_OPERATION_COUNT = 2e8  # a smaller network gains no time from int8
_MAX_CORRECTION_COST = 0.003  # of mAP on the unmodified images, for all corrections together
_MIN_CORRECTION_GAIN = 0.005
_DEGRADED_IMAGE_COUNT = 80


def sample_evenly(items: Sequence[T], max_count: int) -> list[T]:
    return list(items[:: -(-len(items) // max_count)])


def map_validation_images(predictor: Predictor, val: Dataset, function: Callable[[DecodedImage], T]) -> list[T]:
    def process_sample(sample: Sample) -> T:
        return function(predictor.enhance_image(read_sample_image(sample, predictor.get_decode_size)))

    return list(map_in_threads(process_sample, val.samples, "scoring val"))


def _compute_map(detections: list[Detections], dataset: Dataset) -> float:
    table = DetectionTable.from_detections(detections)
    return float(np.nan_to_num(compute_mean_ap(table, dataset.build_ground_truth_table(), len(dataset.classes))[0]))


def _iter_int8_candidates(model: DarknetModel, predictor: Predictor, train: Dataset) -> Iterator[ActivationRanges]:
    from codebrim_tools.backends.quantization import measure_ranges

    assert predictor.detector
    graph = model.graph
    if count_macs(graph) < _MIN_OPERATION_COUNT:
        return
    samples = sample_evenly(train.samples, CALIBRATION_IMAGE_COUNT)
    images = (read_sample_image(sample, predictor.detector.max_image_size) for sample in samples)
    inputs = [prepare_network_input(image.pixels, image.size, graph, False)[None] for image in images]
    ranges = measure_ranges(build_detector_onnx(model), inputs)
    yield ranges
    sensitive_layers = {0} | {head.inputs[0] - offset for head in graph.heads for offset in (0, 1)}  # first and last
    indices = [0] * (len(ranges) - len(graph.convs)) + [*graph.convs]  # layer 0 may be a timm backbone
    yield [None if index in sensitive_layers else bounds for index, bounds in zip(indices, ranges, strict=True)]


def _choose_int8(
    model: DarknetModel, predictor: Predictor, dataset: Dataset, baseline: list[Detections]
) -> tuple[Int8Calibration, Predictor, list[Detections]]:
    """`baseline` is `predictor`'s result on val. Also returns the predictor for the CPU, and its result."""
    assert predictor.detector
    val, cost = dataset.select_split("val"), None
    for ranges in _iter_int8_candidates(model, predictor, dataset.select_split("train")):
        backend = create_detector_backend(model, "cpu", ranges)
        quantized = replace(predictor, detector=replace(predictor.detector, backend=backend))
        detections = map_validation_images(quantized, val, quantized.propose_boxes)
        cost = _compute_map(baseline, val) - _compute_map(detections, val)
        if cost <= INT8_COST:
            return Int8Calibration(ranges, cost), quantized, detections
    return Int8Calibration(None, cost), predictor, baseline


def _measure_degraded_gain(predictor: Predictor, val: Dataset, correction: str) -> float:
    val = replace(val, samples=sample_evenly(val.samples, _DEGRADED_IMAGE_COUNT))
    corrected_predictor = replace(predictor, corrections=(correction,))

    def detect_pair(index: int) -> tuple[Detections, Detections]:
        image = read_sample_image(val.samples[index], predictor.get_decode_size)
        image = replace(image, pixels=degrade_image(image.pixels, correction, np.random.default_rng(index)))
        detections, enhanced = predictor.propose_boxes(image), corrected_predictor.enhance_image(image)
        return detections, detections if enhanced.pixels is image.pixels else predictor.propose_boxes(enhanced)

    uncorrected, corrected = zip(*map_in_threads(detect_pair, range(len(val.samples)), correction), strict=True)
    return _compute_map(list(corrected), val) - _compute_map(list(uncorrected), val)


def _detect_with_corrections(predictor: Predictor, val: Dataset, baseline: list[Detections]) -> list[Detections]:
    """`baseline` are the boxes without corrections, which most images do not need."""

    def detect_image(index: int) -> Detections:
        image = read_sample_image(val.samples[index], predictor.get_decode_size)
        enhanced = predictor.enhance_image(image)
        return baseline[index] if enhanced.pixels is image.pixels else predictor.propose_boxes(enhanced)

    return list(map_in_threads(detect_image, range(len(baseline)), "scoring val"))


def _record_detector_digest(run: RunDirectory, detector_digest: str) -> None:
    """A verifier without `detector_digest` is tied to its detector only by tuning.json, which is being replaced."""
    with suppress(CodebrimError, FileNotFoundError):  # a missing or damaged verifier is never used
        file = CropModelFile.read(run.verifier)
        if not file.metadata.detector_digest:
            metadata = msgspec.structs.replace(file.metadata, detector_digest=detector_digest)
            write_model_file(file.path, metadata, file.read_tensors())


def tune_run(run: RunDirectory, dataset: Dataset, device: str = "cpu") -> Tuning:
    """Write the run's tuning.json, unless it has one for its model.

    The networks run on `device`, except for the int8 trial, which measures the CPU's kernels.
    """
    model, val = read_model(run.weights), dataset.select_split("val")
    with suppress(CodebrimError, FileNotFoundError):  # a missing or damaged tuning.json is measured again
        tuning = read_record(run.tuning, Tuning)
        if tuning.model == model.digest:
            return tuning
        _record_detector_digest(run, tuning.model)
    run.tuning.unlink(missing_ok=True)
    logger.info("Measuring int8 and image corrections on val")
    predictor = load_model(run.path, InferenceOptions(verify=False, segment=False, device=device))
    baseline = map_validation_images(predictor, val, predictor.propose_boxes)
    int8, cpu_predictor, cpu_baseline = _choose_int8(model, predictor, dataset, baseline)
    if device == "cpu":
        predictor, baseline = cpu_predictor, cpu_baseline
    detections = baseline
    gains, corrections = {name: _measure_degraded_gain(predictor, val, name) for name in CORRECTIONS}, {}
    for name in sorted(gains, key=lambda name: -gains[name]):
        trial = replace(predictor, corrections=(*predictor.corrections, name))
        trial_detections = _detect_with_corrections(trial, val, baseline)
        trial_map = _compute_map(trial_detections, val)
        is_used = gains[name] >= _MIN_CORRECTION_GAIN and _compute_map(baseline, val) - trial_map < _MAX_CORRECTION_COST
        corrections[name] = CorrectionGain(gains[name], trial_map - _compute_map(detections, val), is_used)
        predictor, detections = (trial, trial_detections) if is_used else (predictor, detections)
    table, ground_truth = DetectionTable.from_detections(detections), val.build_ground_truth_table()
    class_count = len(val.classes)
    thresholds = run.read_record().apply_retained_thresholds(choose_thresholds(table, ground_truth, class_count), val)
    points = compute_operating_points(table, ground_truth, class_count, len(detections))
    tuning = Tuning(model=model.digest, int8=int8, corrections=corrections, thresholds=thresholds, points=points)
    write_file(run.tuning, format_json(tuning))
    return tuning
