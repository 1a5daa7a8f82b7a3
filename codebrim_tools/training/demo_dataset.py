"""The demo's synthetic dataset."""

from pathlib import Path

import numpy as np

from codebrim_tools.converters.voc import format_annotation_xml
from codebrim_tools.imaging.image_io import encode_jpeg
from codebrim_tools.imaging.synthetic import draw_synthetic_image
from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Sample
from codebrim_tools.system.parallel import map_in_threads

_IMAGE_SIZE = (480, 360)


def draw_dataset(directory: PathLike, image_count: int, seed: int = 0) -> None:
    """Write synthetic images and annotations in CODEBRIM's layout."""

    def write_sample(index: int) -> None:
        pixels, annotations = draw_synthetic_image(_IMAGE_SIZE, np.random.default_rng([seed, index]))
        sample = Sample(f"drawn_{index:07d}.jpg", None, _IMAGE_SIZE, annotations)
        write_file(Path(directory, "images", sample.name), encode_jpeg(pixels, 90))
        xml = format_annotation_xml(sample, CODEBRIM_CLASSES, True)
        write_file(Path(directory, f"annotations/drawn_{index:07d}.xml"), xml)

    list(map_in_threads(write_sample, range(1, image_count + 1), "drawing images"))
