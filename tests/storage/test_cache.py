import shutil
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from builders import read_directory_contents, write_text

from codebrim_tools.storage.cache import create_temporary_array, get_cache_directory
from codebrim_tools.storage.files import write_file
from codebrim_tools.system.errors import CodebrimError


def test_an_unusable_cache_falls_back_to_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEBRIM_CACHE", str(write_text(tmp_path / "file", "")))
    write_file(get_cache_directory("photos") / "a.jpg", b"content")
    assert (get_cache_directory("photos") / "a.jpg").read_bytes() == b"content"
    assert create_temporary_array((2, 3), "uint8").shape == (2, 3)


def test_the_files_of_a_read_only_cache_stay_available(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path))
    write_text(tmp_path / "weights/model", "weights")
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=OSError("read-only")))
    directory = get_cache_directory("weights")
    assert (directory / "model").read_text() == "weights"
    write_file(directory / "model", "replaced")
    assert read_directory_contents(tmp_path) == {"weights/model": b"weights"}


def test_a_temporary_array_does_not_need_space_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100 * (path != tmp_path / "scratch")))
    assert create_temporary_array((10, 10), "uint8").shape == (10, 10)
    with pytest.raises(CodebrimError, match="GB are needed"):
        create_temporary_array((101,), "uint8")


def test_the_default_location(tmp_path, monkeypatch):
    monkeypatch.delenv("CODEBRIM_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_cache_directory("weights") == tmp_path / ".cache/codebrim-tools/weights"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert get_cache_directory("weights") == tmp_path / "xdg/codebrim-tools/weights"
