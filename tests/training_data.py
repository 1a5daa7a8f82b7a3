"""Datasets in the colors of `builders.write_synthetic_dataset`, for fine-tuning."""

import numpy as np
from builders import format_annotation_xml, write_image, write_text


def write_crack_dataset(directory, has_unlabelled_spallation=False, image_count=24):
    """One Crack box per image. With `has_unlabelled_spallation`, the data has no other class, but shows one."""
    rng = np.random.default_rng(1)
    for index in range(image_count):
        pixels, objects = rng.integers(100, 140, (96, 128, 3), np.uint8), []
        for half, color in enumerate([(230, 30, 30), (30, 230, 30)][: 1 + has_unlabelled_spallation]):
            width, height = rng.integers(30, 50), rng.integers(24, 40)
            x, y = 64 * ((half + index) % 2) + rng.integers(2, 62 - width), rng.integers(2, 94 - height)
            pixels[y : y + height, x : x + width] = color
            objects.append(((x + 1, y + 1, x + width, y + height), ["Crack"]))
        write_image(directory / f"images/c{index:03d}.jpg", pixels=pixels)
        write_text(
            directory / f"annotations/c{index:03d}.xml",
            format_annotation_xml(objects[:1], (128, 96), voc=has_unlabelled_spallation),
        )
    return directory
