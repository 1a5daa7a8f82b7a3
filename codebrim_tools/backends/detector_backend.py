"""The interface between the detection pipeline and a runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.finite import require_finite_outputs


class DetectorBackend(Protocol):
    def predict_batch(self, images: Array) -> tuple[Array, Array]:
        """Map `images` (B, H, W, 3) to xyxy (B, N, 4) in fractions of the input, and scores (B, N, C).

        Raises NonFiniteOutputError if a head has NaN or infinity.
        """


@dataclass(frozen=True)
class OnnxBackend:
    run_graph: Callable[[Array], list[Array]]  # a graph from `add_decoding`, in OpenVINO or ONNX Runtime

    def predict_batch(self, images: Array) -> tuple[Array, Array]:
        xyxy, scores, *heads = self.run_graph(images)
        require_finite_outputs(heads, "detector", "a batch of images")  # the sigmoid hides infinity in `scores`
        return xyxy, scores
