"""The segmenter's networks to and from its file."""

from typing import Any

import torch

from codebrim_tools.artifacts.model_file import GRAPH_TENSOR, make_damaged_model_error
from codebrim_tools.artifacts.segmenter_model import (
    DETAIL_SIZE_MULTIPLE,
    DETAIL_TILE_SIZE,
    SegmenterFile,
    SegmenterMetadata,
    quantize_tensors,
)
from codebrim_tools.modeling.crop_serialization import export_tensors, trace_onnx_graph
from codebrim_tools.modeling.segmenter import ContextNetwork, DetailNetwork
from codebrim_tools.structures.boxes import Array

Networks = dict[str, ContextNetwork | DetailNetwork]  # `context`, and `detail` if there is a thin class

_DETAIL_AXES = {
    axis: DETAIL_SIZE_MULTIPLE * torch.export.Dim(name, min=4) for axis, name in ((1, "rows"), (2, "columns"))
}
_EXPORT_OPTIONS: dict[str, dict[str, Any]] = {
    "context": {"output_names": ["logits", "embedding"]},
    "detail": {"output_names": ["logits"], "dynamic_shapes": (_DETAIL_AXES,)},
}


def create_networks(metadata: SegmenterMetadata, pretrained: bool = False) -> Networks:
    networks: Networks = {"context": ContextNetwork(len(metadata.inspected_classes), metadata.context_size, pretrained)}
    if metadata.thin_classes:
        networks["detail"] = DetailNetwork(len(metadata.thin_classes), pretrained)
    return networks


def load_networks(file: SegmenterFile) -> Networks:
    networks = create_networks(file.metadata)
    for name, network in networks.items():
        tensors = file.read_network_tensors(name)
        try:
            network.load_state_dict({key: torch.tensor(value) for key, value in tensors.items() if key != GRAPH_TENSOR})
        except RuntimeError as error:
            raise make_damaged_model_error(file.path, error) from error
    return networks


def transfer_weights(source: SegmenterFile, metadata: SegmenterMetadata) -> Networks:
    """Networks for `metadata` that start from those of `source`. Classes are matched by name."""
    networks = create_networks(metadata, pretrained=bool(metadata.thin_classes and not source.metadata.thin_classes))
    for name, source_network in load_networks(source).items():
        if name not in networks:
            continue
        source_classes, classes = (
            entry.thin_classes if name == "detail" else entry.inspected_classes for entry in (source.metadata, metadata)
        )
        shared_classes, source_tensors = (
            [label for label in classes if label in source_classes],
            source_network.state_dict(),
        )
        rows, source_rows = ([names.index(label) for label in shared_classes] for names in (classes, source_classes))
        for key, tensor in networks[name].state_dict().items():
            value = source_tensors[key]
            if key.startswith(("head.", "coarse_head.")):
                tensor.unflatten(0, (len(classes), -1))[rows] = value.unflatten(0, (len(source_classes), -1))[
                    source_rows
                ]
            else:
                tensor.copy_(value)
    return networks


def export_networks(networks: Networks, metadata: SegmenterMetadata) -> dict[str, Array]:
    """The tensors of a segmenter file."""
    tensors: dict[str, Array] = {}
    for name, network in networks.items():
        network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
        size = DETAIL_TILE_SIZE if name == "detail" else metadata.context_size
        example = torch.zeros((1, size, size, 3), dtype=torch.uint8)
        graph = trace_onnx_graph(network, example, input_names=["images"], **_EXPORT_OPTIONS[name])
        weights = quantize_tensors(export_tensors(network)) if name == "context" else export_tensors(network)
        tensors |= {f"{name}.{key}": value for key, value in (weights | {GRAPH_TENSOR: graph}).items()}
    return tensors
