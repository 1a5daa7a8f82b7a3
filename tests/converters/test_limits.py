"""Limits of nesting and size, and text encodings."""

import zipfile

import pytest
from builders import write_text
from label_cases import NAMES_TEXT, YOLO_A, build_coco, write_files

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset

NESTED = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.json": f'{{"images": [], "info": {NESTED}}}'}, "nested too deeply"),
        ({"a.json": f'{{"shapes": [], "flags": {NESTED}}}'}, "nested too deeply"),
        ({"a.txt": "", "data.yaml": "names: " + "{a: " * 1000}, "nested too deeply"),
        ({"a.xml": "<annotation>" * 1000}, "depth"),
        ({"a.json": build_coco([{"segmentation": {"size": [10**6, 10**6], "counts": [10**12]}}])}, "250 megapixels"),
    ],
)
def test_limits(tmp_path, run_failing_command, files, cause):
    assert cause in run_failing_command(
        "convert", write_files(tmp_path / "in", {"a.jpg": None} | files), tmp_path / "out"
    )


def test_nested_results(tmp_path):
    data = write_files(tmp_path / "in", {"a.json": build_coco([])})
    with pytest.raises(api.CodebrimError, match="nested too deeply"):
        api.evaluate(data, detections=write_text(tmp_path / "r.json", f'[{{"extra": {NESTED}}}]'))


def test_a_member_that_expands_too_much_is_not_read(tmp_path, run_failing_command):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.json", "{}")
        archive.getinfo("a.json").file_size = 2_000_000_000
    assert "limit of 100 times" in run_failing_command("convert", tmp_path / "a.zip", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "encoding"), [("a+b-c", "utf-8"), ("Ausblühung", "cp1252"), ("裂缝", "utf-16"), ("m²", "cp1252")]
)
def test_text_encodings(tmp_path, name, encoding):
    write_files(tmp_path, {"a.jpg": None})
    write_text(tmp_path / "obj.names", f"{name}\r\n{NAMES_TEXT}", encoding)
    write_text(tmp_path / "a.txt", f"0 {YOLO_A}\r\n", encoding)
    assert read_dataset(tmp_path).classes[0] == name
