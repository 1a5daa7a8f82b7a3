import numpy as np
from builders import write_image

from codebrim_tools.converters.patches import read_patches


def test_images_and_masks_are_not_two_classes(tmp_path):
    mask = np.zeros((100, 200), np.uint8)
    mask[10:40, 20:80] = 255
    write_image(tmp_path / "images/a.jpg", (200, 100))
    write_image(tmp_path / "masks/a.png", pixels=mask)
    assert set(read_patches(tmp_path).classes) == {"Crack", "Background"}
