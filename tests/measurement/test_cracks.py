import cv2
import measurement_scenes as scenes
import numpy as np
import pytest

from codebrim_tools.measurement.box_tracing import trace_box_crack, trace_polyline_crack
from codebrim_tools.measurement.cracks import measure_crack_finding, measure_cracks, summarize_tracks
from codebrim_tools.measurement.markers import detect_marker_scale
from codebrim_tools.measurement.scale import build_uniform_scale
from codebrim_tools.structures.masks import BitmapMask
from codebrim_tools.system.errors import CodebrimError

SIZE = (400, 400)
FRONTAL_CAMERA = scenes.create_camera(SIZE, 0, 0)


def render_cracks(*cracks):
    """The image and the mask of (curve, width) pairs, whose origin is the image's center."""
    coverage = np.max([scenes.render_crack(SIZE, FRONTAL_CAMERA, *crack) for crack in cracks], 0)
    mask = np.any([scenes.draw_mask(SIZE, curve + np.array([201.5, 199]), gap_count=2) for curve, _ in cracks], 0)
    return scenes.degrade_image(np.random.default_rng(0), 160 * (1 - 0.87 * coverage)), mask


def create_line(start, end):
    return np.linspace(start, end, int(4 * np.linalg.norm(np.subtract(end, start))) + 1)


@pytest.mark.parametrize(("width", "angle"), [(0.3, 0), (1, 0.4), (2.5, 0.8), (8, 1.6), (50, 2.5)])
def test_length_and_width_do_not_depend_on_the_mask(width, angle):
    curve = scenes.create_curve(np.random.default_rng(1), (0, 0), 280, angle)
    (crack,) = measure_cracks(*render_cracks((curve, width)))
    assert crack.length_px == pytest.approx(280, rel=0.03)
    assert crack.median_width_px == pytest.approx(width, rel=0.1, abs=0.2)
    assert crack.max_width_px == pytest.approx(width, rel=0.1, abs=0.2)
    assert crack.length_mm is None


def test_maximum_width_is_located_and_ignores_a_pit():
    line = create_line((-150, 0), (150, 0))
    widths = np.where(np.abs(line[:, 0] - 80) < 25, 6, 2)
    image, mask = render_cracks((line, widths))
    image[193:207, 100:104] = 20
    (crack,) = measure_cracks(image, mask)
    assert (crack.median_width_px, crack.max_width_px) == pytest.approx((2, 6), rel=0.1)
    assert crack.max_width_position == pytest.approx((280, 200), abs=25)


@pytest.mark.parametrize("center", [(200, 200), (365, 200)])
def test_hole_on_a_hairline_sets_neither_width_nor_length(center):
    image, mask = render_cracks((create_line((-150, 0), (150, 0)), 1))
    cv2.circle(image, center, 25, (50, 50, 50), -1)
    (crack,) = measure_cracks(image, mask)
    assert crack.max_width_px == pytest.approx(1, abs=0.25)
    assert crack.length_px == pytest.approx(300, rel=0.03)


def test_false_branches_and_blobs_of_a_mask_add_no_length():
    image, mask = render_cracks((create_line((-150, 0), (150, 0)), 1.5))
    mask[100:200, 147:153] = mask[200:330, 330:336] = mask[185:260, 230:280] = mask[40:70, 250:320] = True
    assert measure_crack_finding(image, BitmapMask.from_array(mask)).length_px == pytest.approx(300, rel=0.03)


def test_faint_branch_is_kept():
    lines = (create_line((-150, 0), (150, 0)), 5), (create_line((0, 0), (60, 80)), 0.4)
    assert measure_cracks(*render_cracks(*lines))[0].length_px == pytest.approx(400, rel=0.03)


def test_branches_are_summed_and_the_longest_crack_is_first():
    lines = [((-150, -60), (-50, -160)), ((-150, 50), (150, 50)), ((0, 50), (60, 130))]
    branched, single = measure_cracks(*render_cracks(*((create_line(*line), 1.5) for line in lines)))
    assert (branched.length_px, single.length_px) == pytest.approx((400, 141.4), rel=0.03)
    assert single.orientation_degrees == pytest.approx(45, abs=1)


def test_marker_corrects_perspective():
    rng, size = np.random.default_rng(2), (700, 500)
    camera, curve = scenes.create_camera(size, 30, 1.0), scenes.create_curve(rng, (110, 0), 250)
    gray = 160 * (1 - 0.87 * scenes.render_crack(size, camera, curve, 5))
    scenes.render_marker(gray, camera, (-150, 0), 150)
    image = scenes.degrade_image(rng, gray)
    mask = BitmapMask.from_array(scenes.draw_mask(size, scenes.project_points(camera, curve)))
    crack = measure_crack_finding(image, mask, detect_marker_scale(image, 75))
    assert crack.length_mm == pytest.approx(125, rel=0.03)
    assert crack.median_width_mm == pytest.approx(2.5, rel=0.1)


def test_anisotropic_scale_applies_across_the_crack():
    image, mask = render_cracks((create_line((-100, 0), (100, 0)), 6))
    (crack,) = measure_cracks(image, mask, build_uniform_scale(1, vertical_mm_per_pixel=3))
    assert (crack.length_mm, crack.median_width_mm) == pytest.approx(
        (crack.length_px, 3 * crack.median_width_px), rel=1e-3
    )


@pytest.mark.parametrize("intensity", [0, 128])
@pytest.mark.parametrize("density", [0, 0.01, 0.05, 1])
def test_any_mask_on_a_uniform_image_gives_zero_widths(intensity, density):
    mask = np.random.default_rng(0).random((60, 80)) < density
    cracks = measure_cracks(np.full((60, 80, 3), intensity, np.uint8), mask)
    assert bool(cracks) == (density > 0)
    assert all(crack.max_width_px == 0 and np.isfinite(crack.length_px) for crack in cracks)


def test_mask_of_another_size_is_rejected():
    with pytest.raises(CodebrimError, match=r"mask has shape \(4, 4\)"):
        measure_cracks(np.zeros((8, 8, 3), np.uint8), np.zeros((4, 4), bool))


@pytest.mark.parametrize("length", [12, 20, 30])
def test_short_crack_has_its_width(length):
    image = np.full((40, 60, 3), 160, np.uint8)
    image[19:21, 10 : 10 + length] = 20
    (crack,) = measure_cracks(image, image[..., 0] < 100)
    assert (crack.median_width_px, crack.max_width_px) == pytest.approx((2, 2), abs=0.3)


@pytest.mark.parametrize(("width", "angle"), [(1, 0.2), (2, 0.8), (5, 1.5), (20, 2.5)])
def test_crack_is_traced_in_a_box_and_along_a_polyline(width, angle):
    rng, size = np.random.default_rng(0), (400, 400)
    curve = scenes.create_curve(rng, (200, 200), 280, angle)
    image = scenes.degrade_image(rng, 160 * (1 - 0.88 * scenes.render_crack(size, np.eye(3), curve, width)))
    box, vertices = [*curve.min(0) - 20, *curve.max(0) + 20], curve[::280] + rng.uniform(-3, 3, (5, 2))
    for track in (trace_box_crack(image, box), trace_polyline_crack(image, vertices)):
        crack = summarize_tracks([track], None)
        assert crack.length_px == pytest.approx(280, rel=0.03)
        assert crack.median_width_px == pytest.approx(width, rel=0.1, abs=0.2)


def test_box_with_texture_or_a_shadow_edge_has_no_crack():
    rng = np.random.default_rng(0)
    texture, shadow = scenes.create_texture(rng, (400, 400)), np.repeat([80, 160], 200)[:, None] * np.ones(400)
    for gray in (texture, shadow):
        assert trace_box_crack(scenes.degrade_image(rng, gray), (50, 150, 350, 250)) is None
