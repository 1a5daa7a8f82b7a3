import tracemalloc

import numpy as np

from codebrim_tools.eval.label_errors import find_suspect_labels
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.structures.tables import DetectionTable


def test_errors_among_thousands_of_boxes_are_found_without_a_matrix_of_all_pairs():
    count = 3000
    xyxy = np.tile(100.0 * np.column_stack(np.divmod(np.arange(count), 60)), 2) + np.array([0, 0, 50, 50])
    labelled_xyxy, labels = xyxy.copy(), np.tile([True, False], (count, 1))
    labelled_xyxy[700] += (30, 0, 30, 0)
    labels[1500] = False, True
    sample = Sample("a.jpg", None, (5000, 6000), Annotations.from_boxes(labelled_xyxy[:-1], labels[:-1]))
    detections = DetectionTable(np.zeros(count, int), np.zeros(count, int), xyxy, np.full(count, 0.9))
    tracemalloc.start()
    suspects = find_suspect_labels(sample, detections, ("Crack", "Spallation"), None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < count**2 * 4  # half of one float64 matrix
    actual = {suspect.kind: suspect.suggested_box for suspect in suspects if suspect.score > 0.1}
    assert actual == {"loose": xyxy[700].tolist(), "wrong_class": xyxy[1500].tolist(), "missing": xyxy[-1].tolist()}
