"""A training view of the segmenter, and the values of its target maps."""

from typing import NamedTuple

from codebrim_tools.structures.boxes import Array

# A bag is a box or cell that contains the class at unknown pixels.
NEGATIVE, POSITIVE, UNANNOTATED, BAG, IGNORED = range(5)


class View(NamedTuple):
    pixels: Array  # (S, S, 3) uint8
    targets: Array  # (C, S / stride, S / stride) uint8
