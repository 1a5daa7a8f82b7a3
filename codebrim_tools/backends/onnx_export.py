"""ONNX files for other programs, and running such a file in ONNX Runtime."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from codebrim_tools.backends.darknet_onnx import OnnxGraphBuilder
from codebrim_tools.darknet_cfg.graph import Graph, Yolo
from codebrim_tools.modeling.constants import MAX_LOG_SCALE
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError


def _decode_head(add: OnnxGraphBuilder, output: str, head: Yolo, graph: Graph) -> tuple[str, str]:
    """`modeling.box_decoding` in ONNX operators: xyxy (1, N, 4) in fractions of the input, and scores (1, N, C)."""
    _, rows, columns = head.shape
    anchors, width = len(head.anchors), 5 + head.classes
    predictions = add("Transpose", add("Reshape", output, np.array([anchors, width, rows * columns])), perm=[0, 2, 1])
    activations = predictions if head.new_coords else add("Sigmoid", predictions)

    def slice_channels(tensor: str, start: int, end: int) -> str:
        return add("Slice", tensor, np.array([start]), np.array([end]), np.array([2]))

    cells, grid = np.indices((rows, columns))[::-1].reshape(2, -1).T, np.array([columns, rows])
    cell_origins = ((cells + 0.5 - 0.5 * head.scale_x_y) / grid).astype(np.float32)
    offsets = add("Mul", slice_channels(activations, 0, 2), (head.scale_x_y / grid).astype(np.float32))
    centers, raw_sizes = add("Add", offsets, cell_origins), slice_channels(predictions, 2, 4)
    if head.new_coords:
        scales = add("Mul", add("Mul", raw_sizes, raw_sizes), np.float32(4))
    else:
        scales = add("Exp", add("Min", raw_sizes, np.float32(MAX_LOG_SCALE)))
    half_sizes = add("Mul", scales, (np.array(head.anchors)[:, None] / graph.size / 2).astype(np.float32))
    corners = add("Concat", add("Sub", centers, half_sizes), add("Add", centers, half_sizes), axis=2)
    scores = add("Mul", slice_channels(activations, 4, 5), slice_channels(activations, 5, width))
    return add("Reshape", corners, np.array([1, -1, 4])), add("Reshape", scores, np.array([1, -1, head.classes]))


def add_decoding(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    """Insert the outputs `boxes` and `scores` before the raw heads of `model`, in place."""
    add, heads = OnnxGraphBuilder(model.graph, "export"), list(model.graph.output)
    decoded = [_decode_head(add, output.name, head, graph) for output, head in zip(heads, graph.heads, strict=True)]
    box_count = sum(len(head.anchors) * head.shape[1] * head.shape[2] for head in graph.heads)
    for index, (name, width) in enumerate((("boxes", 4), ("scores", graph.classes))):
        add("Concat", *(tensors[index] for tensors in decoded), axis=1, output=name)
        model.graph.output.insert(index, helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, box_count, width]))
    return model


def add_preprocessing_and_decoding(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    """`add_decoding`, and a resize so that `model` accepts any image size, unless `graph` letterboxes."""
    add = OnnxGraphBuilder(add_decoding(model, graph).graph, "resize")
    if not graph.letterbox:
        any_size_input = helper.make_tensor_value_info("photo", TensorProto.UINT8, [1, "height", "width", 3])
        model.graph.input[0].CopyFrom(any_size_input)
        transpose = next(node for node in model.graph.node if node.op_type == "Transpose")
        index, resized, transpose.output[0] = list(model.graph.node).index(transpose), transpose.output[0], "any_size"
        sizes = np.array([1, 3, *graph.size[::-1]])
        add("Resize", "any_size", "", "", sizes, output=resized, mode="linear", antialias=1)
        model.graph.node.insert(index + 1, model.graph.node.pop())
    return model


def serialize_with_metadata(model: onnx.ModelProto, entries: dict[str, str]) -> bytes:
    helper.set_model_props(model, entries)
    model.producer_name = "codebrim-tools"
    return model.SerializeToString()


def open_onnx(path: Path) -> tuple[Callable[[Array], list[Array]], dict[str, str]]:
    """Return a function that runs the model at `path` on a batch, and the model's metadata."""
    try:
        import onnxruntime
    except ImportError as error:
        raise CodebrimError(f"{path}: an exported model runs in ONNX Runtime; `pip install onnxruntime`") from error
    content = path.read_bytes()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise CodebrimError(f"{path}: damaged, or no ONNX model; export it again") from error
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch}), session.get_modelmeta().custom_metadata_map
