"""Each stage as an ONNX graph. onnx is imported late: it is slow, and a cached model does not need it."""

from typing import TYPE_CHECKING

import numpy as np

from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.artifacts.model_file import GRAPH_TENSOR
from codebrim_tools.artifacts.segmenter_model import SegmenterFile
from codebrim_tools.artifacts.tuning import ActivationRanges
from codebrim_tools.darknet_cfg.model import DarknetModel
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import NonFiniteOutputError

if TYPE_CHECKING:
    from onnx import ModelProto


def _validate_and_quantize(model: "ModelProto", ranges: ActivationRanges | None, name: str) -> "ModelProto":
    from onnx import numpy_helper

    from codebrim_tools.backends.quantization import quantize_model

    # ReLU, max pooling and quantization can turn NaN into a finite value, which no check of the outputs would notice.
    constants = map(numpy_helper.to_array, model.graph.initializer)
    if any(constant.dtype.kind == "f" and np.isnan(constant).any() for constant in constants):
        raise NonFiniteOutputError(f"{name}: has NaN weights or a negative variance; restore or retrain the model")
    return quantize_model(model, ranges) if ranges else model


def build_detector_onnx(
    model: DarknetModel, ranges: ActivationRanges | None = None, float_input: bool = False, decode: bool = False
) -> "ModelProto":
    """The outputs are the raw heads, preceded by `boxes` and `scores` if `decode`."""
    from codebrim_tools.backends import darknet_onnx, onnx_export

    result = darknet_onnx.convert_darknet_to_onnx(model.graph, model.weights, float_input)
    result = _validate_and_quantize(result, ranges, "the detector")
    return onnx_export.add_decoding(result, model.graph) if decode else result


def _restore_graph(tensors: dict[str, Array]) -> "ModelProto":
    """Fill the initializers of a stored graph from the other `tensors`."""
    import onnx

    model = onnx.load_model_from_string(tensors[GRAPH_TENSOR].tobytes())
    for constant in model.graph.initializer:
        if constant.name in tensors:
            constant.raw_data = tensors[constant.name].tobytes()
    return model


def build_verifier_onnx(file: CropModelFile, ranges: ActivationRanges | None = None) -> "ModelProto":
    return _validate_and_quantize(_restore_graph(file.read_tensors()), ranges, str(file.path))


def build_segmenter_onnx(file: SegmenterFile, network: str, ranges: ActivationRanges | None = None) -> "ModelProto":
    return _validate_and_quantize(_restore_graph(file.read_network_tensors(network)), ranges, str(file.path))
