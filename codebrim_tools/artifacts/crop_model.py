"""The one file format of verifiers and classifiers: safetensors, with all that is needed to use them as metadata."""

from typing import Any

import msgspec

from codebrim_tools.artifacts.model_file import ModelFile, read_tensors
from codebrim_tools.artifacts.tuning import Int8Calibration
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.operating_points import OperatingPoints

FORMAT = 2
OUTPUTS_PER_CLASS = 6  # of a verifier; see `split_outputs`


class CropSpec(msgspec.Struct, frozen=True):
    """How to rebuild the network, and how to feed it."""

    backbone: str  # a timm name, or `cnn` for the detection paper's network
    stage: int  # which of timm's feature stages it ends at
    head: str  # grid, dense or pooled
    outputs: int  # the first of them are the classes' logits
    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


class VerifierSettings(msgspec.Struct, frozen=True):
    """How a verifier's outputs are used. The values are chosen on `val`."""

    context: float  # a crop is this many times its box
    least_score: float  # boxes with a lower detector score are not verified
    weights: list[list[float] | None]  # for each class, of `compute_fusion_features`; None keeps the detector's score
    tighten: list[float]  # for each class, the fraction of the verifier's box deltas that is applied
    thresholds: list[float]
    points: OperatingPoints
    int8: Int8Calibration


class VerifierOptions(msgspec.Struct, frozen=True):
    """What a user requested of a verifier. None and () mean that the option was not given."""

    minutes: float | None = None
    extra: tuple[str, ...] = ()  # absolute paths
    precision: float | None = None
    recall: float | None = None


class CropModelMetadata(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    spec: CropSpec
    classes: tuple[str, ...]
    multi_label: bool
    patch_pixels: float  # the median side of a training crop, in pixels of its image
    map_thresholds: dict[str, float] = {}  # where `explain --tune` has chosen them
    verifying: VerifierSettings | None = None
    detector_digest: str | None = None  # `Model.digest` of the detector that `verifying` was fitted to


class CropModelFile(ModelFile[CropModelMetadata]):
    metadata_type, latest_version = CropModelMetadata, FORMAT

    def read_tensors(self) -> dict[str, Array]:
        return read_tensors(self.path)


def split_outputs(outputs: Any) -> tuple[Any, Any, Any]:
    """Logits (N, C) that a box fits a defect before and after refinement, and the box deltas (N, C, 4)."""
    count = outputs.shape[1] // OUTPUTS_PER_CLASS
    return outputs[:, :count], outputs[:, count : 2 * count], outputs[:, 2 * count :].reshape(-1, count, 4)
