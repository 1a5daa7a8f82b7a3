import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import read_csv_rows, read_directory_contents, write_image, write_text
from PIL import Image

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.imaging.degradation import degrade_image
from codebrim_tools.imaging.enhance import CORRECTIONS, apply_corrections
from codebrim_tools.imaging.image_io import read_image
from codebrim_tools.imaging.quality import list_quality_issues, measure_image_quality


@pytest.fixture(scope="module")
def concrete_image():
    """Gray concrete with detail at every scale, a rust stain and a white deposit."""
    rng = np.random.default_rng(0)
    grain = sum(
        cv2.resize(rng.normal(0, 8, (n, n)), (512, 512), interpolation=cv2.INTER_CUBIC)
        for n in (8, 16, 32, 64, 128, 256)
    )
    pixels = np.full((512, 512, 3), (152.0, 150, 145))
    pixels[60:200, 60:200], pixels[300:360, 300:360] = (150, 82, 38), (215, 215, 210)
    return (pixels + grain[..., None]).clip(0, 255).astype(np.uint8)


def multiply_channels(pixels, gains):
    return (pixels * np.array(gains)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("correction", CORRECTIONS)
def test_correction_matches_degradation_and_preserves_defects(concrete_image, correction, seed):
    degraded = degrade_image(concrete_image, correction, np.random.default_rng(seed))
    if correction == "colour":
        degraded = multiply_channels(concrete_image, [(0.72, 1, 1.25), (0.8, 1.1, 0.8), (0.75, 1, 1)][seed])
    corrected, applied = apply_corrections(degraded, measure_image_quality(degraded))
    assert (list_quality_issues(measure_image_quality(degraded)), applied) == (
        [CORRECTIONS[correction][0]],
        [correction],
    )
    assert cv2.PSNR(corrected, concrete_image) > cv2.PSNR(degraded, concrete_image) + 1
    rust, deposit, concrete = (corrected[a:b, a:b].mean((0, 1)) for a, b in ((80, 180), (310, 350), (400, 500)))
    assert rust[0] > 1.4 * rust[1] > 1.9 * rust[2]
    assert deposit.min() > concrete.max() + 25 and np.ptp(deposit) < 25


def test_degenerate_images_are_handled(concrete_image):
    rust = cv2.resize(concrete_image[60:200, 60:200], (140, 140))
    assert "colour" not in apply_corrections(rust, measure_image_quality(rust))[1]
    for pixels in (concrete_image[:1, :1], concrete_image[:3], concrete_image * 0, concrete_image * 0 + 255):
        quality = measure_image_quality(pixels)
        assert list_quality_issues(quality) or pixels.any()
        assert apply_corrections(pixels, quality)[0].shape == pixels.shape


@pytest.mark.parametrize(
    "color", [(170, 110, 70), (190, 150, 110), (200, 160, 100), (150, 105, 90), (120, 140, 90)], ids=str
)
def test_close_up_of_a_stain_keeps_its_color(tmp_path, concrete_image, color):
    """Rust, pale rust, ochre, red-brown and algae, each filling the frame."""
    path = write_image(
        tmp_path / "stain.png", pixels=multiply_channels(concrete_image[210:, :290], np.divide(color, 150))
    )
    result = api.enhance(path, tmp_path / "out").photos["stain.png"]
    assert (result.faults, result.corrections) == ([], [])
    assert (tmp_path / "out/stain.png").read_bytes() == path.read_bytes()


def test_real_close_ups_of_rusty_bars_keep_their_color(shared_data):
    dataset = read_dataset(shared_data / "concrete3").select_split("val")
    column, crop_count = dataset.classes.index("ExposedBars"), 0
    for sample in dataset.samples:
        pixels = read_image(sample.image).pixels
        for x1, y1, x2, y2 in sample.annotations.xyxy[sample.annotations.labels[:, column]].astype(int):
            if min(x2 - x1, y2 - y1) >= 16:
                crop = pixels[y1:y2, x1:x2].copy()
                assert apply_corrections(crop, measure_image_quality(crop), ["colour"])[1] == [], sample.name
                crop_count += 1
    assert crop_count > 100


def test_few_real_images_have_quality_issues(shared_data):
    paths = sorted(shared_data.glob("concrete3/images/*"))[::15] + sorted(shared_data.glob("ozgenel-4k/*/*"))[::40]
    qualities = [measure_image_quality(np.asarray(Image.open(path).convert("RGB"))) for path in paths]
    flagged = list(filter(list_quality_issues, qualities))
    assert len(flagged) < 0.06 * len(paths)


def test_enhance_copies_good_images_and_changes_no_original(tmp_path, concrete_image, run_cli, run_failing_command):
    exif = Image.Exif()
    exif[0x0112], exif[0x8825] = 6, {1: "N", 2: (1.0, 2.0, 3.0), 3: "E", 4: (4.0, 5.0, 6.0)}
    write_image(tmp_path / "in/good.jpg", pixels=concrete_image)
    write_image(tmp_path / "in/deck/dark.jpg", pixels=concrete_image[:400] // 4, exif=exif)
    write_image(tmp_path / "in/deck/dark.webp", pixels=concrete_image // 4)
    write_image(tmp_path / "in/deck/dark.webp.jpg", pixels=concrete_image)
    write_text(tmp_path / "in/broken.jpg", "no image")
    before = read_directory_contents(tmp_path / "in")
    status, _, stderr = run_cli("enhance", tmp_path / "in", "--out", tmp_path / "out")
    assert (status, "broken.jpg" in stderr, read_directory_contents(tmp_path / "in")) == (1, True, before)
    assert (tmp_path / "out/good.jpg").read_bytes() == before["good.jpg"]
    first_corrections = {
        row["file"]: row["corrections"].partition(" ")[0] for row in read_csv_rows(tmp_path / "out", "enhance.csv")
    }
    assert first_corrections == {
        "deck/dark.jpg": "illumination",
        "deck/dark.webp.jpg.jpg": "illumination",
        "deck/dark.webp.jpg": "",
        "good.jpg": "",
    }
    corrected = Image.open(tmp_path / "out/deck/dark.jpg")
    assert (corrected.size, 0x0112 in corrected.getexif()) == ((400, 512), False)
    gps = corrected.getexif().get_ifd(0x8825)
    assert (gps[1], gps[3], [round(float(value), 2) for value in gps[2] + gps[4]]) == ("N", "E", [1, 2, 3, 4, 5, 6])
    assert np.median(corrected) > 120
    assert "never overwritten" in run_failing_command("enhance", tmp_path / "in", "--out", tmp_path / "in")


@pytest.mark.parametrize(
    ("model", "helped_on_val", "enhance", "expected"),
    [
        ("run", "illumination", None, True),
        ("run", "denoising", None, False),
        ("run", "illumination", False, False),
        ("run", "denoising", True, True),
        ("run/model.weights", "illumination", None, False),
        ("run/model.weights", "illumination", True, True),
    ],
)
def test_detect_enhances_by_default_only_where_it_helped_on_val(release_files, model, helped_on_val, enhance, expected):
    tuning = json.loads(Path("run/tuning.json").read_text())
    tuning["corrections"][helped_on_val] = {"on_spoiled": 0.1, "on_own": 0.0, "used": True}
    write_text(Path("run/tuning.json"), json.dumps(tuning))
    dark_path = write_image(Path("dark.png"), pixels=np.asarray(Image.open("images/p001.jpg")) // 5)
    result = api.detect(model, dark_path, "out", enhance=enhance, verify=False, device="cpu")
    assert result.retake == {"dark.png": ["dark"]}
    assert ("illumination" in result.record.photos[0].corrections) == expected


def test_training_measures_every_correction_and_uses_none_without_a_gain(trained_run):
    gains = json.loads((trained_run / "tuning.json").read_text())["corrections"]
    assert gains.keys() == CORRECTIONS.keys()
    assert [name for name, gain in gains.items() if gain["used"] and gain["on_spoiled"] <= 0] == []


def test_color_measures_exclude_black_borders_and_clipped_pixels():
    pixels = np.full((96, 96, 3), (120, 100, 50), np.uint8)
    pixels[:10], pixels[10:20], pixels[20:30] = (3, 2, 1), (90, 255, 90), (200, 200, 15)
    quality = measure_image_quality(pixels)
    assert (quality.red, quality.blue) == pytest.approx(np.log([1.2, 0.5]), abs=1e-3)
    assert quality.highlights - quality.contrast == pytest.approx(100.28, abs=2e-3)
