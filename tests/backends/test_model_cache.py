"""A compiled model in the cache is verified, and the cache is never required."""

import errno
from pathlib import Path

import pytest

from codebrim_tools import api
from codebrim_tools.backends.openvino_model import OpenVinoModel


@pytest.fixture(autouse=True)
def cache_directory(release_files, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def detect_scores():
    return api.load("run", verify=False, device="cpu")("images/p001.jpg").scores.tolist()


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "emptied"])
def test_damaged_cache_file_is_rebuilt(cache_directory, monkeypatch, damage):
    expected = detect_scores()
    (path,) = cache_directory.glob("compiled/*.blob")
    data = path.read_bytes()
    start, end = len(data) // 4, len(data) // 2
    zeroed = data[:start] + bytes(end - start) + data[end:]
    path.write_bytes({"zeroed": zeroed, "truncated": data[:end], "emptied": b""}[damage])
    assert detect_scores() == expected != []
    monkeypatch.setattr(OpenVinoModel, "compile", lambda _: pytest.fail("the rebuilt file was not reused"))
    assert detect_scores() == expected


def test_full_cache_does_not_abort(monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_no_space)
        scores = detect_scores()
    assert scores == detect_scores() != []


def test_cache_that_cannot_be_created_does_not_abort(monkeypatch):
    expected = detect_scores()
    monkeypatch.setenv("CODEBRIM_CACHE", "small.cfg/cache")
    assert detect_scores() == expected != []
