"""A cfg's graph as a PyTorch module."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from codebrim_tools.darknet_cfg.graph import (
    Backbone,
    Conv,
    Dropout,
    Feature,
    Graph,
    MaxPool,
    Route,
    Shortcut,
    Upsample,
    Yolo,
)
from codebrim_tools.darknet_cfg.weights import BN_EPSILON, ConvWeights, Weights

if TYPE_CHECKING:
    from codebrim_tools.modeling.timm_backbone import TimmBackbone

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": partial(functional.leaky_relu, negative_slope=0.1, inplace=True),
    "relu": partial(functional.relu, inplace=True),
    "relu6": functional.relu6,
    "mish": functional.mish,
    "swish": functional.silu,
    "logistic": torch.sigmoid,
}


class _ConvBlock(nn.Module):
    def __init__(self, layer: Conv, weights: ConvWeights, trainable: bool) -> None:
        super().__init__()
        self.layer = layer
        self.frozen_weights = None if trainable else weights
        initial = weights if trainable else weights.fold_batch_norm()
        self.kernel = nn.Parameter(torch.tensor(initial.kernel), trainable)
        self.bias = nn.Parameter(torch.tensor(initial.bias), trainable)
        self.has_batch_norm = initial.norm is not None
        if initial.norm is not None:
            self.gamma = nn.Parameter(torch.tensor(initial.norm[0]))
            self.mean = nn.Buffer(torch.tensor(initial.norm[1]))
            self.variance = nn.Buffer(torch.tensor(initial.norm[2]))

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        bias = None if self.has_batch_norm else self.bias
        x = functional.conv2d(x, self.kernel, bias, layer.stride, layer.padding, 1, layer.groups)
        if self.has_batch_norm:
            x = functional.batch_norm(x, self.mean, self.variance, self.gamma, self.bias, self.training, eps=BN_EPSILON)
        return _ACTIVATIONS[layer.activation](x)

    def export_weights(self) -> ConvWeights:
        if self.frozen_weights:
            return self.frozen_weights
        norm = torch.stack([self.gamma, self.mean, self.variance]).numpy(force=True) if self.has_batch_norm else None
        return ConvWeights(self.bias.numpy(force=True), norm, self.kernel.numpy(force=True))


def _max_pool(x: Tensor, layer: MaxPool) -> Tensor:
    before, after = layer.padding // 2, layer.padding - layer.padding // 2
    if before != after or 2 * before > layer.size:
        x, before = functional.pad(x, (before, after, before, after), value=-torch.inf), 0
    if layer.stride == 1 and layer.size > 3:  # rows, then columns: 2k comparisons a cell, not k squared
        x = functional.max_pool2d(x, (1, layer.size), 1, (0, before))
        return functional.max_pool2d(x, (layer.size, 1), 1, (before, 0))
    return functional.max_pool2d(x, layer.size, layer.stride, before)


class YoloNetwork(nn.Module):
    """Layers before `frozen` have their batch norm folded in, and are not trained."""

    def __init__(self, graph: Graph, weights: Weights, frozen: int = 0) -> None:
        super().__init__()
        self.graph = graph
        self.blocks = nn.ModuleDict(
            {str(index): _ConvBlock(conv, weights[index], index >= frozen) for index, conv in graph.convs.items()}
        )
        if graph.backbone:
            from codebrim_tools.modeling import timm_backbone  # timm is slow to import

            self.blocks["0"] = timm_backbone.TimmBackbone.from_weights(graph.backbone, weights[0])
        self._last_use = {source: index for index, layer in enumerate(graph.layers) for source in layer.inputs}
        self.to(memory_format=torch.channels_last)

    @property
    def backbone(self) -> "TimmBackbone | None":
        return cast("TimmBackbone", self.blocks["0"]) if self.graph.backbone else None

    def forward(self, images: Tensor) -> list[Tensor]:
        """RGB (B, 3, H, W) in 0..1 gives each head's raw output, (B, anchors * (5 + C), h, w)."""
        outputs, heads = {-1: images}, []
        for index, layer in enumerate(self.graph.layers):
            inputs = [outputs[source] for source in layer.inputs]
            x = inputs[0]
            match layer:
                case Backbone():
                    features = self.blocks[str(index)](x)
                case Feature():
                    x = features[layer.level]
                case Conv():
                    x = self.blocks[str(index)](x)
                case MaxPool():
                    x = _max_pool(x, layer)
                case Route():
                    groups = [tensor.chunk(layer.groups, 1)[layer.group_id] for tensor in inputs]
                    x = torch.cat(groups, 1) if len(groups) > 1 else groups[0]
                case Shortcut():
                    x = _ACTIVATIONS[layer.activation](sum(inputs[1:], x))
                case Upsample():
                    x = functional.interpolate(x, scale_factor=layer.stride)
                case Dropout():
                    x = functional.dropout(x, layer.probability, self.training)
                case Yolo():
                    heads.append(x)
            outputs = {source: tensor for source, tensor in outputs.items() if self._last_use.get(source, 0) > index}
            outputs[index] = x
        return heads

    def export_weights(self) -> Weights:
        return {int(index): block.export_weights() for index, block in self.blocks.items()}  # type: ignore[operator]


def to_network_input(batch: Tensor) -> Tensor:
    """(B, H, W, 3), as uint8 or as floats in 0..1, to the network's input."""
    batch = batch.permute(0, 3, 1, 2)
    return batch / 255 if batch.dtype == torch.uint8 else batch
