"""The model `none`, for a survey whose findings an inspector draws."""

from typing import Self

import numpy as np

from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.findings import Findings
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.class_names import CODEBRIM_CLASSES
from codebrim_tools.survey.pictures import PREVIEW_SIZE

NO_MODEL = "none"  # `./none` is a directory of that name


class NullPredictor(Predictor):
    """Inspects no class, and so has no findings."""

    @classmethod
    def create(cls) -> Self:
        return cls(CODEBRIM_CLASSES, None, [1.0] * len(CODEBRIM_CLASSES), CODEBRIM_CLASSES, identity=NO_MODEL)

    def get_decode_size(self, size: Size) -> int:
        return PREVIEW_SIZE

    def predict_findings(self, image: DecodedImage) -> tuple[Findings, Findings]:
        scores = np.zeros((0, len(self.classes)))
        findings = Findings(self.classes, image.size, np.zeros((0, 4)), scores, scores, scores)
        return findings, findings
