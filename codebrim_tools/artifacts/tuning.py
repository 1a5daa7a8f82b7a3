"""tuning.json: the inference settings that are measured on `val` after training."""

import msgspec

from codebrim_tools.structures.operating_points import OperatingPoints

# The input range of each convolution; None for one that stays in floating point.
ActivationRanges = list[tuple[float, float] | None]


class Int8Calibration(msgspec.Struct, frozen=True):
    ranges: ActivationRanges | None = None  # None: the model runs in floating point
    cost: float | None = None  # the mAP that it lost on `val`, in 0..1; None if it was not tried


class CorrectionGain(msgspec.Struct, frozen=True):
    """The mAP on `val`, in 0..1, that one kind of correction adds."""

    on_degraded: float = msgspec.field(name="on_spoiled")  # on images with the degradation that it corrects
    on_original: float = msgspec.field(name="on_own")  # on unmodified images
    used: bool


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    model: str  # the digest of the cfg and weights that were measured
    int8: Int8Calibration
    corrections: dict[str, CorrectionGain]
    thresholds: list[float]
    points: OperatingPoints
