"""Ablation study of inference: a finished run's mAP on `val` with one component removed.

The training components are in experiments/ablation.toml.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import cast
from unittest.mock import patch

import numpy as np

from codebrim_tools.artifacts.crop_model import split_outputs
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.inference import detector, fusion
from codebrim_tools.inference.loading import load_model
from codebrim_tools.report.tables import format_percent
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.training.tuning import map_validation_images
from codebrim_tools.training.verifier import fusion_fitting


def ablate_inference(run: str) -> Iterator[tuple[str, float]]:
    """The fusion is fitted anew for each row."""
    predictor = load_model(run)
    assert predictor.run and predictor.verifier_stage, "RUN has no verifier"
    val, verifier_stage = predictor.run.read_dataset().select_split("val"), predictor.verifier_stage
    full_verifier = verifier_stage.verifier

    def compute_map(rows: DetectionTable) -> float:
        return compute_mean_ap(rows, val.build_ground_truth_table(), len(val.classes))[0]

    def run_verifier(verifier: fusion.Verifier) -> tuple[list[Detections], list[fusion.VerifierOutput]]:
        variant = replace(predictor, verifier_stage=replace(verifier_stage, verifier=verifier))
        stages = map_validation_images(predictor, val, variant.run_stages)
        verifier_outputs = [cast(fusion.VerifierOutput, stage.verifier_output) for stage in stages]
        return [stage.detector_only for stage in stages], verifier_outputs

    def compute_verified_map(detections: list[Detections], verifier_outputs: list[fusion.VerifierOutput]) -> float:
        fitted_fusion = fusion_fitting.fit_fusion(val, detections, verifier_outputs)
        return compute_map(fusion_fitting.build_fused_table(fitted_fusion, val, detections, verifier_outputs))

    def predict_without_rotation(crops: Array) -> Array:
        outputs = full_verifier.predict_crops(crops[: len(crops) // 2])
        proposal_logits, refined_logits, offsets = split_outputs(outputs)
        rotated_offsets = np.roll(offsets * [1, -1, 1, -1], 1, 2).reshape(len(outputs), -1)
        return np.vstack([outputs, np.hstack([proposal_logits, refined_logits, rotated_offsets])])

    detections, verifier_outputs = run_verifier(full_verifier)
    yield "nothing", compute_verified_map(detections, verifier_outputs)
    with patch.object(fusion_fitting, "_REFINEMENT_WEIGHTS", (0.0,)):
        yield "tightening", compute_verified_map(detections, verifier_outputs)
    with patch.object(fusion_fitting, "_BOUNDS", [*fusion_fitting._BOUNDS[:3], (0, 0), (None, None)]):
        yield "marking down covered boxes", compute_verified_map(detections, verifier_outputs)
    unrotated_verifier = replace(full_verifier, predict_crops=predict_without_rotation)
    yield "the rotated view", compute_verified_map(*run_verifier(unrotated_verifier))
    yield "the verifier", compute_map(DetectionTable.from_detections(detections))
    with patch.object(detector, "VOTE_IOU", None):
        detections = map_validation_images(predictor, val, predictor.propose_boxes)
        yield "the verifier and box voting", compute_map(DetectionTable.from_detections(detections))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", required=True, metavar="RUN", help="a run with a verifier")
    for component, value in ablate_inference(parser.parse_args().run):
        print(f"without {component}: {format_percent(value)}", flush=True)


if __name__ == "__main__":
    main()
