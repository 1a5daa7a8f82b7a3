"""The detector in PyTorch."""

import gc
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from codebrim_tools.backends.batching import DynamicBatcher
from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.darknet_cfg.weights import Weights
from codebrim_tools.modeling.box_decoding import decode_heads
from codebrim_tools.modeling.precision import disable_tf32
from codebrim_tools.modeling.yolo import YoloNetwork, to_network_input
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.finite import build_non_finite_error
from codebrim_tools.system.hardware import report_out_of_memory

GPU_BATCH_SIZE = 4  # half of the callers' threads, so that one batch fills while another runs
_OUT_OF_MEMORY_ADVICE = "free some of its memory, or pass --device cpu"

TensorFunction = Callable[[Tensor], list[Tensor]]


def _capture_cuda_graph(function: TensorFunction, static_input: Tensor) -> TensorFunction:
    """`function` as one launch, for inputs like `static_input`. Each call overwrites the previous call's outputs."""
    gc.collect()  # destroying an earlier graph during the capture would invalidate it
    with torch.cuda.device(static_input.device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(static_input)  # creates the cuDNN plans and the decoding grids, which a capture cannot
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            static_outputs = function(static_input)

    def replay_graph(inputs: Tensor) -> list[Tensor]:
        static_input.copy_(inputs)
        graph.replay()
        return static_outputs

    return replay_graph


class TorchBackend:
    """A `DetectorBackend`. `half` selects float16 on CUDA; otherwise it computes in float32 without TF32.

    On a GPU, the images and tiles of concurrent calls share batches. Images are uint8, or float32 in 0..1
    with `float_input`.
    """

    def __init__(
        self, graph: Graph, weights: Weights, device: str, half: bool = False, float_input: bool = False
    ) -> None:
        self.device, is_cuda = device, device.startswith("cuda")
        self.dtype = torch.float16 if half and is_cuda else torch.float32
        self._run_network: TensorFunction = self._decode_images
        with report_out_of_memory(device, _OUT_OF_MEMORY_ADVICE):
            self.network = YoloNetwork(graph, weights, frozen=len(graph.layers)).eval().to(device, self.dtype)
            if is_cuda and not graph.backbone:  # a timm model may synchronize the host, which a capture forbids
                shape, dtype = (GPU_BATCH_SIZE, *graph.size[::-1], 3), torch.float32 if float_input else torch.uint8
                static_input = torch.zeros(shape, dtype=dtype, device=device)
                self._run_network = _capture_cuda_graph(self._decode_images, static_input)
        self._predict = self._run_batch if device == "cpu" else DynamicBatcher(self._run_batch, GPU_BATCH_SIZE)

    @torch.no_grad()
    def _compute_heads(self, images: Tensor) -> list[Tensor]:
        with disable_tf32():
            return self.network(to_network_input(images).to(self.dtype))

    def _decode_images(self, images: Tensor) -> list[Tensor]:
        """xyxy (B, N, 4) in input pixels, scores (B, N, C), and whether each image's heads are finite (B,)."""
        heads, graph = self._compute_heads(images), self.network.graph
        decoded = decode_heads(heads, graph, graph.size)
        return [decoded.xyxy, decoded.scores, torch.cat([head.isfinite().flatten(1) for head in heads], 1).all(1)]

    def _run_batch(self, images: Array) -> list[Array]:
        with report_out_of_memory(self.device, _OUT_OF_MEMORY_ADVICE):
            return [output.cpu().numpy() for output in self._run_network(torch.from_numpy(images).to(self.device))]

    def __call__(self, images: Array) -> list[Array]:
        """Return the raw heads for `images` (B, H, W, 3)."""
        with report_out_of_memory(self.device, _OUT_OF_MEMORY_ADVICE):
            return [
                head.float().cpu().numpy() for head in self._compute_heads(torch.tensor(images, device=self.device))
            ]

    def predict_batch(self, images: Array) -> tuple[Array, Array]:
        xyxy, scores, is_finite = self._predict(images)
        if not is_finite.all():
            raise build_non_finite_error("detector", "a batch of images")
        return xyxy / np.tile(self.network.graph.size, 2), scores
