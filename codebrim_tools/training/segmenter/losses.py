"""The segmenter's losses, on target maps whose values are defined in `targets`. None synchronizes with the host."""

import torch
from torch import Tensor
from torch.nn import functional

from codebrim_tools.training.segmenter.targets import BAG, IGNORED, NEGATIVE, POSITIVE, UNANNOTATED

_UNANNOTATED_WEIGHT, _CONFIDENT_THIN_WEIGHT = 0.15, 0.04
_THIN_BAG_FRACTION, _AREA_BAG_FRACTION = 0.005, 0.4  # of a bag's positions, which must be positive
_HARD_NEGATIVE_FRACTION = 0.002


def _average_top_logits(logits: Tensor, selected: Tensor, fraction: Tensor | float) -> Tensor:
    """(B, C): the mean of the highest `fraction` of the `selected` logits; 0 where none is selected."""
    counts = (selected.sum((2, 3)) * fraction).ceil()[..., None]
    ranked = logits.masked_fill(~selected, -1e4).flatten(2).sort(descending=True).values
    is_top = torch.arange(ranked.shape[2], device=logits.device) < counts
    return (ranked * is_top).sum(2) / counts[..., 0].clamp(min=1)


def _average(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def apply_pseudo_labels(targets: Tensor, teacher_logits: Tensor) -> Tensor:
    """Inside bags, the teacher's confident positives and negatives become targets."""
    labels = torch.where(teacher_logits > 0.4, POSITIVE, torch.where(teacher_logits < -3, NEGATIVE, IGNORED))
    return torch.where(targets == BAG, labels, targets)


def compute_mask_loss(logits: Tensor, targets: Tensor, pixel_targets: Tensor, thin_classes: Tensor) -> Tensor:
    """Cross-entropy and Dice on `pixel_targets`, and multiple-instance terms on `targets`; all are (B, C, H, W).

    An unannotated position is a weak negative while the network scores it below 0.5, so that vegetation and edges stay
    background. Above that it has no weight, or very little for a thin class, so an unlabelled defect is not unlearned.
    """
    is_positive = (pixel_targets == POSITIVE).float()
    is_known = (pixel_targets <= POSITIVE).float()
    is_presumed_negative = ((pixel_targets == UNANNOTATED) | (pixel_targets == BAG)) & (logits < 0)
    weights = is_known * (1 + is_positive * thin_classes[:, None, None]) + _UNANNOTATED_WEIGHT * is_presumed_negative
    weights += _CONFIDENT_THIN_WEIGHT * ((pixel_targets == UNANNOTATED) & (logits >= 0) & thin_classes[:, None, None])
    entropy = functional.binary_cross_entropy_with_logits(logits, is_positive, weights, reduction="none").mean(
        (0, 2, 3)
    )
    probabilities = logits.sigmoid() * is_known
    overlap, total = ((probabilities * is_positive).sum((0, 2, 3)), (probabilities + is_positive).sum((0, 2, 3)))
    dice = 1 - (2 * overlap + 10) / (total + 10)

    is_bag = targets == BAG
    fractions = torch.where(thin_classes, _THIN_BAG_FRACTION, _AREA_BAG_FRACTION)
    # The bound keeps a wrongly labelled cell from dominating the gradient.
    bag_loss = 2 * (1 - _average_top_logits(logits, is_bag, fractions).sigmoid().clamp(min=1e-6) ** 0.5)
    is_clean = (targets == NEGATIVE) & (functional.max_pool2d((targets != NEGATIVE).float(), 9, 1, 4) == 0)
    negative_loss = functional.softplus(_average_top_logits(logits, is_clean, _HARD_NEGATIVE_FRACTION))
    instance_loss = 0.25 * _average(bag_loss, is_bag.any((2, 3))) + 0.4 * _average(negative_loss, is_clean.any((2, 3)))
    return (entropy * torch.where(thin_classes, 4, 2) + dice).mean() + instance_loss
