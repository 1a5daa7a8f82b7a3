"""EXIF, pixel formats and damaged images."""

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import (
    create_texture,
    format_annotation_xml,
    write_coco_file,
    write_image,
    write_labelled_image,
    write_text,
)
from PIL import Image, ImageOps

from codebrim_tools import api
from codebrim_tools.imaging.image_io import read_header, read_image
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.system.errors import UnreadableImageError


def write_marked_image(path, orientation):
    """Stored as 120x60, with a white patch at x 10..40, y 5..25. Returns the patch's box in the upright image."""
    pixels = np.zeros((60, 120, 3), np.uint8)
    pixels[5:25, 10:40] = 255
    write_image(path, pixels=pixels, orientation=orientation)
    return ImageOps.exif_transpose(Image.open(path)).convert("L").point(lambda value: 255 * (value > 127)).getbbox()


def assert_label_covers_patch(output_directory):
    _, x, y, w, h = map(float, (output_directory / "train/a.txt").read_text().split())
    path = str(output_directory / "train/a.jpg")
    for pixels in (cv2.imread(path), cv2.imread(path, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)):
        rows, columns = np.nonzero(pixels[..., 0] > 127)
        patch = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / (pixels.shape[1::-1] * 2)
        assert patch == pytest.approx([x - w / 2, y - h / 2, x + w / 2, y + h / 2], abs=1e-5)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
def test_codebrim_boxes_refer_to_stored_pixels(tmp_path, orientation, suffix):
    write_marked_image(tmp_path / f"in/a.{suffix}", orientation)
    write_text(tmp_path / "in/a.xml", format_annotation_xml([((11, 6, 40, 25), ["Crack"])], (120, 60)))
    api.convert(tmp_path / "in", tmp_path / "out")
    assert_label_covers_patch(tmp_path / "out")


@pytest.mark.parametrize("orientation", [6, 8])
@pytest.mark.parametrize("labels", ["voc stored", "voc upright", "coco stored", "coco upright", "yolo upright"])
def test_size_tag_selects_the_coordinate_frame(tmp_path, orientation, labels):
    source = tmp_path / "in"
    upright = write_marked_image(source / "a.jpg", orientation)
    (x1, y1, x2, y2), size = ((10, 5, 40, 25), (120, 60)) if "stored" in labels else (upright, (60, 120))
    if "voc" in labels:
        write_text(source / "a.xml", format_annotation_xml([((x1 + 1, y1 + 1, x2, y2), ["c"])], size, voc=True))
    elif "coco" in labels:
        write_coco_file(source / "a.json", [("a.jpg", *size)], [(1, 1, [x1, y1, x2 - x1, y2 - y1])], {1: "c"})
    else:
        write_text(source / "classes.txt", "c")
        write_text(source / "a.txt", f"0 {(x1 + x2) / 120} {(y1 + y2) / 240} {(x2 - x1) / 60} {(y2 - y1) / 120}")
    api.convert(source, tmp_path / "out")
    assert_label_covers_patch(tmp_path / "out")


def test_pixel_formats_decode_to_equal_pixels(tmp_path):
    color = Image.fromarray(create_texture((320, 240)))
    gray = color.convert("L")
    gray.save(tmp_path / "gray.jpg", quality=98)
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(tmp_path / "gray16.png")
    cv2.imwrite(str(tmp_path / "deep.png"), np.asarray(color)[..., ::-1].astype(np.uint16) * 257)
    cv2.imwrite(str(tmp_path / "deep.tif"), np.asarray(color)[..., ::-1].astype(np.uint16) * 257)
    color.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    color.convert("RGBA").save(tmp_path / "alpha.png")
    color.save(tmp_path / "two.jpg", "MPO", save_all=True, append_images=[gray.convert("RGB")], quality=98)
    color.save(tmp_path / "tail.jpg", quality=98)
    with (tmp_path / "tail.jpg").open("ab") as file:
        file.write(b"\0trailing bytes" * 50)
    for path in tmp_path.iterdir():
        expected = np.asarray(gray.convert("RGB") if "gray" in path.name else color)
        assert np.abs(read_image(FileRef.from_path(path)).pixels - expected.astype(int)).mean() < 3, path.name


@pytest.mark.parametrize("name", ["upright.heic", "rotated.heic"])
def test_heic_is_decoded_upright(synthetic_dataset, name):
    file = FileRef.from_path(Path(__file__).parents[1] / "fixtures/heic" / name)
    expected = np.asarray(Image.open(synthetic_dataset / "images/p001.jpg"), int)
    assert read_header(file).size == (128, 96)
    assert np.abs(read_image(file).pixels - expected).mean() < 5


@pytest.mark.parametrize("flags", [[], ["--max-side", "64"]])
def test_damaged_images_are_reported_and_skipped(tmp_path, run_cli, flags):
    for seed, stem in enumerate(["good", "cut", "empty", "page"]):
        write_labelled_image(tmp_path / "in", stem, size=(640, 480), seed=seed)
    images = tmp_path / "in/images"
    (images / "cut.jpg").write_bytes((images / "cut.jpg").read_bytes()[:-4000])
    (images / "empty.jpg").write_bytes(b"")
    (images / "page.jpg").write_text("<html>")
    status, _, stderr = run_cli("convert", tmp_path / "in", tmp_path / "out", *flags)
    assert status == 1
    assert all(f"{stem}.jpg" in stderr for stem in ("cut", "empty", "page"))
    assert sorted(path.name for path in (tmp_path / "out").glob("*/*")) == ["good.jpg", "good.txt"]


@pytest.mark.parametrize(("size", "is_allowed"), [(15_000, True), (16_000, False), (60_000, False)])
def test_pixel_limit_is_checked_on_the_header(tmp_path, size, is_allowed):
    data = bytearray(write_image(tmp_path / "a.jpg").read_bytes())
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = struct.pack(">HH", size, size)
    (tmp_path / "a.jpg").write_bytes(data)
    if is_allowed:
        assert read_header(FileRef.from_path(tmp_path / "a.jpg")).size == (size, size)
    else:
        with pytest.raises(UnreadableImageError, match="250 megapixels"):
            read_header(FileRef.from_path(tmp_path / "a.jpg"))
