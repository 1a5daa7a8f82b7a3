"""The options that control inference."""

from dataclasses import dataclass

from codebrim_tools.storage.files import PathLike


@dataclass(frozen=True)
class InferenceOptions:
    threshold: float | None = None  # one score threshold for all classes
    precision: float | None = None  # selects the thresholds that reached this precision on `val`
    recall: float | None = None
    verify: bool = True
    enhance: bool | None = None  # None: the corrections that helped on `val`
    tile: int | None = None  # None: by the image's size; 0: never
    int8: bool = True  # where it was accurate enough on `val`
    cfg: PathLike | None = None
    names: PathLike | None = None
    device: str | None = None
    segment: bool = True
