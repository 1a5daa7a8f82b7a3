"""Locking and replacing output directories, with an I/O error or a kill at each file system call."""

import errno
import itertools
import os
import subprocess
import sys
from contextlib import nullcontext, suppress

import pytest
from builders import read_directory_contents, write_labelled_image, write_text

from codebrim_tools import api
from codebrim_tools.commands import convert
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.storage.files import write_file
from codebrim_tools.storage.output_directory import (
    list_visible_entries,
    lock_output_directory,
    validate_output_directory,
    write_directory_atomically,
)
from codebrim_tools.system.errors import CodebrimError

OLD_FILES = {"a/1.txt": b"old", "b.txt": b"old", "removed/1.txt": b"old", "user.txt": b"user"}
NEW_FILES = {"a/2.txt": b"new", "b.txt": b"new", "added/1.txt": b"new"}
STALE_NAMES = ("a", "b.txt", "removed", "added")
KILLED_STATUS = 9


def write_files(directory, files):
    for name, content in files.items():
        write_file(directory / name, content)


def replace_files(directory):
    with write_directory_atomically(directory, STALE_NAMES) as staging_directory:
        write_files(staging_directory, NEW_FILES)


def lock_once(directory):
    with lock_output_directory(directory):
        pass


def inject_fault(patch, fault, call_indices):
    """Call `fault` before each modifying file system call whose index is in `call_indices`. Returns the calls."""
    calls = []

    def wrap(function):
        def wrapper(*arguments, **options):
            calls.append(function)
            if len(calls) - 1 in call_indices:
                fault()
            return function(*arguments, **options)

        return wrapper

    for name in ("rename", "replace", "mkdir", "rmdir", "unlink"):
        patch.setattr(os, name, wrap(getattr(os, name)))
    return calls


def raise_io_error():
    raise OSError(errno.EIO, "Input/output error")


def run_until_killed(call_index, function, *arguments):
    """Run `function` in a child process that dies, without cleanup, at call `call_index`. Returns whether it did."""
    if not (child := os.fork()):
        try:
            inject_fault(pytest.MonkeyPatch(), lambda: os._exit(KILLED_STATUS), [call_index])
            function(*arguments)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED_STATUS)
    return status == KILLED_STATUS


def read_visible_files(directory):
    return {name: content for name, content in read_directory_contents(directory).items() if not name.startswith(".")}


def assert_no_hidden_files(parent):
    assert not list(parent.rglob(".*"))


@pytest.mark.parametrize("failure_count", [1, 2, 1000])
def test_an_io_error_at_any_call_leaves_one_complete_version(tmp_path, failure_count):
    for call_index in itertools.count():
        directory, succeeded = tmp_path / str(call_index), False
        write_files(directory, OLD_FILES)
        with pytest.MonkeyPatch.context() as patch, suppress(CodebrimError, OSError):
            calls = inject_fault(patch, raise_io_error, range(call_index, call_index + failure_count))
            replace_files(directory)
            succeeded = True
        if failure_count == 1 and not succeeded:
            assert read_visible_files(directory) == OLD_FILES
        lock_once(directory)
        assert read_directory_contents(directory) in [NEW_FILES | {"user.txt": b"user"}, *[OLD_FILES] * (not succeeded)]
        if len(calls) <= call_index:
            break
    assert call_index > 15
    assert_no_hidden_files(tmp_path)


def test_a_kill_at_any_call_and_during_recovery_leaves_one_complete_version(tmp_path):
    outcomes = []
    for call_index in itertools.count():
        directory = tmp_path / str(call_index)
        write_files(directory, OLD_FILES)
        if not run_until_killed(call_index, replace_files, directory):
            break
        run_until_killed(1 + call_index % 3, lock_once, directory)
        list_visible_entries(directory)
        outcomes.append([OLD_FILES, NEW_FILES | {"user.txt": b"user"}].index(read_visible_files(directory)))
        lock_once(directory)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}
    assert_no_hidden_files(tmp_path)


def test_a_new_directory_is_absent_or_complete_after_a_kill_at_any_call(tmp_path):
    for call_index in itertools.count():
        directory = tmp_path / str(call_index)
        if not run_until_killed(call_index, replace_files, directory):
            break
        assert not directory.exists() or read_directory_contents(directory) == NEW_FILES
        replace_files(directory)
        assert read_directory_contents(directory) == NEW_FILES
    assert call_index > 5
    assert_no_hidden_files(tmp_path)


@pytest.mark.parametrize("version", ["old", "ready"])
def test_recovery_never_overwrites_a_file_made_after_the_kill(tmp_path, version):
    (tmp_path / ".replacement/old").mkdir(parents=True)
    write_files(tmp_path, {f".replacement/{version}/b.txt": b"output", "b.txt": b"user"})
    with pytest.raises(CodebrimError, match=r"would overwrite b\.txt"):
        lock_once(tmp_path)
    (tmp_path / "b.txt").rename(tmp_path / "c.txt")
    lock_once(tmp_path)
    assert read_directory_contents(tmp_path) == {"b.txt": b"output", "c.txt": b"user"}


def test_only_stale_entries_are_replaced(tmp_path):
    write_files(tmp_path, OLD_FILES)
    with (
        pytest.raises(CodebrimError, match=r"user\.txt"),
        write_directory_atomically(tmp_path, STALE_NAMES) as staging_directory,
    ):
        write_files(staging_directory, {"user.txt": b"new"})
    assert read_directory_contents(tmp_path) == OLD_FILES


def test_the_lock_holder_can_replace_and_keeps_the_lock(tmp_path):
    with lock_output_directory(tmp_path):
        replace_files(tmp_path)
        replace_files(tmp_path)
        with pytest.raises(CodebrimError, match="another process"):
            lock_once(tmp_path)
    assert read_directory_contents(tmp_path) == NEW_FILES


@pytest.mark.parametrize("exists", [False, True])
def test_a_concurrent_convert_is_refused(tmp_path, monkeypatch, exists):
    running_source, other_source, directory = (
        write_labelled_image(tmp_path / "1", "first"),
        write_labelled_image(tmp_path / "2", "second"),
        tmp_path / "out",
    )
    if exists:
        api.convert(other_source, directory)
    results = []

    def read_and_start_other(*arguments, **options):
        command = [sys.executable, "-m", "codebrim_tools", "convert", other_source, directory]
        results.append(subprocess.run(command, capture_output=True, text=True))
        return read_dataset(*arguments, **options)

    monkeypatch.setattr(convert, "read_dataset", read_and_start_other)
    api.convert(running_source, directory)
    assert (results[0].returncode, "another process" in results[0].stderr) == (2, True)
    assert [path.name for path in directory.rglob("*.jpg")] == ["first.jpg"]


def test_an_edit_made_while_convert_runs_is_kept(tmp_path, monkeypatch):
    source, directory = write_labelled_image(tmp_path / "in"), tmp_path / "out"
    api.convert(source, directory)

    def read_and_edit(*arguments, **options):
        write_text(directory / "train/a.txt", "edited")
        return read_dataset(*arguments, **options)

    monkeypatch.setattr(convert, "read_dataset", read_and_edit)
    with pytest.raises(CodebrimError, match="changed"):
        api.convert(source, directory)
    assert (directory / "train/a.txt").read_text() == "edited"


@pytest.mark.parametrize("data_name", ["", "data.yaml"])
def test_reading_a_dataset_recovers_an_interrupted_convert(tmp_path, data_name):
    directory = tmp_path / "out"
    api.convert(write_labelled_image(tmp_path / "in"), directory)
    (directory / ".replacement/old").mkdir(parents=True)
    for name in ("train", "data.yaml"):
        (directory / name).rename(directory / ".replacement/old" / name)
    assert [sample.name for sample in read_dataset(directory / data_name).samples] == ["train/a.jpg"]


def test_convert_removes_the_partial_copies_of_its_output_only(tmp_path):
    write_files(tmp_path, {".out.0123abcd.partial/pool/a.jpg": b"", ".other.0123abcd.partial/pool/a.jpg": b""})
    api.convert(write_labelled_image(tmp_path / "in"), tmp_path / "out")
    write_files(tmp_path / "out", {".out.0123abcd.partial/.old.0123abcd.old/a.jpg": b""})
    api.convert(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in tmp_path.rglob(".*")] == [".other.0123abcd.partial"]


@pytest.mark.parametrize(
    ("output", "input_name", "options", "expected"),
    [
        ("data/a.jpg", "other", {}, "is a file"),
        ("data", "data", {}, "is the input"),
        ("link/new", "data", {}, "lies inside"),
        ("data2", "data", {}, None),
        ("data", "other", {"record": "run.json", "fix": "add --resume"}, "other files .a.jpg.*add --resume"),
        ("data", "other", {"record": "run.json", "replaced_entries": ["maps"]}, None),
        ("data", "other", {"record": "run.json", "replaced_entries": ["A.JPG"]}, "other files"),
        ("run", "run/maps/a.jpg", {"record": "run.json"}, None),
        ("run", "run/maps/a.jpg", {"record": "run.json", "replaced_entries": ["maps"]}, "the output replaces"),
    ],
)
def test_validate_output_directory(tmp_path, output, input_name, options, expected):
    write_files(tmp_path, {"data/a.jpg": b"", "run/run.json": b"", "run/maps/a.jpg": b""})
    (tmp_path / "link").symlink_to(tmp_path / "data")
    with pytest.raises(CodebrimError, match=expected) if expected else nullcontext():
        validate_output_directory(tmp_path / output, [tmp_path / input_name], **options)
