"""Intensity profiles at subpixel positions."""

import numpy as np

from codebrim_tools.structures.boxes import Array

_CHUNK_SIZE = 2048  # cv2.remap accepts at most 32,767 rows or columns, in the image too


def sample_profiles(image: Array, points: Array, directions: Array, offsets: Array) -> Array:
    """Gray values (N, K) of the RGB `image` at `points` (N, 2) + `offsets` (K,) * `directions` (N, 2).

    Consecutive points must be close to each other. Outside the image, its border is replicated.
    """
    import cv2

    profiles = []
    offsets = offsets.astype(np.float32)
    for start in range(0, len(points), _CHUNK_SIZE):
        centers, steps = points[start : start + _CHUNK_SIZE] - 0.5, directions[start : start + _CHUNK_SIZE]
        margin = np.abs(offsets).max() * np.abs(steps).max() + 2
        left, top = np.clip(centers.min(0) - margin, 0, (image.shape[1] - 1, image.shape[0] - 1)).astype(int)
        right, bottom = np.maximum(centers.max(0) + margin, (left + 1, top + 1)).astype(int)
        centers, steps = (centers - (left, top)).astype(np.float32), steps.astype(np.float32)
        map_x, map_y = (centers[:, [axis]] + steps[:, [axis]] * offsets for axis in (0, 1))
        colors = cv2.remap(
            image[top:bottom, left:right], map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        profiles.append(cv2.cvtColor(colors.astype(np.float32), cv2.COLOR_RGB2GRAY))
    return np.concatenate(profiles)
