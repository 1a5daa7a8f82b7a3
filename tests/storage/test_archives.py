import shutil
import struct
import zipfile
import zlib

import pytest
from builders import list_boxes, read_directory_contents, write_labelled_image, write_text

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset


def write_wrapped_zip(path, members, gap):
    """A sparse zip without zip64 records, whose offsets wrap at 4 GiB, as those of CODEBRIM's do."""
    directory = b""
    with path.open("wb") as file:
        for index, (name, data) in enumerate(members.items()):
            file.seek(gap if index == len(members) // 2 else 0, 1)
            sizes = struct.pack("<5H3IH", 20, 0, 0, 0, 33, zlib.crc32(data), len(data), len(data), len(name))
            directory += (
                b"PK\1\2\x14\0" + sizes + struct.pack("<4H2I", 0, 0, 0, 0, 0, file.tell() % 2**32) + name.encode()
            )
            file.write(b"PK\3\4" + sizes + b"\0\0" + name.encode() + data)
        end = struct.pack("<4H2IH", 0, 0, len(members), len(members), len(directory), file.tell() % 2**32, 0)
        file.write(directory + b"PK\5\6" + end)
    return path


@pytest.fixture
def members(tmp_path):
    for index in range(4):
        write_labelled_image(tmp_path / "plain/original_dataset", f"image_{index:07d}", seed=index)
    return dict(sorted(read_directory_contents(tmp_path / "plain").items(), reverse=True)) | {
        "__MACOSX/original_dataset/._a.xml": b"\0"
    }


@pytest.mark.parametrize("gap", [2**32 + 5, 2 * 2**32 + 5])
def test_an_archive_whose_offsets_wrap(tmp_path, members, gap):
    path = write_wrapped_zip(tmp_path / "CODEBRIM_original_images.zip", members, gap)
    with pytest.raises(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        archive.read(next(iter(members)))
    api.convert(path, tmp_path / "from zip")
    api.convert(tmp_path / "plain", tmp_path / "from directory")
    path.unlink()
    assert read_directory_contents(tmp_path / "from zip") == read_directory_contents(tmp_path / "from directory")


def test_crcs_are_checked(tmp_path, members, run_cli, run_failing_command):
    path = write_wrapped_zip(tmp_path / "a.zip", members, 0)
    intact = path.read_bytes()
    path.write_bytes(intact.replace(b"<xmin>1", b"<xmin>7", 1))
    assert "CRC" in run_failing_command("convert", path, tmp_path / "out")
    path.write_bytes(intact[:2000] + bytes([intact[2000] ^ 1]) + intact[2001:])
    status, _, errors = run_cli("convert", path, tmp_path / "out")
    assert (status, "CRC" in errors) == (1, True)


def test_a_truncated_archive_and_the_crop_archive_get_specific_messages(tmp_path, members, run_failing_command):
    path = write_wrapped_zip(tmp_path / "a.zip", members, 0)
    path.write_bytes(path.read_bytes()[:5000])
    assert "cut off" in run_failing_command("convert", path, tmp_path / "out")
    write_text(tmp_path / "crops/classification_dataset/metadata/defects.xml", "<Annotation/>")
    crops = shutil.make_archive(tmp_path / "crops", "zip", tmp_path / "crops")
    assert "CODEBRIM_original_images.zip" in run_failing_command("convert", crops, tmp_path / "out")


def test_members_are_never_written_outside(tmp_path, members, release_files, monkeypatch):
    monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path / "out/cache"))
    path = write_wrapped_zip(tmp_path / "a.zip", {f"../../{name}": data for name, data in members.items()}, 0)
    before = set(tmp_path.parent.rglob("*"))
    assert sum(api.convert(path, tmp_path / "out/1").photos.values()) == 4
    assert api.detect("run", path, tmp_path / "out/2", threshold=0).findings
    written = {new for new in set(tmp_path.parent.rglob("*")) - before if new.is_file()}
    assert {new.relative_to(tmp_path / "out").parts[0] for new in written} - {"cache"} == {"1", "2"}


@pytest.mark.parametrize("to", ["yolo", "voc", "coco"])
def test_every_format_is_read_zipped(tmp_path, synthetic_dataset, to):
    api.convert(synthetic_dataset, tmp_path / "outer/inner", to=to)
    zipped = read_dataset(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "outer"))
    assert list_boxes(zipped.select_split("val")) == list_boxes(read_dataset(synthetic_dataset).select_split("val"))
