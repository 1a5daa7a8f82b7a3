"""darknet's .weights: a header, then float32 arrays for each convolution in cfg order, with no shapes or checksum."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from codebrim_tools.darknet_cfg.graph import Conv, Graph
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError

BN_EPSILON = 1e-5
HEADER_BYTES = 20


@dataclass
class ConvWeights:
    bias: Array  # (out,); batch norm's beta where there is one
    norm: Array | None  # (3, out): batch norm's gamma, mean and variance
    kernel: Array  # (out, in / groups, size, size)

    def fold_batch_norm(self) -> "ConvWeights":
        """The same function without batch norm."""
        if self.norm is None:
            return self
        gamma, mean, variance = self.norm
        scale = gamma / np.sqrt(variance + BN_EPSILON)
        return ConvWeights(self.bias - mean * scale, None, self.kernel * scale[:, None, None, None])


Weights = dict[int, ConvWeights]  # by layer index


def wrap_backbone_values(values: Array) -> ConvWeights:
    """The weights of a `[timm]` layer: `kernel` is all its tensors as one flat array."""
    return ConvWeights(values[:0], None, values)


def _count_floats(conv: Conv) -> int:
    return conv.shape[0] * (4 if conv.batch_norm else 1) + math.prod(conv.kernel_shape)


def compute_file_size(graph: Graph) -> int:
    backbone_count = graph.backbone.value_count if graph.backbone else 0
    return HEADER_BYTES + 4 * (backbone_count + sum(map(_count_floats, graph.convs.values())))


def read_weights(path: Path, graph: Graph, partial: bool = False) -> Weights:
    """Read a file that fits `graph` exactly or, if `partial`, its first layers exactly, as `yolov4.conv.137` does."""
    if not path.is_file():
        raise CodebrimError(f"{path}: no such weights file; check the path")
    data = path.read_bytes()
    major, minor, _ = struct.unpack("<3i", data[:12]) if len(data) >= HEADER_BYTES else (-1, 0, 0)
    if not (0 <= major < 10 and 0 <= minor < 10):
        raise CodebrimError(f"{path}: not a darknet weights file (empty, or a saved web page?); download it again")
    start = HEADER_BYTES if major * 10 + minor >= 2 else HEADER_BYTES - 4
    values = np.frombuffer(data, "<f4", (len(data) - start) // 4, start)
    weights: Weights = {}
    offset = 0
    if graph.backbone:
        offset = graph.backbone.value_count
        weights[0] = wrap_backbone_values(values[:offset])
    for index, conv in graph.convs.items():
        layer = values[offset : offset + _count_floats(conv)]
        if len(layer) < _count_floats(conv):
            break
        offset += len(layer)
        filters = conv.shape[0]
        norm = layer[filters : 4 * filters].reshape(3, filters) if conv.batch_norm else None
        kernel = layer[-math.prod(conv.kernel_shape) :].reshape(conv.kernel_shape)
        weights[index] = ConvWeights(layer[:filters], norm, kernel)
    if start + 4 * offset != len(data) or not weights or not (partial or weights.keys() >= graph.convs.keys()):
        raise CodebrimError(
            f"{path}: {len(data):,} bytes, but the cfg needs {compute_file_size(graph):,}: "
            "the file is cut off, or belongs to another network or class count"
        )
    if not np.isfinite(values).all():
        raise CodebrimError(f"{path}: holds NaN or infinite weights, so its training diverged; use an earlier file")
    return weights


def encode_weights(weights: Weights, seen: int = 0) -> bytes:
    """`seen` counts the images trained on; darknet resumes at iteration `seen / batch`."""
    arrays = (array for _, layer in sorted(weights.items()) for array in (layer.bias, layer.norm, layer.kernel))
    header = struct.pack("<3iQ", 0, 2, 5, seen)
    return b"".join([header, *(array.astype("<f4").tobytes() for array in arrays if array is not None)])
