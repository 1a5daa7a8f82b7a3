"""A model for survey tests, whose findings follow from the pixels."""

from dataclasses import dataclass
from types import SimpleNamespace

import cv2
import numpy as np

from codebrim_tools.artifacts.segmenter_model import DatasetMetric, SegmenterMetadata
from codebrim_tools.inference.findings import Findings
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.structures.masks import BitmapMask, build_mask_column
from codebrim_tools.structures.operating_points import OperatingPoints

CLASSES = ("Crack", "Spallation")
SPALL_COLOR = (200, 90, 60)
METADATA = SegmenterMetadata(
    classes=CLASSES,
    context_size=64,
    operating_points=OperatingPoints(9, [[(0.5, 0.6, 0.75)]] * 2, [20, 20]),
    validation_name="Tunnels",
    metrics=[DatasetMetric("Decks", "val", "Crack", "centerline F1", 0.875, 75)],
)


@dataclass
class PredictorDouble:
    """Each thin dark component is a crack, and each red one a spall. An image with a blue corner is unfamiliar."""

    classes = CLASSES
    thresholds = detector_thresholds = (0.5, 0.5)
    segmenter = SimpleNamespace(metadata=METADATA)
    operating_points = METADATA.operating_points
    not_inspected = corrections = ()
    run = verifier_stage = tile = trained_size = None
    identity, int8 = "double", False
    measure_and_enhance = Predictor.measure_and_enhance

    def get_tile_size(self, size):
        return None

    def get_decode_size(self, size):
        return None

    def predict_findings(self, image):
        red, green, blue = image.pixels.astype(int).transpose(2, 0, 1)
        masks, labels = [], []
        for label, foreground in enumerate([(red < 110) & (blue < 110), red - green > 55]):
            count, components, stats, _ = cv2.connectedComponentsWithStats(foreground.view(np.uint8))
            for index in range(1, count):
                if label or stats[index, cv2.CC_STAT_AREA] < 5 * stats[index, 2:4].max():
                    masks.append(BitmapMask.from_array(components == index))
                    labels.append(label)
        xyxy, scores = np.reshape([mask.xyxy for mask in masks], (-1, 4)).astype(float), 0.9 * np.eye(2)[labels]
        columns = xyxy, scores, scores, scores * np.nan, build_mask_column(masks)
        findings = Findings(CLASSES, image.size, *columns, is_unfamiliar=blue[0, 0] > 240)
        return findings, findings[:0]


def install_predictor_double(monkeypatch):
    monkeypatch.setattr("codebrim_tools.commands.detect.load_model", lambda *_: PredictorDouble())
