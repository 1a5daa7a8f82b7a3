"""Loading a segmenter: in OpenVINO on a CPU, or in PyTorch on a GPU."""

from functools import partial

from codebrim_tools.artifacts.segmenter_model import SegmenterFile
from codebrim_tools.backends.onnx_models import build_segmenter_onnx
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.inference.segmenter import Segmenter, SegmenterBackend


def _compile_network(file: SegmenterFile, name: str, int8: bool) -> SegmenterBackend:
    ranges = file.metadata.detail_ranges if int8 and name == "detail" else None
    model = OpenVinoModel.compile_cached((file.digest, name, ranges), partial(build_segmenter_onnx, file, name, ranges))
    return partial(model.run_in_chunks, chunk_size=1)


def load_segmenter(file: SegmenterFile, device: str, int8: bool = True) -> Segmenter:
    if device == "cpu":
        backends = {name: _compile_network(file, name, int8) for name in file.metadata.network_names}
    else:
        from codebrim_tools.backends.segmenter_backend import create_torch_backends

        backends = create_torch_backends(file, device)
    return Segmenter(file.metadata, backends["context"], backends.get("detail"), file.read_reference_embeddings())
