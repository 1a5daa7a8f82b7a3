"""A `[timm]` layer as ONNX nodes. Tracing needs torch, so this module is imported only for such a layer."""

from functools import lru_cache

import onnx
import torch
from onnx import numpy_helper

from codebrim_tools.darknet_cfg.graph import Backbone, Graph
from codebrim_tools.darknet_cfg.weights import ConvWeights, wrap_backbone_values
from codebrim_tools.modeling.crop_serialization import export_tensors, trace_onnx_graph
from codebrim_tools.modeling.timm_backbone import TimmBackbone
from codebrim_tools.structures.boxes import Size
from codebrim_tools.system.errors import CodebrimError

_PREFIX = "timm/"


@lru_cache(maxsize=8)
def trace_backbone(layer: Backbone, size: Size) -> bytes:
    """An ONNX model without weights, for one image of `size`."""
    backbone = TimmBackbone.from_weights(layer, wrap_backbone_values(torch.zeros(layer.value_count).numpy())).eval()
    try:
        return trace_onnx_graph(backbone, torch.zeros(1, 3, size[1], size[0])).tobytes()
    except torch.onnx.OnnxExporterError as error:
        raise CodebrimError(
            f"--model {layer.name}: cannot be written as ONNX, which inference needs; choose another"
        ) from error


def add_backbone(target: onnx.GraphProto, graph: Graph, weights: ConvWeights, images: str) -> list[str]:
    """Append the backbone of `graph` to `target`, on the NCHW tensor `images`. Returns its feature maps' names."""
    assert graph.backbone
    model = onnx.load_model_from_string(trace_backbone(graph.backbone, graph.size))
    tensors = export_tensors(TimmBackbone.from_weights(graph.backbone, weights))
    for constant in model.graph.initializer:
        if constant.name in tensors:
            constant.CopyFrom(numpy_helper.from_array(tensors[constant.name], constant.name))
    source = onnx.compose.add_prefix_graph(model.graph, _PREFIX, inplace=True)
    target.node.append(onnx.helper.make_node("Identity", [images], [source.input[0].name]))
    target.node.extend(source.node)
    target.initializer.extend(source.initializer)
    return [output.name for output in source.output]
