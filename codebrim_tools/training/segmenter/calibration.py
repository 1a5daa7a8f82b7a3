"""Deciding whether the detail network runs in int8 on a CPU."""

import numpy as np

from codebrim_tools.artifacts.segmenter_model import SegmenterFile
from codebrim_tools.artifacts.tuning import ActivationRanges
from codebrim_tools.backends.onnx_models import build_segmenter_onnx
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.backends.quantization import measure_ranges, quantize_model
from codebrim_tools.structures.boxes import Array

_FLOAT_CONVOLUTION_COUNT = 6  # the first ones, which carry a hairline's few gray levels, cause most of the error
_MIN_COMPARED_LOGIT = -2.0
_MAX_LOGIT_ERROR = 0.3


def calibrate_detail_network(file: SegmenterFile, views: Array) -> ActivationRanges | None:
    """The ranges in half of `views`, or None if int8 changes the logits of likely cracks in the others too much."""
    model = build_segmenter_onnx(file, "detail")
    ranges = measure_ranges(model, list(views[::2, None]))
    ranges[:_FLOAT_CONVOLUTION_COUNT] = [None] * _FLOAT_CONVOLUTION_COUNT
    expected, actual = (
        OpenVinoModel.compile(graph).run_in_chunks(views[1::2], 1)[0]
        for graph in (model, quantize_model(model, ranges))
    )
    errors = np.abs(actual - expected)[np.maximum(actual, expected) > _MIN_COMPARED_LOGIT]
    return ranges if errors.size and errors.mean() <= _MAX_LOGIT_ERROR else None
