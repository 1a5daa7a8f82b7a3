"""A model that is loaded once, and called on images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from codebrim_tools.imaging.image_io import read_image, wrap_array
from codebrim_tools.inference.findings import Findings
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.parallel import map_in_threads
from codebrim_tools.system.summary import format_summary

ImageInput = PathLike | Array | Image.Image


def _to_rgb_array(image: Array | Image.Image) -> Array:
    pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB") if isinstance(image, Image.Image) else image)
    pixels = np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise CodebrimError(f"an array of {pixels.dtype}, shape {pixels.shape}: give one RGB image as uint8, (H, W, 3)")
    return np.ascontiguousarray(pixels[..., :3])


@dataclass(frozen=True)
class LoadedModel:
    _predictor: Predictor

    def __repr__(self) -> str:
        return format_summary(self, classes=self.classes)

    @property
    def classes(self) -> tuple[str, ...]:
        return self._predictor.classes

    @property
    def thresholds(self) -> dict[str, float]:
        """The score threshold of each inspected class. A class without a training box is never reported."""
        pairs = zip(self.classes, self._predictor.thresholds, strict=True)
        return {name: threshold for name, threshold in pairs if name not in self._predictor.not_inspected}

    def __call__(self, image: ImageInput) -> Findings:
        """Return the findings that `detect` gives for a file, an RGB uint8 array or a Pillow image."""
        predictor = self._predictor
        if isinstance(image, str | os.PathLike):
            decoded = read_image(FileRef.from_path(Path(image)), predictor.get_decode_size)
        else:
            decoded = wrap_array(_to_rgb_array(image), predictor.get_decode_size)
        return predictor.predict_findings(predictor.enhance_image(decoded))[0]

    def many(self, images: Sequence[ImageInput]) -> list[Findings]:
        """Return the findings of each of `images`, using all cores."""
        return list(map_in_threads(self, images, "detecting"))


def load(model: PathLike, **options: Any) -> LoadedModel:
    """`model` is a run directory, a .weights file with its .cfg and .names beside it, or an exported .onnx.

    `options` are the fields of `InferenceOptions`.
    """
    return LoadedModel(load_model(model, InferenceOptions(**options)))
