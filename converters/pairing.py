"""The one rule that resolves the image to which a label file, a mask, a list or a result refers.

A reference matches the images with its stem, whatever their letter case, Unicode form or suffix. Directories choose
among them, and rule out an image of another directory. A tie is an error.
"""

import math
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from urllib.parse import unquote

from codebrim_tools.converters.record import ParseContext, ParsedImage
from codebrim_tools.converters.split_names import get_directory_split, get_file_split
from codebrim_tools.storage.sources import get_image_stem, split_name
from codebrim_tools.system.errors import CodebrimError, format_name_list

# Directory names that state a file's type, and so do not identify an image.
IMAGE_DIRECTORIES = frozenset({"images", "image", "imgs", "img", "jpegimages", "photos"})
_GENERIC_NAMES = IMAGE_DIRECTORIES | {"", ".", "..", "annotations", "annotation", "ann", "labels", "xml"}
_GENERIC_NAMES |= {"masks", "mask", "segmentationclass", "gt", "lab", "label"}

_PROBED_FILE_COUNT = 100

DirectoryKey = tuple[str, ...]


def fold_name(text: str) -> str:
    """macOS stores `é` as two characters, and it and Windows ignore case."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).lower()


@lru_cache(maxsize=4096)
def _get_directory_key(directory: str) -> DirectoryKey:
    """The identifying components: `a/train_img` and `a/labels/train` both give (`a`, `train`)."""
    components = [name.rpartition("_") for name in fold_name(directory).split("/")]
    return tuple(
        name for head, _, tail in components if (name := head if tail in _GENERIC_NAMES else f"{head}{_}{tail}")
    )


def _get_parent_key(name: str) -> DirectoryKey:
    return _get_directory_key(name.replace("\\", "/").rpartition("/")[0])


def _list_key_suffixes(names: Iterable[str]) -> set[DirectoryKey]:
    return {key[start:] for key in set(map(_get_parent_key, names)) for start in range(len(key))}


@lru_cache(maxsize=4096)
def _count_common_suffix(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a[::-1], b[::-1], strict=False)) if x != y), min(len(a), len(b)))


def _is_suffix(a: DirectoryKey, b: DirectoryKey) -> bool:
    return _count_common_suffix(a, b) == len(a)


class ImageIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._by_stem: defaultdict[str, list[str]] = defaultdict(list)
        self._by_directory: defaultdict[tuple[DirectoryKey, str], list[str]] = defaultdict(list)
        for name in self.names:
            stem = fold_name(get_image_stem(name))
            self._by_stem[stem].append(name)
            self._by_directory[_get_parent_key(name), stem].append(name)
        stems = set(self._by_stem)
        for name in (name for name in self.names if "%" in name):  # downloaded under its percent-encoded name
            if (stem := fold_name(get_image_stem(unquote(name)))) not in stems:
                self._by_stem[stem].append(name)
        self._directories = _list_key_suffixes(self.names)
        self._has_top_level = any(not key for key, _ in self._by_directory)

    def has_stem(self, reference: str) -> bool:
        return fold_name(get_image_stem(reference)) in self._by_stem or (
            fold_name(get_image_stem(unquote(reference))) in self._by_stem
        )

    def list_directory_names(self) -> set[str]:
        return {directory for name in self.names for directory in name.split("/")[:-1]}

    def _is_elsewhere(self, name: str, key: DirectoryKey, referenced: set[DirectoryKey]) -> bool:
        """Whether the directory `key` fits other images better than `name`, or other references fit `name` better."""
        image_key = _get_parent_key(name)
        common = _count_common_suffix(image_key, key)
        is_served = common < len(image_key) and image_key[-common - 1 :] in referenced
        if common == len(key):
            return is_served and not key and self._has_top_level
        return is_served or key[-common - 1 :] in self._directories

    def find_images(self, reference: str, hint: str = "", referenced: set[DirectoryKey] | None = None) -> list[str]:
        """The images that fit `reference` best: a path from anywhere, a file name, or a stem.

        More than one means that it is ambiguous. The file name `hint` breaks a tie. `referenced` holds the directories
        of all references from the same origin. A reference that fits nothing is tried percent-decoded.
        """
        path = reference.partition("?")[0] if "://" in reference else reference
        directory, _, file_name = path.replace("\\", "/").rpartition("/")
        stem, key = fold_name(get_image_stem(file_name)), _get_directory_key(directory)
        matches = self._by_directory.get((key, stem)) or [
            name for name in self._by_stem.get(stem, ()) if not self._is_elsewhere(name, key, referenced or set())
        ]
        if not matches and (decoded := unquote(reference)) != reference and "%" not in decoded:
            return self.find_images(decoded, hint, referenced)
        if len(matches) < 2:
            return matches
        for criterion in (
            lambda name: (_count_common_suffix(_get_parent_key(name), key), _is_suffix(_get_parent_key(name), key)),
            lambda name: fold_name(posixpath.basename(name)) in (fold_name(file_name), fold_name(hint)),
            lambda name: posixpath.dirname(name) == directory,
            lambda name: posixpath.basename(name) == file_name or get_image_stem(name) == file_name,
        ):
            best = max(map(criterion, matches))
            matches = [name for name in matches if criterion(name) == best]
        return matches

    def find_all_images(self, references: Iterable[str], base: str = "") -> dict[str, list[str]]:
        """`find_images` for all references of one origin. An ambiguous one is tried below the directory `base`."""
        references = list(references)
        referenced = _list_key_suffixes(references)
        matches = {reference: self.find_images(reference, "", referenced) for reference in references}
        for reference, names in matches.items():
            if base and names and (len(names) > 1 or not _get_parent_key(reference)):
                matches[reference] = self.find_images(f"{base}/{reference}")
        return matches

    def match_references(self, references: Iterable[str], origin: object, base: str = "") -> dict[str, str | None]:
        """The image of each of the `references` in the file `origin`; None where there is none."""
        matches = self.find_all_images(references, base)
        return {reference: get_unique_match(names, origin, reference) for reference, names in matches.items()}

    def match_listed_images(self, context: ParseContext, name: str, references: Iterable[str]) -> dict[str, str | None]:
        """`match_references` for the label file `name`, whose own directory and split resolve a tie."""
        matches, split = self.find_all_images(references, posixpath.dirname(name)), get_file_split(name)
        for reference, names in matches.items():
            if len(names) > 1 and split:
                matches[reference] = [path for path in names if get_directory_split(path) == split] or names
        origin = context.source.format_path(name)
        return {reference: get_unique_match(names, origin, reference) for reference, names in matches.items()}


def list_nearest_directories(directories: Collection[str], directory: str) -> list[str]:
    """The deepest of `directories` that is `directory` or holds it; all of them if none does."""
    parents = [name for name in directories if not name or f"{directory}/".startswith(f"{name}/")]
    return [max(parents, key=len)] if parents else list(directories)


def find_json_files(context: ParseContext, index: ImageIndex, has_format: Callable[[str], bool]) -> list[str]:
    """The .json files that `has_format`. Those named after images are skipped if the first few of a directory fail."""
    files, miss_counts = [], defaultdict[str, float](float)
    for name in context.source.list_by_suffix(".json"):
        directory, stem, _ = split_name(name)
        is_per_image = index.has_stem(stem)
        if not is_per_image or miss_counts[directory] < _PROBED_FILE_COUNT:
            if has_format(name):
                files.append(name)
                miss_counts[directory] = -math.inf
            else:
                miss_counts[directory] += is_per_image
    return files


def get_unique_match(matches: list[str], origin: object, reference: object) -> str | None:
    """The only one of `matches`, the images that fit `reference` in the file `origin`; None if there is none."""
    if len(matches) > 1:
        names = format_name_list(matches)
        raise CodebrimError(f"{origin}: `{reference}` fits several images ({names}); give its directory too")
    return matches[0] if matches else None


def select_best_references(references: list[str], image: str, origin: object) -> list[str]:
    """Those of the `references` to `image` that fit it best. They may differ only in spelling."""

    def get_identity(name: str) -> tuple[DirectoryKey, str]:
        path = unquote(name).replace("\\", "/")
        return _get_parent_key(path), fold_name(split_name(path)[2]) if get_image_stem(path) != posixpath.basename(
            path
        ) else ""

    key, suffix = get_identity(image)

    def rank_reference(reference: str) -> tuple[int, bool, bool]:
        reference_key, reference_suffix = get_identity(reference)
        return _count_common_suffix(reference_key, key), reference_key == key, reference_suffix in (suffix, "")

    best_rank = max(map(rank_reference, references))
    best = [reference for reference in references if rank_reference(reference) == best_rank]
    if len({(directory, ending or suffix) for directory, ending in map(get_identity, best)}) > 1:
        raise CodebrimError(f"{origin}: {format_name_list(best)} could each be {image}; keep the rows of one")
    return best


def pair_label_files(context: ParseContext, index: ImageIndex, records: list[ParsedImage]) -> None:
    """Set `image` in per-image `records`: by the label file's stem, or else by the file name that it states."""
    candidates: defaultdict[str, list[ParsedImage]] = defaultdict(list)

    def add_candidate(record: ParsedImage, matches: list[str]) -> None:
        if len(matches) > 1:
            problem = f"fits several images ({format_name_list(matches)}); give each its own label file"
            raise context.make_error(record.origin, problem)
        if matches:
            candidates[matches[0]].append(record)

    unmatched, referenced = [], _list_key_suffixes(record.origin for record in records)
    for record in records:
        file_name = record.filename.replace("\\", "/").rpartition("/")[2]
        add_candidate(record, matches := index.find_images(record.origin.rpartition(".")[0], file_name, referenced))
        if file_name and not matches:
            unmatched.append((record, posixpath.join(posixpath.dirname(record.origin), file_name)))
    matched_by_stem = set(candidates)
    for record, reference in unmatched:
        add_candidate(
            record, [name for name in index.find_images(reference, "", referenced) if name not in matched_by_stem]
        )
    for image, image_records in candidates.items():
        nearest = image_records
        if len(nearest) > 1:
            nearest = [record for record in nearest if _get_parent_key(record.origin) == _get_parent_key(image)]
        if len(nearest) != 1:
            origins = format_name_list([record.origin for record in image_records])
            raise context.make_error(image, f"has several label files ({origins}); keep one")
        nearest[0].image = image
