"""Mask images, alone and beside boxes."""

import numpy as np
import pytest
from builders import format_annotation_xml, list_boxes, write_image
from label_cases import CRACK_A, NAMES_TEXT, SIZE, SPALLATION_B, A, B, draw_boxes, read_boxes, render_class, write_files
from PIL import Image

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset

BINARY = draw_boxes((A, 255), (B, 255))
COLORS = draw_boxes((A, (128, 0, 0)), (B, (0, 128, 0)), channels=(3,))
LABELMAP = "background:0,0,0::\nCrack:128,0,0::\nSpallation:0,128,0::\n"
TWO_CRACKS = {"a.jpg": [CRACK_A, (B, ["Crack"])]}
BOXES_XML = format_annotation_xml([((21, 11, 80, 40), ["Crack"]), ((1, 1, 200, 100), ["ExposedBars"])], SIZE)


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.jpg": None, "masks/a.png": BINARY, "classes.txt": "Crack\n"},
        {"images/a.jpg": None, "masks/a.png": BINARY // 255},
        {"images/a.jpg": None, "masks/a.png": BINARY.astype(np.uint16) * 257},
        {"images/a.jpg": None, "masks/a.png": BINARY > 0},
        {"images/a.jpg": None, "masks/a.png": np.dstack([BINARY, 0 * BINARY, 0 * BINARY])},
        {"images/a.jpg": None, "masks/a.png": np.dstack([0 * BINARY] * 3 + [BINARY])},
        {"images/a.jpg": None, "masks/a.png": BINARY[::2, ::2]},
        {"images/a.jpg": None, "masks/Crack/a.jpg.png": BINARY},
        {"images/a.jpg": None, "masks/a.png": 255 - BINARY, "labelmap.txt": "background:255,255,255\nCrack:0,0,0"},
        {"train_img/a.jpg": None, "train_lab/a.png": BINARY},
        {"a.jpg": None, "a_mask.png": BINARY},
        {"a.jpg": None, "a.png": BINARY},
    ],
)
def test_a_binary_mask_gives_a_box_for_each_component(tmp_path, files):
    assert read_boxes(tmp_path, files) == TWO_CRACKS


def test_jpeg_artifacts_add_no_box(tmp_path):
    write_image(tmp_path / "masks/a.jpg", pixels=BINARY, quality=75)
    assert read_boxes(tmp_path, {"images/a.jpg": None}) == TWO_CRACKS


def test_the_class_can_be_named_and_other_layers_are_not_photos(tmp_path):
    write_files(tmp_path, {"images/a.jpg": None, "masks/a.png": draw_boxes((B, 255)), "formwork/a.png": BINARY})
    dataset = read_dataset(tmp_path, api.ReadOptions(classes="Spallation", negatives=True))
    assert (list_boxes(dataset), dataset.issues.list_entries()) == ({"a.jpg": [SPALLATION_B]}, {})


@pytest.mark.parametrize("with_boxes", [False, True])
def test_the_size_of_a_mask_tells_its_orientation(tmp_path, with_boxes):
    write_image(tmp_path / "images/a.jpg", SIZE, orientation=6)
    xml = format_annotation_xml([((21, 11, 80, 40), ["Crack"])], SIZE)
    write_files(tmp_path, {"masks/a.png": draw_boxes((A, 255))} | ({"a.xml": xml} if with_boxes else {}))
    dataset = read_dataset(tmp_path)
    assert list_boxes(dataset) == {"a.jpg": [((60, 20, 90, 80), ["Crack"])]}
    assert np.array_equal(render_class(dataset.samples[0], 0), np.rot90(draw_boxes((A, 1)), -1))


def test_a_palette_with_a_void_border(tmp_path):
    image = Image.fromarray(draw_boxes((A, 1), ((116, 46, 184, 94), 255), (B, 2)))
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[0] * 756, 224, 224, 192])
    (tmp_path / "SegmentationClass").mkdir()
    image.save(tmp_path / "SegmentationClass/a.png")
    files = {"JPEGImages/a.jpg": None, "labelmap.txt": LABELMAP, "ImageSets/Segmentation/val.txt": "a\n"}
    dataset = read_dataset(write_files(tmp_path, files))
    assert list_boxes(dataset.select_split("val")) == {"a.jpg": [CRACK_A, SPALLATION_B]}


@pytest.mark.parametrize(
    "files",
    [
        {"masks/a.png": COLORS, "labelmap.txt": LABELMAP},
        {"masks/a.png": COLORS, "labelmap.txt": "background:::\nCrack:::\nSpallation:::\n"},
        {"masks/a.png": draw_boxes((A, 1), (B, 2)), "classes.txt": NAMES_TEXT},
        {"masks/a.png": draw_boxes((A, 1), (B, 2)), "classes.txt": "_background_\n" + NAMES_TEXT},
        {
            "a_mask.png": draw_boxes((A, 2), (B, 1)),
            "_classes.csv": "Pixel Value, Class\n0, background\n1, Spallation\n2, Crack",
        },
        {"masks/Crack/a.png": draw_boxes((A, 255)), "masks/Spallation/a.png": draw_boxes((B, 255))},
    ],
)
def test_masks_of_several_classes(tmp_path, files):
    assert read_boxes(tmp_path, {"a.jpg": None} | files) == {"a.jpg": [CRACK_A, SPALLATION_B]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"masks/a.png": COLORS}, "several colors"),
        ({"masks/a.png": COLORS, "labelmap.txt": "Crack:128,0,0"}, "color 0,128,0 names no class"),
        ({"masks/a.png": draw_boxes((A, 1), (B, 2))}, "value 2 names no class"),
        ({"masks/a.png": draw_boxes((A, 100), (B, 200))}, "labelmap.txt"),
        ({"masks/a.png": BINARY, "classes.txt": NAMES_TEXT}, "do not tell Crack"),
        ({"masks/a.png": 255 - draw_boxes((A, 255))}, "black on white"),
        ({"masks/a.png": BINARY[:, :120]}, "is 120x100"),
        ({"masks/a.png": "not an image"}, "fix or remove the mask"),
    ],
)
def test_ambiguous_masks_are_refused(tmp_path, files, cause):
    with pytest.raises(api.CodebrimError, match=cause):
        read_boxes(tmp_path, {"images/a.jpg": None} | files)


def test_each_box_gets_the_bit_of_its_class(tmp_path):
    flags = draw_boxes(((0, 20, 200, 22), 1), (B, 8))
    (sample,) = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.xml": BOXES_XML, "masks/a.png": flags})).samples
    assert np.array_equal(render_class(sample, 0), draw_boxes(((20, 20, 80, 22), 1)))
    assert np.array_equal(render_class(sample, 3), draw_boxes((B, 1)))


def test_a_mask_beside_boxes_is_decoded_only_on_demand(tmp_path):
    data = write_files(tmp_path / "in", {"a.jpg": None, "a.xml": BOXES_XML, "masks/a.png": "not an image"})
    assert len(api.convert(data, tmp_path / "out", max_side=100).notes["masks_lost"]) == 2
    assert "masks/a.png" in api.check(data).dataset.issues["malformed"][0]


def test_uav75(shared_data):
    dataset = read_dataset(shared_data / "uav75")
    assert (dataset.classes, len(dataset.samples), dataset.issues.list_entries()) == (("Crack",), 40, {})
    for sample in dataset.samples:
        expected = Image.open(shared_data / "uav75" / sample.name.replace("images", "masks").replace("jpg", "png"))
        assert np.array_equal(render_class(sample, 0), np.asarray(expected) > 127)
