"""Every writer followed by its reader, on seeded random masks."""

import cv2
import numpy as np
import pytest
from builders import list_boxes
from label_cases import NAMES, NAMES_TEXT, SIZE, YOLO_A, build_coco, draw_boxes, render_class, write_files
from pycocotools import mask as coco_mask

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset

MASK_FORMATS = ("coco", "yolo-seg", "masks", "label-studio")


def write_random_masks(root, seed):
    """Hairlines, rings and noise, which overlap and touch the edges. Returns the masks (3, H, W) of each image."""
    rng, expected, annotations = np.random.default_rng(seed), {}, []
    for image_id in (1, 2, 3):
        masks = expected[f"{image_id}.jpg"] = np.zeros((3, *SIZE[::-1]), np.uint8)
        cv2.polylines(masks[0], [rng.integers((-20, -20), (220, 120), (5, 2)).astype(np.int32)], False, 1)
        cv2.circle(masks[1], rng.integers(SIZE).tolist(), int(rng.integers(10, 40)), 1, 5)
        masks[2, -12:, -12:] = rng.random((12, 12)) < 0.6
        for label, pixels in enumerate(masks, 1):
            rle = coco_mask.encode(np.asfortranarray(pixels))
            rle["counts"] = rle["counts"].decode()
            annotations.append({"image_id": image_id, "category_id": label, "segmentation": rle})
    write_files(root, dict.fromkeys(expected) | {"a.json": build_coco(annotations, dict(enumerate(expected, 1)))})
    return expected


def render_dataset(path):
    dataset = read_dataset(path)
    assert dataset.classes == NAMES
    return {
        s.name.rpartition("/")[2]: np.array([render_class(s, label) for label in range(3)]) for s in dataset.samples
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("to", MASK_FORMATS)
def test_masks_and_splits_are_unchanged(tmp_path, to, seed):
    expected = write_random_masks(tmp_path / "in", seed)
    conversion = api.convert(tmp_path / "in", tmp_path / "out", to=to)
    np.testing.assert_equal(render_dataset(tmp_path / "out"), expected)
    assert read_dataset(tmp_path / "out").count_by_split()[0] == conversion.photos


@pytest.mark.parametrize("to", ["yolo", "voc", "coco", "label-studio"])
def test_boxes_are_unchanged(tmp_path, to):
    rng = np.random.default_rng(0)
    boxes = rng.uniform((0, 0, 2, 2), (100, 50, 100, 50), (20, 4)).round(1).tolist()
    document = build_coco([{"category_id": int(rng.integers(1, 4)), "bbox": box} for box in boxes], {1: "a&b é.jpg"})
    api.convert(write_files(tmp_path / "in", {"a&b é.jpg": None, "a.json": document}), tmp_path / "out", to=to)
    assert list_boxes(read_dataset(tmp_path / "out")) == list_boxes(read_dataset(tmp_path / "in"))


@pytest.mark.parametrize("to", MASK_FORMATS)
def test_tiles_and_folds_carry_masks(tmp_path, to):
    expected = write_random_masks(tmp_path / "in", 0)
    api.convert(tmp_path / "in", tmp_path / "out", to=to, tiles=100, folds=2)
    tiles = {name: masks for name, masks in render_dataset(tmp_path / "out/fold2").items() if "__tile_" in name}
    assert len(tiles) == 9
    for name, masks in tiles.items():
        left = int(name.split("_")[-2])
        assert np.array_equal(masks, expected[f"{name[0]}.jpg"][:, :, left : left + 100])


@pytest.mark.parametrize("to", MASK_FORMATS)
def test_max_side_scales_masks(tmp_path, to):
    write_files(tmp_path / "in", {"images/a.jpg": None, "masks/a.png": draw_boxes(((20, 10, 80, 40), 255))})
    api.convert(tmp_path / "in", tmp_path / "out", to=to, max_side=100)
    (sample,) = read_dataset(tmp_path / "out").samples
    assert np.array_equal(render_class(sample, 0), draw_boxes(((10, 5, 40, 20), 1))[:50, :100])


def test_the_default_format_holds_only_boxes(tmp_path):
    write_random_masks(tmp_path / "in", 0)
    api.convert(tmp_path / "in", tmp_path / "out")
    assert {len(row.split()) for path in tmp_path.glob("out/*/*.txt") for row in path.read_text().splitlines()} == {5}


def test_boxes_are_not_written_as_masks(tmp_path, run_failing_command):
    data = write_files(tmp_path / "in", {"a.jpg": None, "a.txt": f"0 {YOLO_A}", "obj.names": NAMES_TEXT})
    assert "no masks" in run_failing_command("convert", data, tmp_path / "out", "--to", "masks")
