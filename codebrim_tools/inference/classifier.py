"""Classifying patches."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit, softmax

from codebrim_tools.artifacts.classifier_directory import find_classifier_file
from codebrim_tools.artifacts.crop_model import CropModelFile, CropModelMetadata
from codebrim_tools.backends.device import select_device
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.crop_serialization import load_network
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.logging import create_progress_bar

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Classifier:
    network: CropNet
    metadata: CropModelMetadata

    def compute_probabilities(self, outputs: Array) -> Array:
        """Map the network's `outputs` to class probabilities (N, C)."""
        logits = outputs[:, : len(self.metadata.classes)].astype(float)
        return expit(logits) if self.metadata.multi_label else softmax(logits, 1)

    def predict_probabilities(self, pixels: Array, rows: Array) -> Array:
        batches = []
        with create_progress_bar("classifying", len(rows)) as progress_bar:
            for start in range(0, len(rows), _BATCH_SIZE):
                batches.append(
                    self.compute_probabilities(self.network.predict_crops(pixels[rows[start : start + _BATCH_SIZE]]))
                )
                progress_bar.update(len(batches[-1]))
        return np.concatenate(batches)


def load_classifier(model: PathLike, device: str | None = None) -> Classifier:
    file = CropModelFile.read(find_classifier_file(Path(model)))
    return Classifier(load_network(file, select_device(device)), file.metadata)
