"""Fitting the fusion of detector and verifier outputs on `val`."""

import numpy as np
from scipy.optimize import minimize

from codebrim_tools.eval.matching import find_overlaps, keep_best_pairs, match_once
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.inference.decoding import apply_sigmoid
from codebrim_tools.inference.fusion import MIN_SCORE, Fusion, VerifierOutput, compute_fusion_features
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.tables import DetectionTable

_Detections = list[Detections]  # one for each val image
_Outputs = list[VerifierOutput]

_REFINEMENT_WEIGHTS = (0.0, 0.5, 1.0)
_PRIOR = np.array([0.5, 0.25, 0.25, -1.0, 0.0])
_BOUNDS = [(0.05, None), (0, None), (0, None), (None, 0), (None, None)]
_POOLING_STRENGTH = 10.0  # a class has few val boxes, so its weights are regularized towards those of all classes
_MIN_SCORES = (0.1, 0.07, 0.05, 0.03)
_MAX_MAP_LOSS = 0.001


def _fit_logistic(features: Array, targets: Array, prior: Array, strength: float) -> Array:
    """Logistic regression, with an L2 penalty of `strength` on the distance to `prior`."""

    def compute_loss(weights: Array) -> tuple[float, Array]:
        logits, delta = features @ weights, weights - prior
        value = (np.logaddexp(0, logits) - targets * logits).sum() + strength * delta @ delta / 2
        return value, features.T @ (apply_sigmoid(logits) - targets) + strength * delta

    return minimize(compute_loss, prior, jac=True, bounds=_BOUNDS).x


def _build_training_set(fusion: Fusion, val: Dataset, detections: _Detections, outputs: _Outputs) -> tuple[Array, ...]:
    """For each verified label that survives NMS: its class, its features, and whether it is a true positive."""
    candidates, features = [], []
    for sample, proposals, output in zip(val.samples, detections, outputs, strict=True):
        rescored = fusion.rescore_detections(proposals, output, sample.size)
        verified = rescored[output.rows]
        survives = (verified.scores[:, None] == fusion.suppress_duplicates(rescored).scores).any(1)
        is_annotated = sample.annotations.get_annotated_classes()
        candidates.append(Detections(verified.xyxy, verified.scores * (survives & is_annotated)))
        features.append(compute_fusion_features(proposals, output)[candidates[-1].scores > 0])
    table, ground_truth = DetectionTable.from_detections(candidates), val.build_ground_truth_table()
    order = np.argsort(-table.score, kind="stable")
    matches = match_once(keep_best_pairs(find_overlaps(table[order], ground_truth, 0.5)), ground_truth, len(table))
    return table.label[order], np.concatenate(features)[order], matches >= 0


def build_fused_table(fusion: Fusion, val: Dataset, detections: _Detections, outputs: _Outputs) -> DetectionTable:
    sizes = [sample.size for sample in val.samples]
    return DetectionTable.from_detections(list(map(fusion, detections, outputs, sizes)))


def _compute_aps(fusion: Fusion, val: Dataset, detections: _Detections, outputs: _Outputs) -> Array:
    table = build_fused_table(fusion, val, detections, outputs)
    return np.nan_to_num(compute_mean_ap(table, val.build_ground_truth_table(), len(val.classes))[1])


def fit_fusion(val: Dataset, detections: _Detections, outputs: _Outputs) -> Fusion:
    """For each class, weights that make the fused score a probability, and the refinement weight of the best AP.

    A class whose AP does not improve keeps the detector's scores and boxes.
    """
    count = len(val.classes)
    candidates = [Fusion([None] * count, [0.0] * count)]
    for refinement_weight in _REFINEMENT_WEIGHTS:
        prior = Fusion([_PRIOR.tolist()] * count, [refinement_weight] * count)
        labels, features, targets = _build_training_set(prior, val, detections, outputs)
        pooled, masks = _fit_logistic(features, targets, _PRIOR, 1.0), labels == np.arange(count)[:, None]
        weights = [_fit_logistic(features[mask], targets[mask], pooled, _POOLING_STRENGTH).tolist() for mask in masks]
        candidates.append(Fusion(weights, prior.refinement_weights))
    aps = [_compute_aps(fusion, val, detections, outputs) for fusion in candidates]
    best = [(label, candidates[index]) for label, index in enumerate(np.argmax(aps, 0))]
    return Fusion([fusion.weights[i] for i, fusion in best], [fusion.refinement_weights[i] for i, fusion in best])


def filter_outputs_by_score(min_score: float, detections: _Detections, outputs: _Outputs) -> _Outputs:
    pairs = zip(detections, outputs, strict=True)
    return [output[proposals.scores[output.rows].max(1, initial=0) >= min_score] for proposals, output in pairs]


def select_min_score(fusion: Fusion, val: Dataset, detections: _Detections, outputs: _Outputs) -> float:
    """The highest detector score below which skipping the verifier costs at most `_MAX_MAP_LOSS`."""
    min_ap_sum = _compute_aps(fusion, val, detections, outputs).sum() - _MAX_MAP_LOSS * val.find_used_classes().sum()
    for min_score in _MIN_SCORES:
        filtered = filter_outputs_by_score(min_score, detections, outputs)
        if _compute_aps(fusion, val, detections, filtered).sum() >= min_ap_sum:
            return min_score
    return MIN_SCORE
