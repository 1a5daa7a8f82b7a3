"""Thresholds, with the precision and recall that they gave."""

from msgspec import Struct, field


class OperatingPoints(Struct, frozen=True):
    """For each class, (threshold, precision, recall) on `val`, from the highest threshold down."""

    image_count: int = field(name="photos")
    classes: list[list[tuple[float, float, float]]]
    ground_truth_counts: list[int] | None = None  # for each class; older files lack it

    def replace_classes(self, other: "OperatingPoints", indices: list[int]) -> "OperatingPoints":
        """These points, with those of `other` for the classes at `indices`."""
        sources = [other if index in indices else self for index in range(len(self.classes))]
        counts = [(source.ground_truth_counts or [0] * len(sources))[index] for index, source in enumerate(sources)]
        return OperatingPoints(
            self.image_count, [source.classes[index] for index, source in enumerate(sources)], counts
        )


class ClassMeasurement(Struct, frozen=True):
    """One class at its threshold. `precision` and `recall` are None if too few boxes support them."""

    threshold: float
    precision: float | None
    recall: float | None
    ground_truth_count: int | None = field(default=None, name="truths")  # the keys are those of metrics.json
    true_positives: int | None = None
    false_positives: int | None = None
