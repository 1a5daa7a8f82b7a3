"""The files of a conversion: their names, and the checksums that show whether a user has edited them."""

import os
import re
import shutil
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import msgspec

from codebrim_tools.storage.output_directory import list_visible_entries
from codebrim_tools.storage.sources import DirectorySource, get_image_stem
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError

SUMMARY_FILE = "convert.json"
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f<>:"|?*\\\ud800-\udfff\ufffe\uffff]|^[\s.]|\s$')


class OutputWriter:
    """Writes files below `root`, and records the CRC of each."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.checksums: dict[str, int] = {}
        self._directories = {""}

    def _prepare_path(self, name: str) -> str:
        if (directory := name.rpartition("/")[0]) not in self._directories:
            (self.root / directory).mkdir(parents=True, exist_ok=True)
            self._directories.add(directory)
        return f"{self.root}/{name}"

    def write_file(self, name: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        descriptor, remaining = os.open(self._prepare_path(name), _WRITE_FLAGS, 0o666), memoryview(data)
        try:  # `open` takes twice as long for a small file
            while remaining:
                remaining = remaining[os.write(descriptor, remaining) :]
        finally:
            os.close(descriptor)
        self.checksums[name] = zlib.crc32(data)

    def transfer_file(self, source: str, name: str, move: bool) -> None:
        (os.rename if move else shutil.copyfile)(self._prepare_path(source), self._prepare_path(name))
        self.checksums[name] = self.checksums.pop(source) if move else self.checksums[source]


def compute_fingerprint(checksums: dict[str, int]) -> int:
    return zlib.crc32(msgspec.json.encode(sorted(checksums.items())))


def list_replaceable_entries(directory: Path) -> list[str]:
    """The entries of `directory`, which must be empty or hold an unmodified conversion."""
    entries, source = list_visible_entries(directory), DirectorySource(directory)
    hidden_paths = (path for name in entries for path in (directory / name).rglob(".*") if path.name != ".DS_Store")
    if SUMMARY_FILE in entries and not any(hidden_paths):
        checksums = {name: zlib.crc32(source.read(name)) for name in source.names if name != SUMMARY_FILE}
        if f'"fingerprint": {compute_fingerprint(checksums)}\n'.encode() in source.read(SUMMARY_FILE):
            return entries
    if entries:
        raise CodebrimError(
            f"{directory}: holds files that `convert` did not write, or that were changed; name a new directory"
        )
    return []


def assign_output_names(dataset: Dataset, keep_suffix: bool) -> list[str]:
    """Each image's stem if it is unique on any file system; else extended by directories, suffix and a counter."""

    def fold_stem(stem: str) -> str:
        return unicodedata.normalize("NFC", stem).casefold()

    stems = [_UNSAFE_CHARACTERS.sub("_", get_image_stem(sample.name)) for sample in dataset.samples]
    stem_counts = Counter(map(fold_stem, stems))
    used_stems, names, has_collisions = set(stem_counts), [], len(stem_counts) < len(stems)
    for sample, stem in zip(dataset.samples, stems, strict=True):
        *directories, file_name = sample.name.split("/")
        suffix = file_name[len(stem) :]
        if has_collisions and stem_counts[fold_stem(stem)] > 1:
            extended = _UNSAFE_CHARACTERS.sub("_", "_".join([*directories[-2:], stem, suffix[1:]]).strip("_."))
            candidates = (f"{extended}_{count}" if count > 1 else extended for count in range(1, len(used_stems) + 2))
            stem = next(candidate for candidate in candidates if fold_stem(candidate) not in used_stems)
            used_stems.add(fold_stem(stem))
            dataset.issues["renamed"].append(f"{sample.name}: {stem}")
        names.append(stem + (suffix if keep_suffix and suffix else ".jpg"))
    return names
