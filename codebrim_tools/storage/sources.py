"""One interface for directories and zip archives. A file's name is its `/`-separated path below the root."""

import copy
import lzma
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import IO, NamedTuple

from codebrim_tools.storage.name_lists import parse_class_names, parse_unnumbered_names
from codebrim_tools.storage.output_directory import recover_directory
from codebrim_tools.storage.tables import Columns, Table, parse_table
from codebrim_tools.storage.text import decode_text
from codebrim_tools.system.errors import CodebrimError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp"}
    | {".heic", ".heif", ".hif", ".avif", ".jp2", ".pgm", ".ppm"}
)
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
MAX_FILE_BYTES = 1_000_000_000  # of a text file, and of an archive's member that is read into memory
_MAX_COMPRESSION_RATIO, _MIN_CHECKED_BYTES = 100, 100_000_000  # the ratio is limited for members above this size
# The thumbnails, deleted files and snapshots of macOS, Windows, Synology and QNAP.
_SYSTEM_NAMES = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"}
)
_UTF8_NAME_FLAG = 0x800
_OFFSET_MODULUS = 1 << 32


def split_name(name: str) -> tuple[str, str, str]:
    """`a/b/pier.2.JPG` gives (`a/b`, `pier.2`, `.jpg`)."""
    directory, _, file = name.rpartition("/")
    stem, dot, suffix = file.rpartition(".")
    return (directory, stem, "." + suffix.lower()) if dot else (directory, file, "")


def get_image_stem(name: str) -> str:
    """The file name without an image's suffix. Other suffixes are kept: `pier.2` is unchanged."""
    file_name = name.rpartition("/")[2]
    stem, dot, suffix = file_name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else file_name


def escape_surrogates(name: str) -> str:
    """A file name as valid text, even if its bytes are not UTF-8."""
    return name.encode("utf-8", "backslashreplace").decode()


def _is_system_file(component: str) -> bool:
    return (component.startswith(".") and component not in (".", "..")) or component.lower() in _SYSTEM_NAMES


class FileSource(ABC):
    is_fork_safe = True

    def __init__(self, path: Path) -> None:
        self.path, self._prefix = path, os.path.join(path, "")
        self.legacy_names: set[str] = set()  # those stored in a code page that is not recorded

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Every file, sorted, without hidden files and operating systems' metadata files."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def get_size(self, name: str) -> int: ...

    @contextmanager
    def open_checked(self, name: str) -> Iterator[IO[bytes]]:
        """`open`, which reports a damaged archive as a CodebrimError."""
        try:
            with self.open(name) as file:
                yield file
        except ARCHIVE_ERRORS as error:
            raise self.make_error(name, f"the archive is damaged ({error}); download it again") from error

    @abstractmethod
    def read(self, name: str, max_bytes: int | None = None) -> bytes:
        """The content of `name`, which may not exceed `max_bytes`."""

    def _validate_size(self, name: str, size: int, max_bytes: int | None) -> None:
        if max_bytes is not None and size > max_bytes:
            raise self.make_error(name, f"larger than the limit of {max_bytes // 10**6:,} MB; split the file")

    def make_error(self, name: str, problem: str, line: int | None = None) -> CodebrimError:
        return CodebrimError(f"{self.format_path(name)}{f', line {line}' if line else ''}: {problem}")

    def read_text(self, name: str, max_bytes: int = MAX_FILE_BYTES) -> str:
        return decode_text(self.read(name, max_bytes), self.format_path(name)).removesuffix("\x1a")

    def read_table(self, name: str, columns: Columns) -> Table:
        return parse_table(self.format_path(name), self.read(name, MAX_FILE_BYTES), columns)

    def read_class_names(self, name: str) -> list[str]:
        return parse_class_names(self.read_text(name), self.format_path(name))

    def read_names(self, name: str) -> list[str]:
        return parse_unnumbered_names(self.read_text(name))

    def read_lines(self, name: str) -> list[str]:
        """The lines that are not blank, stripped."""
        return [line.strip() for line in self.read_text(name).splitlines() if line.strip()]

    def format_path(self, name: str) -> str:
        return self._prefix + name if name[:1] not in "/\\" and ":" not in name else os.path.join(self.path, name)

    def select_files(self, names: list[str]) -> "FileSource":
        """A view of this source that lists only `names`."""
        view = copy.copy(self)
        vars(view).update(names=names)
        for cached_name in ("image_names", "_lowercase_names"):
            vars(view).pop(cached_name, None)
        return view

    def list_by_suffix(self, *suffixes: str) -> list[str]:
        return list(compress(self.names, map(str.endswith, self._lowercase_names, repeat(suffixes))))

    @cached_property
    def _lowercase_names(self) -> list[str]:
        return list(map(str.lower, self.names))

    @cached_property
    def image_names(self) -> list[str]:
        return self.list_by_suffix(*IMAGE_SUFFIXES)


class DirectorySource(FileSource):
    @cached_property
    def names(self) -> list[str]:
        return sorted(self._walk_directory(str(self.path), "", frozenset()))

    def _walk_directory(self, directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # a link back to a directory that holds it
            return
        with os.scandir(directory) as entries:
            for entry in entries:
                if _is_system_file(entry.name):
                    continue
                if entry.is_dir():
                    yield from self._walk_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
                else:
                    yield prefix + entry.name

    def open(self, name: str) -> IO[bytes]:
        return open(self.format_path(name), "rb", 1 << 13)  # a stated buffer size saves two system calls

    def read(self, name: str, max_bytes: int | None = None) -> bytes:
        with open(self.format_path(name), "rb", 0) as file:  # unbuffered, which is faster for a small file
            self._validate_size(name, os.fstat(file.fileno()).st_size, max_bytes)
            return file.readall()

    def get_size(self, name: str) -> int:
        return os.path.getsize(self.format_path(name))


class ZipSource(FileSource):
    """A zip, read in place. `zipfile` checks a member's CRC when it is read to its end."""

    is_fork_safe = False  # two processes cannot share the archive's file position

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._zip = zipfile.ZipFile(path)
        except ARCHIVE_ERRORS as error:
            raise CodebrimError(f"{path}: incomplete zip archive, probably cut off; download it again") from error
        except (UnicodeDecodeError, NotImplementedError) as error:
            raise CodebrimError(f"{path}: unsupported zip archive ({error}); unpack it first") from error
        members = self._zip.infolist()
        if any(member.flag_bits & 1 for member in members):
            raise CodebrimError(f"{path}: the archive has a password; unpack it first")
        if path.stat().st_size > _OFFSET_MODULUS:
            self._repair_offsets()
        members_by_name = {self._decode_name(member): member for member in members}
        self._members = {
            name: member
            for name, member in members_by_name.items()
            if not name.endswith("/") and not any(map(_is_system_file, name.split("/")))
        }

    def _decode_name(self, member: zipfile.ZipInfo) -> str:
        """Many programs store UTF-8 without its flag, and `zipfile` then decodes it as cp437."""
        name = member.filename.replace("\\", "/")
        if member.flag_bits & _UTF8_NAME_FLAG or member.filename != member.orig_filename:
            return name
        try:
            return name.encode("cp437").decode()
        except UnicodeDecodeError:
            self.legacy_names.add(name)
            return name

    def _repair_offsets(self) -> None:
        """CODEBRIM's archives store offsets modulo 4 GiB: set each to the actual offset of the member's header."""
        end = self._zip.start_dir
        with self.path.open("rb") as file:
            for member in self._zip.infolist():
                name = member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8_NAME_FLAG else "cp437")
                for offset in range(member.header_offset % _OFFSET_MODULUS, end, _OFFSET_MODULUS):
                    file.seek(offset)
                    header = file.read(30 + len(name))
                    if header[:4] == b"PK\x03\x04" and header[30:] == name:
                        member.header_offset = offset
                        break
        # zipfile's guard against overlapping members was computed from the wrong offsets.
        for member in sorted(self._zip.infolist(), key=lambda member: -member.header_offset):
            if hasattr(member, "_end_offset"):
                member._end_offset = end
            end = member.header_offset

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._members)

    def get_size(self, name: str) -> int:
        return self._members[name].file_size

    def read(self, name: str, max_bytes: int | None = None) -> bytes:
        with self.open_checked(name) as file:
            self._validate_size(name, self.get_size(name), max_bytes or MAX_FILE_BYTES)
            return file.read()

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        if member.file_size > max(_MIN_CHECKED_BYTES, _MAX_COMPRESSION_RATIO * member.compress_size):
            problem = f"expands to more than the limit of {_MAX_COMPRESSION_RATIO} times its compressed size"
            raise self.make_error(name, f"{problem}; unpack the archive first")
        try:
            return self._zip.open(member)
        except NotImplementedError as error:
            raise CodebrimError(f"{self.path}: {error}; unpack the archive first") from error
        except (OSError, ValueError, OverflowError) as error:  # from a damaged offset or name
            raise zipfile.BadZipFile(error) from error


class FileRef(NamedTuple):
    """One file of a `FileSource`."""

    source: FileSource
    name: str

    @classmethod
    def from_path(cls, path: Path) -> "FileRef":
        return cls(DirectorySource(path.parent), path.name)

    def read(self) -> bytes:
        return self.source.read(self.name)

    def read_text(self) -> str:
        return self.source.read_text(self.name)

    def read_lines(self) -> list[str]:
        return self.source.read_lines(self.name)

    def read_class_names(self) -> list[str]:
        return self.source.read_class_names(self.name)

    def __str__(self) -> str:
        return self.source.format_path(self.name)


def open_source(path: Path) -> tuple[FileSource, str | None]:
    """(source, None) for a directory or zip; for any other file, the source of its directory and the file's name."""
    for directory in (path, *path.absolute().parents[:3]):  # as deep as fold1/annotations/instances_val.json
        recover_directory(directory)
    if path.is_dir():
        return DirectorySource(path), None
    if not path.exists():
        raise CodebrimError(f"{path}: no such file or directory; check the path")
    if path.suffix.lower() == ".zip":
        return ZipSource(path), None
    return DirectorySource(path.parent), path.name
