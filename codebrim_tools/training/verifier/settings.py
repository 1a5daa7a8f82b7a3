"""Choosing a verifier's `VerifierSettings` on `val`."""

from typing import NamedTuple

import numpy as np

from codebrim_tools.artifacts.crop_model import CropModelFile, VerifierOptions, VerifierSettings
from codebrim_tools.artifacts.tuning import ActivationRanges, Int8Calibration
from codebrim_tools.backends.onnx_models import build_verifier_onnx
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.backends.quantization import measure_ranges
from codebrim_tools.eval.operating import compute_operating_points, select_thresholds
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.eval.scores import choose_thresholds
from codebrim_tools.imaging.image_io import DecodedImage, read_sample_image
from codebrim_tools.inference.fusion import CropBackend, Verifier, VerifierOutput
from codebrim_tools.inference.loading import create_verifier_backend
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.training import tuning
from codebrim_tools.training.verifier import fusion_fitting
from codebrim_tools.training.verifier.examples import CONTEXT


class ClassSettings(NamedTuple):
    """One class's entries of `VerifierSettings`."""

    weights: list[float] | None
    refinement_weight: float
    threshold: float


class SettingsFit(NamedTuple):
    settings: VerifierSettings
    detector_map: float  # on val
    verified_map: float


def _measure_activation_ranges(file: CropModelFile, train: Dataset, predictor: Predictor) -> ActivationRanges:
    assert predictor.detector
    cropper, batches = Verifier(np.asarray, file.metadata.spec.side, CONTEXT), []
    annotated = [sample for sample in train.samples if len(sample.annotations)]
    for sample in tuning.sample_evenly(annotated, tuning.CALIBRATION_IMAGE_COUNT):
        image = read_sample_image(sample, predictor.detector.max_image_size)
        xyxy = np.concatenate([sample.annotations.xyxy[:2], predictor.detector(image).xyxy[:4]])
        batches.append(cropper.extract_crops(image, xyxy)[0])
    return measure_ranges(build_verifier_onnx(file), batches)


def fit_settings(
    file: CropModelFile,
    predictor: Predictor,
    data: Dataset,
    max_int8_cost: float,
    options: VerifierOptions,
    fixed: dict[int, ClassSettings],
    device: str = "cpu",
) -> SettingsFit:
    """int8 is used if it loses at most `max_int8_cost` mAP. The classes in `fixed`, by index, are not fitted."""
    val, class_count = data.select_split("val"), len(data.classes)
    ground_truth = val.build_ground_truth_table()
    ranges = _measure_activation_ranges(file, data.select_split("train"), predictor)

    def compile_verifier(quantization: ActivationRanges | None) -> CropBackend:
        return OpenVinoModel.compile(build_verifier_onnx(file, quantization)).predict_crops

    float_backend = compile_verifier(None) if device == "cpu" else create_verifier_backend(file, device, None)
    backends = float_backend, compile_verifier(ranges)
    verifiers = [Verifier(backend, file.metadata.spec.side, CONTEXT) for backend in backends]

    def predict_image(image: DecodedImage) -> tuple:
        proposals = predictor.propose_boxes(image)
        return proposals, *(verifier(image, proposals, predictor.get_tile_size(image.size)) for verifier in verifiers)

    def build_table(outputs: list[VerifierOutput]) -> DetectionTable:
        return fusion_fitting.build_fused_table(fusion, val, detections, outputs)

    def compute_map(table: DetectionTable) -> float:
        return compute_mean_ap(table, ground_truth, class_count)[0]

    predictions = tuning.map_validation_images(predictor, val, predict_image)
    detections, float_outputs, int8_outputs = map(list, zip(*predictions, strict=True))
    fusion = fusion_fitting.fit_fusion(val, detections, float_outputs)
    for index, values in fixed.items():
        fusion.weights[index], fusion.refinement_weights[index] = values.weights, values.refinement_weight
    int8_cost = compute_map(build_table(float_outputs)) - compute_map(build_table(int8_outputs))
    int8 = Int8Calibration(ranges if int8_cost <= max_int8_cost else None, int8_cost)
    outputs = int8_outputs if int8.ranges else float_outputs
    min_score = fusion_fitting.select_min_score(fusion, val, detections, outputs)
    table = build_table(fusion_fitting.filter_outputs_by_score(min_score, detections, outputs))
    points = compute_operating_points(table, ground_truth, class_count, len(detections))
    thresholds = choose_thresholds(table, ground_truth, class_count)
    for index, values in fixed.items():
        thresholds[index] = values.threshold
    thresholds = select_thresholds(points, thresholds, data.classes, options.precision, options.recall)
    settings = VerifierSettings(CONTEXT, min_score, fusion.weights, fusion.refinement_weights, thresholds, points, int8)
    return SettingsFit(settings, compute_map(DetectionTable.from_detections(detections)), compute_map(table))
