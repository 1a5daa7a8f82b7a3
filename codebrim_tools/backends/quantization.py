"""8-bit quantization of a model's convolutions. A run stores only the ranges of their inputs."""

import copy
from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from codebrim_tools.artifacts.tuning import ActivationRanges
from codebrim_tools.backends.darknet_onnx import OnnxGraphBuilder
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.structures.boxes import Array

_HEADROOM = 1.3  # clipping large activations costs more accuracy than a coarser step
_WEIGHT_LEVELS = 63  # 7 bits: CPUs without VNNI overflow on 8, and would give other results than were measured


def _list_convolutions(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type == "Conv"]


def measure_ranges(model: onnx.ModelProto, batches: list[Array]) -> ActivationRanges:
    """For each convolution, the range of its input: a little over the mean of its ranges in `batches`."""
    probe, inputs = copy.deepcopy(model), [node.input[0] for node in _list_convolutions(model)]
    del probe.graph.output[:]
    add = OnnxGraphBuilder(probe.graph, "range")
    outputs = [add(op_type, name, keepdims=0) for name in inputs for op_type in ("ReduceMin", "ReduceMax")]
    probe.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in outputs)
    compiled = OpenVinoModel.compile(probe)
    means = _HEADROOM * np.mean([compiled(batch) for batch in batches], 0).reshape(-1, 2)
    means[0] = np.quantile([compiled(np.full_like(batches[0], level))[:2] for level in (0, 255)], (0, 1))  # any image
    return [(min(low, 0.0), max(high, 1e-6)) for low, high in means.tolist()]


def _round_preserving_sums(kernel: Array) -> Array:
    """Round so that each window's weights keep their sum: neighbouring pixels are alike, so its error counts most."""
    exact = kernel.reshape(*kernel.shape[:2], -1)
    levels = np.floor(exact)
    round_up_counts = (exact - levels).sum(2, keepdims=True).round()
    levels += np.argsort(np.argsort(levels - exact, 2), 2) < round_up_counts
    return levels.reshape(kernel.shape).astype(np.int8)


def _propagate_ranges(spans: dict[str, tuple[float, float]], nodes: list[onnx.NodeProto]) -> None:
    """Extend `spans` backwards through Slice, Concat and MaxPool nodes, which are faster on 8-bit tensors."""
    consumer_ranges: dict[str, ActivationRanges] = defaultdict(list)
    for node in reversed(nodes):
        for name in node.output:
            if name not in spans and (required := consumer_ranges[name]) and all(required):
                spans[name] = min(span[0] for span in required if span), max(span[1] for span in required if span)
        output_range = next((spans[name] for name in node.output if name in spans), None)
        for name in node.input:
            consumer_ranges[name].append(output_range if node.op_type in ("Slice", "Concat", "MaxPool") else None)


def quantize_model(model: onnx.ModelProto, ranges: ActivationRanges) -> onnx.ModelProto:
    """A copy in ONNX's QDQ form. A convolution whose range is None stays in floating point."""
    result = copy.deepcopy(model)
    graph, nodes = result.graph, list(copy.deepcopy(model.graph.node))
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions = zip(_list_convolutions(model), ranges, strict=True)
    selected = [(node, span) for node, span in convolutions if span and node.input[1] in constants]
    spans, kernels = {node.input[0]: span for node, span in selected}, {node.input[1] for node, _ in selected}
    _propagate_ranges(spans, nodes)
    del graph.node[:], graph.initializer[:]
    graph.initializer.extend(tensor for name, tensor in constants.items() if name not in kernels)
    add, quantized_names = OnnxGraphBuilder(graph, "int8_"), {}
    for name in sorted(kernels):
        kernel = numpy_helper.to_array(constants[name])
        steps = np.maximum(np.abs(kernel).max((1, 2, 3)), 1e-12) / np.float32(_WEIGHT_LEVELS)
        levels = _round_preserving_sums(kernel / steps[:, None, None, None])
        quantized_names[name] = add("DequantizeLinear", levels, steps, np.zeros(len(steps), np.int8), axis=0)
    for node in nodes:
        # Every consumer takes the quantized tensor, so that it is never held in floating point as well.
        node.input[:] = [quantized_names.get(name, name) for name in node.input]
        graph.node.append(node)
        for name in spans.keys() & set(node.output):
            low, high = spans[name]
            step = np.float32((high - low) / 255)
            zero_point = np.uint8(round(-low / step))
            quantized = add("QuantizeLinear", name, step, zero_point)
            quantized_names[name] = add("DequantizeLinear", quantized, step, zero_point)
    return result
