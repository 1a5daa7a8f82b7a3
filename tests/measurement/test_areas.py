import measurement_scenes as scenes
import numpy as np
import pytest

from codebrim_tools.measurement.areas import measure_area
from codebrim_tools.measurement.scale import build_rectangle_scale, build_uniform_scale
from codebrim_tools.structures.masks import BitmapMask


def test_disk_under_perspective():
    camera = scenes.create_camera((400, 400), 30, 2.0)
    corners = scenes.project_points(camera, [[-100, -50], [100, -50], [100, 50], [-100, 50]])
    angles = np.linspace(0, 2 * np.pi, 100)
    outline = scenes.project_points(camera, 60 * np.stack([np.cos(angles), np.sin(angles)], 1) + 40)
    mask = BitmapMask.from_array(scenes.fill_outline((400, 400), outline))
    spall = measure_area(mask.xyxy, mask, build_rectangle_scale(corners, 400, 200))
    assert (spall.area_mm2, spall.extent_mm) == pytest.approx((np.pi * 120**2, 240), rel=0.015)
    assert not spall.is_from_box


def test_holes_are_excluded():
    pixels = np.ones((10, 20), bool)
    pixels[2:5, 3:9] = False
    spall = measure_area((0, 0, 20, 10), BitmapMask.from_array(pixels))
    assert (spall.area_px, spall.area_mm2) == (pytest.approx(182), None)


def test_box_is_marked():
    spall = measure_area((10, 10, 50, 30), None, build_uniform_scale(0.5))
    assert (spall.area_mm2, spall.extent_mm) == pytest.approx((200, 20))
    assert spall.is_from_box


def test_region_beyond_the_horizon_has_no_millimeters():
    scale = build_rectangle_scale([[150, 300], [250, 300], [300, 400], [100, 400]], 100, 100)
    assert measure_area((180, 100, 220, 150), None, scale).area_mm2 is None
