"""Every backend decodes boxes as darknet's formulas do."""

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import SMALL_CFG, create_texture
from scipy.special import expit

from codebrim_tools.backends.darknet_onnx import convert_darknet_to_onnx
from codebrim_tools.backends.onnx_export import add_decoding, add_preprocessing_and_decoding
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import create_random_weights
from codebrim_tools.darknet_cfg.text import parse_cfg


def decode_reference(output, head, input_size):
    """Decode `output` (anchors * (5 + C), h, w) to rows of xyxy in fractions of the input, followed by C scores."""
    output = output.reshape(len(head.anchors), -1, *output.shape[1:]).astype(float)
    activations = output if head.new_coords else expit(output)
    row_count, column_count = output.shape[2:]
    for anchor, row, column in np.ndindex(len(head.anchors), row_count, column_count):
        raw, activated = output[anchor, :, row, column], activations[anchor, :, row, column]
        center = ((column, row) + (activated[:2] - 0.5) * head.scale_x_y + 0.5) / (column_count, row_count)
        size = ((2 * raw[2:4]) ** 2 if head.new_coords else np.exp(raw[2:4])) * head.anchors[anchor] / input_size
        yield [*(center - size / 2), *(center + size / 2), *(activated[4] * activated[5:])]


@pytest.mark.parametrize("yolo_options", ["", "new_coords=1\n"])
@pytest.mark.parametrize("backend", ["torch", "openvino", "onnxruntime"])
def test_backend_matches_the_numpy_reference(backend, yolo_options):
    graph = build_graph(parse_cfg(SMALL_CFG.replace("width=64", "width=96") + yolo_options, "cfg"))
    weights, images, (head,) = create_random_weights(graph, 0), create_texture(graph.size)[None], graph.heads
    model = convert_darknet_to_onnx(graph, weights)
    if backend == "torch":
        torch_backend = TorchBackend(graph, weights, "cpu")
        (output,) = torch_backend(images)
        xyxy, scores = (
            array.reshape(-1, len(head.anchors), array.shape[2]).swapaxes(0, 1).reshape(array.shape)  # anchors first
            for array in torch_backend.predict_batch(images)
        )
    elif backend == "openvino":
        xyxy, scores, output = OpenVinoModel.compile(add_decoding(model, graph))(images)
    else:
        onnx.checker.check_model(add_preprocessing_and_decoding(model, graph), full_check=True)
        xyxy, scores, output = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"photo": images})
    expected = np.array(list(decode_reference(output[0], head, graph.size)))
    assert np.hstack([xyxy[0], scores[0]]) == pytest.approx(expected, abs=1e-5)
