import io
import re

import measurement_scenes as scenes
import msgspec
import numpy as np
import pytest
from PIL import ExifTags, Image
from pypdf import PdfReader

from codebrim_tools.measurement.markers import detect_marker_scale, render_marker_sheet
from codebrim_tools.measurement.metadata_scale import build_distance_scale, read_embedded_scale
from codebrim_tools.measurement.scale import Scale, build_rectangle_scale, build_two_point_scale, build_uniform_scale
from codebrim_tools.system.errors import CodebrimError


def encode_photo(xmp=b"", **tags):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in tags.items()}
    Image.new("RGB", (360, 240)).save(buffer, "JPEG", exif=exif, xmp=xmp)
    return buffer.getvalue()


def encode_geotiff(pixel_size, northing, keys):
    directory = (1, 1, 0, len(keys), *(number for key, value in keys.items() for number in (key, 0, 1, value)))
    tags = {33550: (*pixel_size, 0.0), 33922: (0.0, 0.0, 0.0, 0.0, northing, 0.0), 34735: directory}
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "TIFF", tiffinfo=tags)
    return buffer.getvalue()


def test_two_points():
    assert build_two_point_scale([[0, 0], [30, 40]], 100).get_mm_per_pixel((5, 5)) == pytest.approx(2)


def test_four_corners_survive_storage():
    corners = [[10, 10], [200, 30], [180, 150], [20, 120]]
    scale = msgspec.json.decode(msgspec.json.encode(build_rectangle_scale(corners, 300, 200)), type=Scale)
    np.testing.assert_allclose(scale.to_millimeters(corners), [[0, 0], [300, 0], [300, 200], [0, 200]], atol=1e-3)
    assert scale.source == "four_corners"
    assert scale.get_relative_uncertainty((100, 80)) < scale.get_relative_uncertainty((900, 80))


@pytest.mark.parametrize(
    ("tags", "sensor_width_mm"),
    [
        ({}, 36),
        ({"FocalLengthIn35mmFilm": 50}, None),
        ({"FocalPlaneXResolution": 2540.0, "ExifImageWidth": 3600, "ExifImageHeight": 2400}, None),
    ],
)
def test_distance_follows_the_thin_lens_equation(tags, sensor_width_mm):
    scale = build_distance_scale(encode_photo(FocalLength=50.0, **tags), 2050, sensor_width_mm)
    assert scale.get_mm_per_pixel((0, 0)) == pytest.approx(4)  # 0.1 mm pixels at a magnification of 1/40


@pytest.mark.parametrize(
    ("xmp", "expected"),
    [
        (b'<a drone-dji:LRFStatus="Normal" drone-dji:LRFTargetDistance="2.050"/>', 4),
        (b"<drone-dji:LRFTargetDistance>+2.05</drone-dji:LRFTargetDistance>", 4),
        (b'<a drone-dji:LRFStatus="TooFar" drone-dji:LRFTargetDistance="2.050"/>', None),
        (b'<a drone-dji:RelativeAltitude="+20.5"/>', None),
    ],
)
def test_only_a_valid_laser_distance_gives_a_scale(xmp, expected):
    scale = read_embedded_scale(encode_photo(xmp, FocalLength=50.0, FocalLengthIn35mmFilm=50, SubjectDistance=3.0))
    assert (scale and scale.get_mm_per_pixel((0, 0))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("pixel_size", "northing", "keys", "expected"),
    [
        ((0.002, 0.003), 5e6, {1024: 1, 3072: 32633}, (2, 3)),
        ((0.01, 0.01), 5e6, {1024: 1, 3076: 9002}, (3.048, 3.048)),
        ((0.002, 0.002), 8399737.89, {1024: 1, 3072: 3857, 3076: 9001}, (1, 1)),  # 60 degrees north
        ((1e-8, 1e-8), 60.0, {1024: 2}, (0.558, 1.11412)),  # a degree is 55.800 by 111.412 km there
    ],
)
def test_geotiff(pixel_size, northing, keys, expected):
    scale = read_embedded_scale(encode_geotiff(pixel_size, northing, keys))
    assert scale.to_millimeters([1, 1])[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("build_scale", "message"),
    [
        (lambda: build_uniform_scale(0), "impossible"),
        (lambda: build_uniform_scale(float("nan")), "impossible"),
        (lambda: build_two_point_scale([[5, 5], [5, 5]], 10), "0.0 pixels apart"),
        (lambda: build_two_point_scale([[0, 0], [50, 0]], -1), "positive"),
        (lambda: build_rectangle_scale([[0, 0], [50, 50], [50, 0], [0, 50]], 1, 1), "in order"),
        (lambda: build_distance_scale(encode_photo(), 2000), "no focal length"),
        (lambda: build_distance_scale(encode_photo(FocalLength=50.0), 2000), "no sensor size"),
        (lambda: build_distance_scale(encode_photo(FocalLength=50.0), 2, 36), "check its unit"),
        (lambda: build_distance_scale(encode_photo(ExifImageWidth=400, ExifImageHeight=400), 2000), "cropped"),
        (lambda: read_embedded_scale(encode_geotiff((1.0, 1.0), 0.0, {1024: 1})), "unit"),
        (lambda: render_marker_sheet(300), "20 to 160"),
    ],
)
def test_impossible_scale_is_an_error(build_scale, message):
    with pytest.raises(CodebrimError, match=message):
        build_scale()


def test_marker_is_refined_at_full_resolution():
    size = (3400, 500)
    gray = np.full(size[::-1], 150, np.float32)
    scenes.render_marker(gray, scenes.create_camera(size, 0, 0), (300.25, 0), 160)
    scale = detect_marker_scale(scenes.degrade_image(np.random.default_rng(0), gray), 80)
    np.testing.assert_allclose(scale.corners[::2], [[1920.25, 170], [2080.25, 330]], atol=0.15)


def test_texture_has_no_marker():
    rng = np.random.default_rng(0)
    assert detect_marker_scale(scenes.degrade_image(rng, scenes.create_texture(rng, (600, 400)))) is None


def test_sheet_draws_a_detectable_marker_at_true_size():
    content = PdfReader(io.BytesIO(render_marker_sheet(120))).pages[0].get_contents().get_data().decode()
    page = np.full((800, 600, 3), 255, np.uint8)  # one pixel for each point
    for x, y, width, height in np.array(re.findall(r"(\S+) (\S+) (\S+) (\S+) re\b", content), float):
        page[round(800 - y - height) : round(800 - y), round(x) : round(x + width)] = 0
    assert detect_marker_scale(page, 120).get_mm_per_pixel((300, 330)) == pytest.approx(25.4 / 72, rel=0.005)
