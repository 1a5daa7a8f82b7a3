"""The one path from pixels to boxes. Checkpoint scoring, `eval` and `detect` all take it."""

from dataclasses import dataclass

import numpy as np

from codebrim_tools.backends.detector_backend import DetectorBackend
from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.decoding import prepare_network_input, select_detections
from codebrim_tools.inference.nms import apply_nms, join_labels
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.finite import build_non_finite_error
from codebrim_tools.system.errors import NonFiniteOutputError

SCORE_FLOOR = 0.005
NMS_IOU = 0.45
VOTE_IOU = 0.5
MAX_PER_CLASS = 300
BATCH_SIZE = 8


def get_working_size(graph: Graph) -> int:
    """The longest side at which images are staged and decoded: enough for zooming in, and for the verifier's crops."""
    return max(1024, 2 * max(graph.size))


@dataclass(frozen=True)
class Detector:
    graph: Graph
    backend: DetectorBackend
    as_darknet: bool = False  # do exactly what `darknet detector map` does
    uninspected_classes: tuple[int, ...] = ()  # classes that are never reported, having had no training box

    @property
    def max_image_size(self) -> int | None:
        return None if self.as_darknet else get_working_size(self.graph)

    def __call__(self, image: DecodedImage) -> Detections:
        """Boxes in pixels of the upright original."""
        return self.detect_batch([image])[0]

    def detect_batch(self, images: list[DecodedImage]) -> list[Detections]:
        detections: list[Detections] = []
        for start in range(0, len(images), BATCH_SIZE):
            batch = images[start : start + BATCH_SIZE]
            inputs = [prepare_network_input(image.pixels, image.size, self.graph, self.as_darknet) for image in batch]
            try:
                xyxy, scores = self.backend.predict_batch(np.stack(inputs))
            except NonFiniteOutputError as error:  # the backend does not know the image names
                raise build_non_finite_error("detector", ", ".join(sorted({image.name for image in batch}))) from error
            detections += map(self._postprocess_outputs, xyxy, scores, [image.size for image in batch])
        return detections

    def _postprocess_outputs(self, xyxy: Array, scores: Array, size: Size) -> Detections:
        detections = select_detections(xyxy, scores, self.graph, size, SCORE_FLOOR)
        detections.scores[:, list(self.uninspected_classes)] = 0
        if self.as_darknet:
            detections = apply_nms(detections, NMS_IOU, beta=self.graph.heads[-1].nms_beta)
        else:
            detections = Detections(np.clip(detections.xyxy, 0, 1), detections.scores)
            detections = detections[boxes.compute_area(detections.xyxy) > 0]
            detections = join_labels(apply_nms(detections, NMS_IOU, vote=VOTE_IOU, max_count=MAX_PER_CLASS))
        return Detections(boxes.rescale_boxes(detections.xyxy, (1, 1), size), detections.scores)
