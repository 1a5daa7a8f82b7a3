"""Pasting a part of one training view into another, so that defects appear on the surfaces of other datasets."""

import cv2
import numpy as np

from codebrim_tools.structures.boxes import Array
from codebrim_tools.training.segmenter.synthesis import sample_log_uniform
from codebrim_tools.training.segmenter.targets import BAG, IGNORED, POSITIVE, View


def _sample_region(source: View, is_image: Array, rng: np.random.Generator) -> tuple[Array, bool]:
    """The positions to paste, and whether they follow a defect's outline. Otherwise they are a rectangle, so that a
    seam does not imply a defect.
    """
    size, is_defect = len(is_image), (source.targets == POSITIVE).any(0)
    if is_defect.any() and rng.random() < 0.5:
        distances = cv2.distanceTransform((~is_defect).view(np.uint8), cv2.DIST_L2, 3)
        return (distances < sample_log_uniform(rng, 3, 12)) & is_image, True
    is_region = np.zeros_like(is_image)
    rows, columns = (
        slice(None, cut) if cut > size / 2 else slice(cut, None) for cut in rng.integers(size // 8, 7 * size // 8, 2)
    )
    is_region[rows, columns] = True
    return is_region & is_image, False


def paste_view(background: View, source: View, is_image: Array, rng: np.random.Generator) -> View:
    """`is_image` marks the positions of `source` that are not padding."""
    is_pasted, is_outline = _sample_region(source, is_image, rng)
    size, pixels = background.pixels.shape[1::-1], source.pixels
    opacity: Array = is_pasted.astype(np.float32)
    if is_outline or rng.random() < 0.5:
        opacity = cv2.GaussianBlur(opacity, (0, 0), rng.uniform(0.5, 2))
        if (is_seam := (opacity > 0.5) & (opacity < 0.95)).any():  # match the two colors along the seam
            step = len(pixels) // len(is_seam)
            target_color, color = (image[::step, ::step][is_seam].mean(0) + 1 for image in (background.pixels, pixels))
            pixels = cv2.transform(pixels, np.diag(np.clip(target_color / color, 0.6, 1.6) ** rng.uniform(0.5, 1)))
    opacity = cv2.resize(opacity, size)
    targets = np.where(is_pasted, source.targets, background.targets)
    for view, is_hidden in ((background, is_pasted), (source, ~is_pasted)):  # a bag's defect may be in its hidden part
        is_bag = view.targets == BAG
        targets[is_bag & ~is_hidden & (is_bag & is_hidden).any((1, 2), keepdims=True)] = IGNORED
    return View(cv2.blendLinear(pixels, background.pixels, opacity, 1 - opacity), targets)
