"""Orthomosaics, at a lowered size threshold. The same file read whole is the reference."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio
from builders import read_csv_rows
from PIL import Image
from predictor_double import SPALL_COLOR, PredictorDouble, install_predictor_double

from codebrim_tools import api
from codebrim_tools.structures.masks import BitmapMask, unite_masks


def write_geotiff(path, bands, crs="EPSG:32632", **options):
    """One millimeter a pixel. The top left corner is at 9 degrees east on the equator, the origin of UTM zone 32."""
    count, height, width = bands.shape
    options |= {"crs": crs, "transform": rasterio.Affine(0.001, 0, 500_000, 0, -0.001, 0), "tiled": True}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options) as dataset:
        dataset.write(bands)
    return path


@pytest.fixture
def scene(monkeypatch):
    """A U-shaped crack through most windows, a short one in an overlap, and a spall on a corner of four windows."""
    install_predictor_double(monkeypatch)
    pixels = np.full((600, 800, 3), 160, np.uint8)
    cv2.polylines(pixels, [np.array([[30, 40], [760, 90], [740, 560], [40, 500]])], False, (30, 30, 30))
    cv2.line(pixels, (210, 330), (225, 400), (30, 30, 30), 2)
    cv2.circle(pixels, (400, 215), 90, SPALL_COLOR, -1)
    return pixels.transpose(2, 0, 1)


def lower_mosaic_threshold(monkeypatch):
    monkeypatch.setattr("codebrim_tools.imaging.mosaic.MAX_PIXELS", 100_000)
    monkeypatch.setattr("codebrim_tools.survey.mosaic_findings.WINDOW_SIZE", 256)
    monkeypatch.setattr("codebrim_tools.survey.mosaic_findings.WINDOW_OVERLAP", 64)


def list_boxes(survey):
    return sorted((finding.label, finding.x1, finding.y1, finding.x2, finding.y2) for finding in survey.findings)


def test_windows_give_the_findings_of_the_full_image(tmp_path, monkeypatch, scene):
    path = write_geotiff(tmp_path / "deck.tif", scene)
    expected = api.detect("double", path, tmp_path / "whole", save_masks=True)
    lower_mosaic_threshold(monkeypatch)
    sizes, predict = [], PredictorDouble.predict_findings
    monkeypatch.setattr(PredictorDouble, "predict_findings", lambda *a: sizes.append(a[1].size) or predict(*a))
    actual = api.detect("double", path, tmp_path / "windows", save_masks=True)
    assert (set(sizes), len(actual.findings), list_boxes(actual)) == ({(256, 256)}, 3, list_boxes(expected))
    for a, b in zip(*(sorted(survey.findings, key=lambda row: row.x1) for survey in (actual, expected)), strict=True):
        assert (a.length_mm or a.area_mm2) == pytest.approx(b.length_mm or b.area_mm2, rel=0.01, abs=3)
        assert (a.median_width_mm or 0) == pytest.approx(b.median_width_mm or 0, abs=0.2)
    for label in ("Crack", "Spallation"):
        masks = (Image.open(tmp_path / name / f"masks/{label}/deck.tif.png") for name in ("whole", "windows"))
        assert np.array_equal(*masks)

    pictures = {path.name: path.read_bytes() for path in (tmp_path / "windows/pictures").iterdir()}
    shutil.rmtree(tmp_path / "windows/pictures")
    api.detect("double", write_geotiff(tmp_path / "b.tif", scene[:, :9, :9]), tmp_path / "windows")
    assert len(pictures) == 4
    assert {name: (tmp_path / "windows/pictures" / name).read_bytes() for name in pictures} == pictures


@pytest.mark.parametrize("is_mosaic", [False, True])
def test_findings_have_map_coordinates(tmp_path, monkeypatch, scene, is_mosaic):
    if is_mosaic:
        lower_mosaic_threshold(monkeypatch)
    api.detect("double", write_geotiff(tmp_path / "deck.tif", scene), tmp_path / "out")
    (row,) = (row for row in read_csv_rows(tmp_path / "out") if row["label"] == "Spallation")
    assert (float(row["map_x"]), float(row["map_y"]), row["crs"]) == (500_000.4005, -0.2155, "EPSG:32632")
    features = json.loads((tmp_path / "out/findings.geojson").read_text())["features"]
    (ring,) = next(item for item in features if item["properties"]["label"] == "Spallation")["geometry"]["coordinates"]
    expected = 9 + 0.4005 / 0.9996 / 111_319.5, -0.2155 / 0.9996 / 110_574.3  # meters per degree at the equator
    assert np.mean(ring[:4], 0) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("crs", [None, 'LOCAL_CS["site",UNIT["metre",1]]'])
def test_a_local_grid_has_map_coordinates_and_no_geojson(tmp_path, scene, crs):
    survey = api.detect("double", write_geotiff(tmp_path / "wall.tif", scene[:, 100:320, 300:500], crs), tmp_path / "o")
    assert [(finding.map_x, finding.map_y) for finding in survey.findings] == [(500_000.1005, -0.1155)]
    assert not (tmp_path / "o/findings.geojson").exists()


def test_12_bit_samples_and_transparent_borders_add_no_finding(tmp_path, monkeypatch, scene):
    lower_mosaic_threshold(monkeypatch)
    expected = api.detect("double", write_geotiff(tmp_path / "a.tif", scene), tmp_path / "a", csv_only=True)
    bands = np.concatenate([scene.astype(np.uint16) * 16, np.full((1, 600, 800), 65535, np.uint16)])
    bands[:, :, :3] = 0
    path = write_geotiff(tmp_path / "b.tif", bands, photometric="RGB", alpha="YES")
    assert list_boxes(api.detect("double", path, tmp_path / "b", csv_only=True)) == list_boxes(expected)


def test_boxes_without_masks_are_merged(tmp_path, monkeypatch, scene):
    lower_mosaic_threshold(monkeypatch)
    predict = PredictorDouble.predict_findings
    monkeypatch.setattr(PredictorDouble, "predict_findings", lambda *a: [replace(f, masks=None) for f in predict(*a)])
    survey = api.detect("double", write_geotiff(tmp_path / "a.tif", scene), tmp_path / "out", csv_only=True)
    assert [box for box in list_boxes(survey) if box[0] == "Spallation"] == [("Spallation", 310, 125, 491, 306)]


def test_a_truncated_mosaic_is_not_inspected(tmp_path, monkeypatch, scene):
    lower_mosaic_threshold(monkeypatch)
    path = write_geotiff(tmp_path / "a.tif", scene)
    path.write_bytes(path.read_bytes()[:1_000_000])
    survey = api.detect("double", path, tmp_path / "out", csv_only=True)
    assert survey.unreadable == ["a.tif: cut off or damaged; export it again"]


def test_a_bigtiff_over_the_mosaic_limit_is_refused(tmp_path, monkeypatch):
    install_predictor_double(monkeypatch)
    options = {"tiled": True, "blockxsize": 4096, "blockysize": 4096, "sparse_ok": True, "bigtiff": "YES"}
    transform = rasterio.Affine.scale(0.001)
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 200_000, 60_000, 3, None, transform, "uint8", **options).close()
    (message,) = api.detect("double", tmp_path / "a.tif", tmp_path / "out", csv_only=True).unreadable
    assert "limit of 10 gigapixels" in message


def test_bands_reassemble_a_mask(monkeypatch):
    monkeypatch.setattr("codebrim_tools.structures.masks._BAND_PIXELS", 500)
    pixels = np.random.default_rng(0).random((2, 70, 37)) < 0.1
    union = unite_masks([BitmapMask.from_array(layer, 5, 9) for layer in pixels])
    assert np.array_equal(union.to_array(), pixels.any(0))
    assert np.array_equal(union.clip((10, 20, 30, 60)).to_array(), pixels.any(0)[11:51, 5:25])
