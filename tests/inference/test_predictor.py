from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from codebrim_tools.imaging.image_io import wrap_array
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions

pytestmark = pytest.mark.usefixtures("release_files")


def test_batched_images_give_the_detections_of_single_images():
    predictor = load_model("run", InferenceOptions(device="cpu"))
    arrays = [np.asarray(Image.open(path)) for path in sorted(Path("images").glob("*.jpg"))[:2]] * 5
    arrays.insert(1, np.tile(arrays[0], (1, 3, 1)))
    images = [wrap_array(array, predictor.get_decode_size) for array in arrays]
    assert predictor.get_tile_size(images[1].size)
    for image, detections in zip(images, predictor.predict_images(iter(images)), strict=True):
        expected = predictor.run_stages(image).final
        assert len(expected) and np.array_equal(detections.xyxy, expected.xyxy)
        assert np.array_equal(detections.scores, expected.scores)


@pytest.mark.parametrize("enhance", [True, False])
def test_enhancement_reports_the_applied_corrections(enhance):
    predictor = load_model("run", InferenceOptions(device="cpu", verify=False, enhance=enhance))
    dark_image = wrap_array(np.asarray(Image.open("images/p001.jpg")) // 6, predictor.get_decode_size)
    enhanced, _, corrections = predictor.measure_and_enhance(dark_image)
    assert bool(corrections) == (enhanced.pixels.mean() > dark_image.pixels.mean()) == enhance
    assert np.array_equal(predictor.enhance_image(dark_image).pixels, enhanced.pixels)
