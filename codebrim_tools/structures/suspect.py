"""A label that a model disagrees with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SuspectLabel:
    image: str
    kind: str  # missing, loose or wrong_class
    score: float  # for ranking: higher means that a label error is more likely
    label: str  # as annotated; for `missing`, as detected
    box: list[float]  # likewise
    suggested_label: str
    suggested_box: list[float]
