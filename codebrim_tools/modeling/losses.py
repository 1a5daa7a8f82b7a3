"""The built-in engine's loss. It trains the same outputs as darknet's, in far fewer steps.

Each target is assigned to the predictions (a cell and an anchor) that fit it best, among those that can reach its
center. Objectness learns the IoU, so that scores rank accurate boxes first. Class targets are multi-hot.

No shape depends on a tensor's values, so the host never waits for the device. B is the number of images, M of padded
targets, K of candidate predictions for each target, N of predictions and C of classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from codebrim_tools.artifacts.detector_recipe import DetectorRecipe
from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.modeling.box_decoding import DecodedHeads, decode_heads
from codebrim_tools.structures.boxes import Size

ANCHORS_PER_BOX = 8
_MAX_ANCHOR_RATIO = 4.0
_EPSILON = 1e-7


class PaddedTargets(NamedTuple):
    cxcywh: Tensor  # (B, M, 4) in pixels of the network input
    labels: Tensor  # (B, M, C) float
    is_valid: Tensor  # (B, M) bool, False for padding


def pad_targets(targets: list[tuple[Tensor, Tensor]]) -> PaddedTargets:
    """`targets` holds each image's `cxcywh` and `labels`. Padding boxes have an area, so their loss is finite."""
    shape = len(targets), max(1, *(len(cxcywh) for cxcywh, _ in targets))
    class_count = targets[0][1].shape[1]
    padded = PaddedTargets(
        torch.ones(*shape, 4), torch.zeros(*shape, class_count), torch.zeros(shape, dtype=torch.bool)
    )
    for index, (cxcywh, labels) in enumerate(targets):
        rows = index, slice(len(cxcywh))
        padded.cxcywh[rows], padded.labels[rows], padded.is_valid[rows] = cxcywh, labels, True
    return padded


class DetectionLoss(nn.Module):
    def __init__(
        self, graph: Graph, annotated_classes: tuple[bool, ...] | None = None, recipe: DetectorRecipe | None = None
    ) -> None:
        """The logits of a class that is False in `annotated_classes` get no gradient. None annotates every class."""
        super().__init__()
        self.graph, self.recipe = graph, recipe or DetectorRecipe()
        self.class_mask = nn.Buffer(torch.tensor(annotated_classes or (True,) * graph.classes))

    def forward(
        self,
        heads: list[Tensor],
        size: Size,
        targets: PaddedTargets | list[tuple[Tensor, Tensor]],
        image_classes: Tensor | None = None,
    ) -> Tensor:
        """`size` is the input size. `image_classes` (B, C) bool: the classes that each image annotates, or all."""
        targets = pad_targets(targets) if isinstance(targets, list) else targets
        decoded = decode_heads(heads, self.graph, size)
        candidates = list_candidates(heads, self.graph, size, targets.cxcywh)
        quality = assign_targets(decoded, candidates, targets)
        objectness = torch.zeros_like(decoded.logits[..., 4]).scatter_add(1, candidates.flatten(1), quality.flatten(1))
        class_mask: Tensor = self.class_mask
        if image_classes is None:
            loss = binary_cross_entropy_with_logits(decoded.logits[..., 4], objectness, reduction="sum")
        else:
            loss = _compute_masked_objectness_loss(decoded.logits, objectness, image_classes)
            class_mask = class_mask & image_classes[:, None, None]
        box_loss = _compute_diou_loss(gather_predictions(decoded.xyxy, candidates), targets.cxcywh[:, :, None])
        class_logits = gather_predictions(decoded.logits[..., 5:], candidates)
        labels = targets.labels[:, :, None].expand_as(class_logits)
        class_loss = binary_cross_entropy_with_logits(class_logits, labels, reduction="none")
        positive_loss = self.recipe.box_weight * box_loss + self.recipe.class_weight * (class_loss * class_mask).sum(3)
        loss = self.recipe.objectness_weight * loss + (quality * positive_loss).sum()
        return loss / quality.sum().clamp(min=len(quality))


def gather_predictions(values: Tensor, candidates: Tensor) -> Tensor:
    """The rows `candidates` (B, M, K) of `values` (B, N, D), as (B, M, K, D)."""
    indices = candidates.flatten(1)[..., None].expand(-1, -1, values.shape[2])
    return values.gather(1, indices).unflatten(1, candidates.shape[1:])


def _get_corners(cxcywh: Tensor) -> tuple[Tensor, Tensor]:
    centers, half_sizes = cxcywh[..., :2], cxcywh[..., 2:] / 2
    return centers - half_sizes, centers + half_sizes


def _multiply_sides(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # the backward pass of `prod` reads a zero count on the host


def compute_target_iou(xyxy: Tensor, cxcywh: Tensor) -> Tensor:
    """The elementwise IoU of predictions `xyxy` and targets `cxcywh`, which broadcast."""
    (start, end), (target_start, target_end) = xyxy.chunk(2, -1), _get_corners(cxcywh)
    intersection = _multiply_sides((end.minimum(target_end) - start.maximum(target_start)).clamp(min=0))
    return intersection / (_multiply_sides(end - start) + _multiply_sides(cxcywh[..., 2:]) - intersection + _EPSILON)


def _compute_diou_loss(xyxy: Tensor, cxcywh: Tensor) -> Tensor:
    """As torchvision's `distance_box_iou_loss`, whose boolean indexing synchronizes the host."""
    (start, end), (target_start, target_end) = xyxy.chunk(2, -1), _get_corners(cxcywh)
    squared_diagonal = (end.maximum(target_end) - start.minimum(target_start)).square().sum(-1)
    squared_distance = ((start + end) / 2 - cxcywh[..., :2]).square().sum(-1)
    return 1 - compute_target_iou(xyxy, cxcywh) + squared_distance / (squared_diagonal + _EPSILON)


def _compute_masked_objectness_loss(logits: Tensor, objectness: Tensor, image_classes: Tensor) -> Tensor:
    """`logits` is (B, N, 5 + C), and `objectness` (B, N) is the target.

    All classes share the objectness. In an image with unannotated classes, an unassigned prediction may be a defect of
    one of those, so its loss is that of its best annotated score: -log(1 - objectness * class probability).
    """
    loss = binary_cross_entropy_with_logits(logits[..., 4], objectness, reduction="none")
    class_logits = logits[..., 5:].masked_fill(~image_classes[:, None], -1e4).amax(2)
    log_absent = torch.logaddexp(logsigmoid(-logits[..., 4]), logsigmoid(logits[..., 4]) + logsigmoid(-class_logits))
    is_uncertain = (objectness == 0) & ~image_classes.all(1, keepdim=True)
    return torch.where(is_uncertain, -log_absent, loss).sum()


def _list_nearest_cells(centers: Tensor, input_length: int, cell_count: int, scale_x_y: float) -> Tensor:
    """Along one axis, the indices (B, M, W) of a window that holds every cell that can reach `centers` (B, M)."""
    window_length = min(int(scale_x_y) + 1, cell_count)
    first_cells = (centers * (cell_count / input_length) - window_length / 2).round().long()
    return first_cells.clamp(0, cell_count - window_length)[..., None] + torch.arange(
        window_length, device=centers.device
    )


def list_candidates(heads: list[Tensor], graph: Graph, size: Size, cxcywh: Tensor) -> Tensor:
    """The indices (B, M, K), into `DecodedHeads`, of the predictions in the cells around each target's center."""
    candidates, first_index = [], 0
    for output, head in zip(heads, graph.heads, strict=True):
        (row_count, column_count), anchor_count = output.shape[2:], len(head.anchors)
        columns = _list_nearest_cells(cxcywh[..., 0], size[0], column_count, head.scale_x_y)
        rows = _list_nearest_cells(cxcywh[..., 1], size[1], row_count, head.scale_x_y)
        cells = rows[..., None] * column_count + columns[..., None, :]
        anchors = torch.arange(first_index, first_index + anchor_count, device=cxcywh.device)
        candidates.append((cells[..., None] * anchor_count + anchors).flatten(2))
        first_index += row_count * column_count * anchor_count
    return torch.cat(candidates, 2)


def _equals_prediction_maximum(values: Tensor, candidates: Tensor, prediction_count: int) -> Tensor:
    """Where the non-negative `values` (B, M, K) are the highest among those of the same prediction."""
    indices = candidates.flatten(1)
    maxima = values.new_zeros(len(values), prediction_count).scatter_reduce(1, indices, values.flatten(1), "amax")
    return values == maxima.gather(1, indices).view_as(values)


@torch.no_grad()
def assign_targets(decoded: DecodedHeads, candidates: Tensor, targets: PaddedTargets) -> Tensor:
    """The objectness targets (B, M, K) of `candidates`: 0 where the prediction is not assigned to that target."""
    cxcywh, labels = targets.cxcywh[:, :, None], targets.labels[:, :, None]
    offsets = (cxcywh[..., :2] - decoded.cell_centers[candidates]).abs()
    is_reachable = (offsets <= decoded.max_offsets[candidates]).all(3) & targets.is_valid[..., None]
    size_ratios = (cxcywh[..., 2:] / decoded.anchor_sizes[candidates]).log().abs().amax(3).exp()
    min_ratios = size_ratios.masked_fill(~is_reachable, torch.inf).amin(2, keepdim=True)
    is_eligible = is_reachable & (size_ratios <= min_ratios.clamp(min=_MAX_ANCHOR_RATIO))

    iou = compute_target_iou(gather_predictions(decoded.xyxy, candidates), cxcywh).clamp(min=0.01) * is_eligible
    scores = (gather_predictions(decoded.scores, candidates) * labels).amax(3).clamp(min=0)
    alignment = (scores + 1e-9).sqrt() * iou**4
    top_alignments = alignment.topk(min(ANCHORS_PER_BOX, candidates.shape[2])).values
    alignment = alignment * (alignment >= top_alignments[..., -1:])
    quality = alignment / (top_alignments[..., :1] + 1e-30) * iou.amax(2, keepdim=True)

    # Of several targets, a prediction takes the one with the highest IoU, and of those the first.
    prediction_count = decoded.xyxy.shape[1]
    has_best_iou = _equals_prediction_maximum(iou * (alignment > 0), candidates, prediction_count)
    priorities = torch.arange(candidates.shape[1], 0, -1, dtype=iou.dtype, device=iou.device)[:, None] * has_best_iou
    return quality * (has_best_iou & _equals_prediction_maximum(priorities, candidates, prediction_count))
