"""A conversion depends on the content of the labels, and on nothing else about their files."""

import os

from builders import write_labelled_image
from label_cases import YOLO_A, YOLO_B, write_files

from codebrim_tools import api
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES


def test_class_ids_and_splits_ignore_file_order_and_absent_classes(tmp_path):
    outputs = []
    for name, indices in (("forward", range(10)), ("backward", reversed(range(10)))):
        for index in indices:
            write_labelled_image(tmp_path / name, f"p{index}", [((1, 1, 20, 10), ["ExposedBars"])], seed=index)
        api.convert(tmp_path / name, output := tmp_path / f"{name}-out", labels_only=True)
        outputs.append({path.relative_to(output): path.read_text() for path in output.rglob("*.txt")})
        assert (output / "obj.names").read_text().split() == list(CODEBRIM_CLASSES)
    assert outputs[0] == outputs[1]
    assert {text.split()[0] for path, text in outputs[0].items() if path.parent.name} == {"3"}


def test_a_label_edited_without_a_change_of_size_or_time_is_read_again(tmp_path):
    data = write_files(tmp_path / "in", {"train/a.jpg": None, "train/a.txt": f"0 {YOLO_A}", "obj.names": "Crack"})
    api.convert(data, tmp_path / "out")
    status = (label := data / "train/a.txt").stat()
    label.write_text(f"0 {YOLO_B} ")
    os.utime(label, ns=(status.st_atime_ns, status.st_mtime_ns))
    api.convert(data, tmp_path / "out")
    assert label.stat().st_size == status.st_size
    assert (tmp_path / "out/train/a.txt").read_text() == "0 0.750000 0.700000 0.300000 0.400000\n"
