"""Locking an output directory, and replacing its entries so that an I/O error or a kill never loses both versions.

A new directory is staged beside its path and renamed. An existing one stays in place, since it may be a mount point or
a shell's working directory, and its entries are replaced through `.replacement/` inside it:

1. The caller writes the new entries to `new/`.
2. The old entries move to `old/`. An interruption is rolled back.
3. `new/` is renamed to `ready/`, whose entries move to the directory. After a kill, this step is completed.

Recovery only moves entries into the directory, so it cannot delete what a user edited there after the kill.
"""

import errno
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from codebrim_tools.system.errors import CodebrimError, format_name_list

_TRANSACTION = ".replacement"
_PARTIAL_SUFFIX = r"\.[0-9a-f]{8}\.partial"

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

_held_locks: set[tuple[int, Path]] = set()  # (process id, directory) of each active `lock_output_directory`


class DirectoryLockedError(CodebrimError):
    """Another command holds the directory's lock."""


def _get_sibling_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:100]}.{suffix}")


def make_partial_path(path: Path) -> Path:
    """A unique hidden path beside `path`. If a kill leaves it behind, the next lock on its directory removes it."""
    return _get_sibling_path(path, f"{os.urandom(4).hex()}.partial")


def format_output_path(path: object) -> str:
    """The final path of a `path` that may be a lock, a partial file, or inside a staging directory."""
    text = re.sub(rf"[/\\](\.lock$|{re.escape(_TRANSACTION)}([/\\](new|old|ready))?(?![^/\\]))", "", str(path))
    return re.sub(rf"(?<![^/\\])\.([^/\\]+)({_PARTIAL_SUFFIX}|\.staging|\.lock)(?![^/\\])", r"\1", text)


@contextmanager
def _hold_lock_file(lock_path: Path, directory: Path) -> Iterator[None]:
    """The operating system releases the lock when its process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise DirectoryLockedError(f"{directory}: another process is using it; wait, or stop that process") from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()  # before the release: filelock rejects a lock on an unlinked file
        lock.release()


def _refuse_overwrite(source: Path, directory: Path) -> None:
    if existing := [name for name in sorted(os.listdir(source)) if os.path.lexists(directory / name)]:
        raise CodebrimError(f"{directory}: the output would overwrite {format_name_list(existing)}; move that away")


def _move_entries(source: Path, directory: Path) -> None:
    _refuse_overwrite(source, directory)
    for name in sorted(os.listdir(source)):
        (source / name).rename(directory / name)


def _finish_transaction(directory: Path) -> None:
    """Complete the replacement if it reached step 3, else roll it back; then delete the unused version."""
    transaction = directory / _TRANSACTION
    if source := next((path for path in (transaction / "ready", transaction / "old") if path.is_dir()), None):
        _move_entries(source, directory)
    with suppress(OSError):  # the directory is consistent by now, and the next lock repeats the cleanup
        # Renamed first, so that a half-deleted `old/` is never restored.
        shutil.rmtree(transaction.rename(make_partial_path(transaction)))


def _commit_transaction(directory: Path, stale_names: Collection[str]) -> None:
    new, old, ready = (directory / _TRANSACTION / name for name in ("new", "old", "ready"))
    new_names = os.listdir(new)
    old.mkdir()
    for name in stale_names:
        if os.path.lexists(directory / name):
            (directory / name).rename(old / name)
    _refuse_overwrite(new, directory)
    new.rename(ready)
    try:
        _move_entries(ready, directory)
    except OSError:  # return to step 2, so that a command that fails leaves the old version
        for name in set(new_names) - set(os.listdir(ready)):
            (directory / name).rename(ready / name)
        ready.rename(new)
        raise


def _remove_partial_copies(directory: Path) -> None:
    """Delete what killed commands left in `directory` and beside it. The caller holds its lock."""
    sibling_pattern = re.escape(f".{directory.name[:100]}") + rf"({_PARTIAL_SUFFIX}|\.staging)"
    for parent, pattern in ((directory, rf"\..*{_PARTIAL_SUFFIX}"), (directory.parent, sibling_pattern)):
        for path in parent.glob(".*"):
            if re.fullmatch(pattern, path.name):
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def lock_output_directory(directory: Path, create: bool = True) -> Iterator[None]:
    """Exclude other commands from `directory`, and recover it from an interrupted replacement. Not re-entrant.

    The lock file is `.lock` in the directory; without `create`, it is a hidden sibling until the directory exists.
    """
    directory = directory.resolve()
    with ExitStack() as stack:
        sibling_lock = _get_sibling_path(directory, "lock")
        if not directory.is_dir() or sibling_lock.exists():
            directory.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_hold_lock_file(sibling_lock, directory))
        if create:
            directory.mkdir(exist_ok=True)
        if directory.is_dir():
            if create:
                stack.close()  # a command that stages a new directory cannot be active, and none can start
            stack.enter_context(_hold_lock_file(directory / ".lock", directory))
            _finish_transaction(directory)
        _remove_partial_copies(directory)
        _held_locks.add((os.getpid(), directory))
        stack.callback(_held_locks.discard, (os.getpid(), directory))
        try:
            yield
        except OSError as error:
            if error.errno in _DISK_ERRORS and not error.filename:  # as from a write to an open file
                error.filename = str(directory)
            raise


def recover_directory(directory: Path) -> None:
    """Before reading `directory`: roll back or complete a replacement that a killed command left half done."""
    if os.path.isdir(directory / _TRANSACTION / "old"):
        with suppress(DirectoryLockedError), lock_output_directory(directory, create=False):
            pass


def list_visible_entries(directory: Path) -> list[str]:
    """The sorted names in the output `directory`, without hidden files; empty if it does not exist."""
    if directory.exists() and not directory.is_dir():
        raise CodebrimError(f"{directory}: is a file; name a directory for the output")
    recover_directory(directory)
    return sorted(name for name in os.listdir(directory) if not name.startswith(".")) if directory.exists() else []


def validate_output_directory(
    directory: Path,
    inputs: Iterable[object] = (),
    *,
    record: str | None = None,
    replaced_entries: Collection[str] | None = None,
    fix: str = "name a new directory",
) -> None:
    """Raise CodebrimError if `directory` is a file, overlaps one of `inputs`, or holds another program's files.

    `inputs` are paths or `FileRef`s: `directory` may not equal one or lie inside one. `record` names the file that
    marks `directory` as this command's output; without that file, `directory` must be empty, and the error ends in
    `fix`. With `replaced_entries`, only entries of those names count, and no input may lie inside one of them.
    """
    entries = list_visible_entries(directory)
    if replaced_entries is not None:
        replaced_names = {name.lower() for name in (record or "", *replaced_entries)}
        entries = [name for name in entries if name.lower() in replaced_names]
    output_prefix = os.path.join(directory.resolve(), "")
    replaced_prefixes = tuple(os.path.join(output_prefix, name, "") for name in entries if replaced_entries)
    for input_path in map(str, inputs):
        input_prefix = os.path.join(os.path.realpath(input_path), "")
        if output_prefix.startswith(input_prefix):
            raise CodebrimError(f"{directory}: is the input or lies inside it; name a directory elsewhere")
        if record in entries and input_prefix.startswith(replaced_prefixes):
            raise CodebrimError(f"{input_path}: lies in a directory that the output replaces; name another --out")
    if entries and record not in entries:
        raise CodebrimError(
            f"{directory}: holds other files ({format_name_list(entries)}), which are never overwritten; {fix}"
        )


@contextmanager
def write_directory_atomically(path: Path, stale_names: Collection[str] = ()) -> Iterator[Path]:
    """Yield a staging directory whose entries move to `path`, in place of `stale_names`, unless the block raises.

    Takes the lock of `path` unless this process holds it. An entry that is not in `stale_names` is never overwritten.
    """
    path = path.resolve()
    with ExitStack() as stack:
        if (os.getpid(), path) not in _held_locks:
            stack.enter_context(lock_output_directory(path, create=False))
        exists = path.is_dir()
        if exists:
            _finish_transaction(path)
            stack.callback(_finish_transaction, path)
            staging_directory = path / _TRANSACTION / "new"
        else:
            staging_directory = _get_sibling_path(path, "staging")
            stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        yield staging_directory
        try:
            if exists:
                _commit_transaction(path, stale_names)
            else:
                staging_directory.rename(path)
        except OSError as error:
            raise CodebrimError(f"{path}: cannot be written: {error.strerror}; fix that, and run again") from error
