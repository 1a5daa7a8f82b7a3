"""A cfg's graph as an ONNX model."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from codebrim_tools.darknet_cfg.graph import Conv, Feature, Graph, Layer, MaxPool, Route, Shortcut, Upsample, Yolo
from codebrim_tools.darknet_cfg.weights import ConvWeights, Weights
from codebrim_tools.structures.boxes import Array

OPSET = 18
IR_VERSION = 10


class OnnxGraphBuilder:
    """Appends nodes to an ONNX graph. An input is a tensor's name, or an array, which becomes a constant."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph, self.prefix, self.count = graph, prefix, 0

    def _create_name(self) -> str:
        self.count += 1
        return f"{self.prefix}{self.count}"

    def __call__(self, op_type: str, *inputs: str | Array | np.generic, output: str = "", **attributes: Any) -> str:
        names = []
        for operand in inputs:
            names.append(operand if isinstance(operand, str) else self._create_name())
            if not isinstance(operand, str):
                self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), names[-1]))
        output = output or self._create_name()
        self.graph.node.append(helper.make_node(op_type, names, [output], **attributes))
        return output


def _add_activation(add: OnnxGraphBuilder, x: str, activation: str) -> str:
    match activation:
        case "leaky":
            return add("LeakyRelu", x, alpha=0.1)
        case "relu6":
            return add("Clip", x, np.float32(0), np.float32(6))
        case "swish":
            return add("Mul", x, add("Sigmoid", x))
        case "linear":
            return x
    return add({"relu": "Relu", "mish": "Mish", "logistic": "Sigmoid"}[activation], x)


def _add_layer(
    add: OnnxGraphBuilder, layer: Layer, inputs: list[str], channels: list[int], weights: ConvWeights | None
) -> str:
    x = inputs[0]
    match layer:
        case Conv() if weights:
            folded = weights.fold_batch_norm()
            window: dict[str, Any] = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4, "group": layer.groups}
            return _add_activation(add, add("Conv", x, folded.kernel, folded.bias, **window), layer.activation)
        case MaxPool():
            pads = [layer.padding // 2] * 2 + [layer.padding - layer.padding // 2] * 2
            return add("MaxPool", x, kernel_shape=[layer.size] * 2, strides=[layer.stride] * 2, pads=pads)
        case Route():
            if layer.groups > 1:
                group_range = np.array([[layer.group_id], [layer.group_id + 1]])
                bounds = [group_range * (count // layer.groups) for count in channels]
                inputs = [add("Slice", name, *bound, np.array([1])) for name, bound in zip(inputs, bounds, strict=True)]
            return add("Concat", *inputs, axis=1) if len(inputs) > 1 else inputs[0]
        case Shortcut():
            for other in inputs[1:]:
                x = add("Add", x, other)
            return _add_activation(add, x, layer.activation)
        case Upsample():
            scales = np.array([1, 1, layer.stride, layer.stride], np.float32)
            return add("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return x  # dropout, yolo, and the layers of a timm backbone


def convert_darknet_to_onnx(graph: Graph, weights: Weights, float_input: bool = False) -> onnx.ModelProto:
    """The input `photo` is RGB (1, H, W, 3): uint8, or in 0..1 with `float_input`. The outputs are the raw heads."""
    element_type, shape = TensorProto.FLOAT if float_input else TensorProto.UINT8, [1, *graph.size[::-1], 3]
    model = helper.make_model(
        helper.make_graph([], "detector", [helper.make_tensor_value_info("photo", element_type, shape)], []),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    add = OnnxGraphBuilder(model.graph, "t")
    scaled = "photo" if float_input else add("Mul", add("Cast", "photo", to=TensorProto.FLOAT), np.float32(1 / 255))
    tensors = {-1: add("Transpose", scaled, perm=[0, 3, 1, 2])}
    features: list[str] = []
    if graph.backbone:
        from codebrim_tools.backends.timm_onnx import add_backbone  # imports torch

        features = add_backbone(model.graph, graph, weights[0], tensors[-1])
    for index, layer in enumerate(graph.layers):
        channels = [graph.layers[source].shape[0] for source in layer.inputs] if isinstance(layer, Route) else []
        inputs = [features[layer.level]] if isinstance(layer, Feature) else [tensors[source] for source in layer.inputs]
        tensors[index] = _add_layer(add, layer, inputs, channels, weights.get(index))
        if isinstance(layer, Yolo):
            head = add("Identity", tensors[index], output=f"head{len(model.graph.output)}")
            model.graph.output.append(helper.make_tensor_value_info(head, TensorProto.FLOAT, [1, *layer.shape]))
    return model
