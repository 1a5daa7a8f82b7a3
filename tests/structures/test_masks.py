import numpy as np
import pytest
from pycocotools import mask as coco_mask

from codebrim_tools.structures.masks import BitmapMask, PolygonMask, render_masks


@pytest.mark.parametrize("seed", range(10))
def test_a_bitmap_gives_back_its_pixels(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.random(rng.integers(1, 40, 2)) < rng.choice([0, 0.02, 0.5])
    rendered = render_masks([BitmapMask.from_array(pixels, 3, 5), None], (50, 60))
    assert rendered.sum() == pixels.sum()
    assert (rendered[5 : 5 + pixels.shape[0], 3 : 3 + pixels.shape[1]] == pixels).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_polygon_covers_the_pixels_that_pycocotools_gives(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 7, endpoint=False)
    polygon = 50 + rng.uniform(8, 45, (7, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    expected = coco_mask.decode(coco_mask.frPyObjects([polygon.ravel().tolist()], 100, 100))[..., 0] > 0
    actual = render_masks([PolygonMask([polygon])], (100, 100))
    assert (actual & expected).sum() / (actual | expected).sum() > 0.97


def test_a_rectangle_covers_exactly_its_area():
    mask = PolygonMask([np.array([[20, 10], [80, 10], [80, 40], [20, 40]], float)]).rasterize()
    assert (mask.xyxy, mask.to_array().sum()) == ((20, 10, 80, 40), 1800)


def test_a_hairline_survives_a_reduction():
    reduced = BitmapMask.from_array(np.eye(400, dtype=bool)).rescale((400, 400), (50, 50))
    assert np.diag(render_masks([reduced], (50, 50))).all()
