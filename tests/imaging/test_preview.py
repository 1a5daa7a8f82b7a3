"""The crop that galleries and survey reports show around a box."""

import numpy as np
import pytest

from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.imaging.preview import compute_crop_window, render_preview

IMAGE = DecodedImage(np.zeros((100, 200, 3), np.uint8), (400, 200), False)  # decoded at half size


@pytest.mark.parametrize(
    ("xyxy", "expected"),
    [([180, 90, 220, 110], [80, 30, 120, 70]), ([0, 0, 4, 4], [0, 0, 30, 30]), ([0, 0, 400, 50], [0, 0, 200, 100])],
)
def test_window_surrounds_the_box_inside_the_image(xyxy, expected):
    assert compute_crop_window(IMAGE, np.array(xyxy), context=2, min_extent=30).tolist() == expected


def test_only_boxes_inside_the_window_are_drawn():
    overlays = [(np.array([180, 90, 220, 110]), "#FF0000", ""), (np.array([0, 0, 20, 20]), "#00FF00", "outside")]
    pixels = render_preview(IMAGE, overlays, np.array([80, 30, 120, 70]), 80)
    y, x = np.nonzero(pixels[..., 0])
    assert (pixels.shape, x.min(), y.min(), x.max(), y.max()) == ((80, 80, 3), 20, 30, 60, 50)
    assert not pixels[..., 1].any()
