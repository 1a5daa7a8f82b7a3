"""Decoding of YOLO heads in PyTorch, for the loss and for inference."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from codebrim_tools.darknet_cfg.graph import Graph, Yolo
from codebrim_tools.modeling.constants import MAX_LOG_SCALE
from codebrim_tools.structures.boxes import Size


class DecodedHeads(NamedTuple):
    """N predictions, ordered by head, row, column and anchor. Coordinates are in pixels of the network input."""

    logits: Tensor  # (B, N, 5 + C)
    scores: Tensor  # (B, N, C) objectness times class probability
    xyxy: Tensor  # (B, N, 4)
    cell_centers: Tensor  # (N, 2)
    max_offsets: Tensor  # (N, 2) of a box center from its cell center
    anchor_sizes: Tensor  # (N, 2)


@cache  # never evicted: captured CUDA graphs hold the addresses
@torch.inference_mode(False)  # a cached tensor may later be saved for a backward pass
def _create_grid(head: Yolo, rows: int, columns: int, input_size: Size, device: torch.device) -> tuple[Tensor, ...]:
    """The last three fields of `DecodedHeads`. They are cached, since a copy to `device` synchronizes the host."""
    cell_size = torch.tensor([input_size[0] / columns, input_size[1] / rows])
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    cell_centers = ((grid + 0.5) * cell_size).repeat_interleave(len(head.anchors), 0)
    max_offsets = (cell_size * head.scale_x_y / 2).expand_as(cell_centers)
    anchor_sizes = torch.tensor(head.anchors, dtype=torch.float32).repeat(rows * columns, 1)
    return tuple(tensor.to(device) for tensor in (cell_centers, max_offsets, anchor_sizes))


def _decode_head(output: Tensor, head: Yolo, input_size: Size) -> DecodedHeads:
    batch_size, _, rows, columns = output.shape
    output = output.float().permute(0, 2, 3, 1).reshape(batch_size, rows * columns * len(head.anchors), -1)
    cell_centers, max_offsets, anchor_sizes = _create_grid(head, rows, columns, input_size, output.device)
    if head.new_coords:  # the last convolution has already applied the sigmoid
        logits, activations, scales = torch.logit(output, 1e-6), output, (2 * output[..., 2:4]).square()
    else:
        logits, activations, scales = output, output.sigmoid(), output[..., 2:4].clamp(max=MAX_LOG_SCALE).exp()
    centers, half_sizes = cell_centers + (2 * activations[..., :2] - 1) * max_offsets, scales * anchor_sizes / 2
    xyxy = torch.cat([centers - half_sizes, centers + half_sizes], -1)
    scores = activations[..., 4:5] * activations[..., 5:]
    return DecodedHeads(logits, scores, xyxy, cell_centers, max_offsets, anchor_sizes)


def decode_heads(outputs: list[Tensor], graph: Graph, input_size: Size) -> DecodedHeads:
    """`outputs` has one tensor (B, anchors * (5 + C), h, w) for each of `graph.heads`."""
    decoded = [_decode_head(output, head, input_size) for output, head in zip(outputs, graph.heads, strict=True)]
    return DecodedHeads(*(torch.cat(tensors, -2) for tensors in zip(*decoded, strict=True)))
