"""Directories of mask images: one file for each image, or one directory of binary masks for each class."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import compress

import numpy as np

from codebrim_tools.converters.mask_files import FOREGROUND, MaskEncoding, decode_class_masks
from codebrim_tools.converters.pairing import IMAGE_DIRECTORIES, ImageIndex, list_nearest_directories
from codebrim_tools.converters.record import ParseContext, ParsedBox, ParsedDataset, ParsedImage
from codebrim_tools.converters.shapes import render_instance, split_components
from codebrim_tools.converters.split_names import parse_split_alias
from codebrim_tools.imaging.image_io import encode_png
from codebrim_tools.storage.sources import FileRef, FileSource, get_image_stem, split_name
from codebrim_tools.structures.class_names import is_background, is_thin_class, map_class_names
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import render_masks
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError, format_name_list

MASK_DIRECTORY = re.compile(r"(^|/)((\w*[_-])?masks?|Segmentation(Class|Object))/", re.IGNORECASE)
# These may hold photos too, so they count only in a dataset without other labels.
_LABEL_DIRECTORY = re.compile(r"(^|/)(\w*[_-])?(lab|labels?|ann|annotations?|gt|ground[_ -]?truths?|seg)/", re.I)
_MASK_SUFFIX = re.compile(r"[_.-](mask|gt|label|lab|seg)$", re.IGNORECASE)
_MAX_COVERAGE = 0.8
_ENCODING_FILES = ("labelmap.txt", "_classes.csv", "classes.txt", "class_names.txt", ".names")
DEFAULT_CLASS = "Crack"


@lru_cache(maxsize=4096)
def _is_mask_directory(directory: str) -> bool:
    return bool(MASK_DIRECTORY.search(f"{directory}/"))


def is_in_mask_directory(name: str) -> bool:
    return _is_mask_directory(name.rpartition("/")[0])


def list_directory_masks(source: FileSource) -> list[str]:
    """The images in `masks/` and its equivalents. VOC's instance masks name no class."""
    return [name for name in source.image_names if is_in_mask_directory(name) and "SegmentationObject/" not in name]


def find_label_files(context: ParseContext) -> list[str]:
    """Those in mask directories; else images named `a_mask.png`; else PNGs beside JPEGs of the same stem."""
    names = context.source.image_names
    jpeg_stems = {split_name(name)[:2] for name in names if split_name(name)[2] in (".jpg", ".jpeg")}
    pngs = [name for name in names if split_name(name)[2] == ".png" and split_name(name)[:2] in jpeg_stems]
    masks = (
        list_directory_masks(context.source)
        or list(filter(_LABEL_DIRECTORY.search, names))
        or [name for name in names if _MASK_SUFFIX.search(split_name(name)[1])]
        or (pngs if 2 * len(pngs) == len(names) else [])
    )
    return masks if len(masks) < len(names) else []


def list_source_images(images: list[str], masks: list[str]) -> list[str]:
    """`images` without `masks`, and without further layers: PNGs outside `images/` with the stem of a file in it."""
    excluded = set(masks)
    photos = {
        name: not IMAGE_DIRECTORIES.isdisjoint(name.lower().split("/")) for name in images if name not in excluded
    }
    stems = {get_image_stem(name) for name, is_inside in photos.items() if is_inside}
    return [
        name
        for name, is_inside in photos.items()
        if is_inside or split_name(name)[2] != ".png" or get_image_stem(name) not in stems
    ]


def _parse_class_name(name: str) -> str | None:
    return None if is_background(name.strip("_")) or name in ("__ignore__", "unlabeled") else name


def _compute_voc_color(index: int) -> tuple[int, ...]:
    """Pascal VOC's palette, which deals the bits of `index` to red, green and blue, from the highest bit down."""
    return tuple(sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3))


def _read_encoding(context: ParseContext, source: FileSource) -> MaskEncoding | None:
    """From CVAT's labelmap.txt, Roboflow's _classes.csv, or a list of names whose first class has the value 1."""
    for file in source.list_by_suffix("labelmap.txt"):
        lines = [line.strip('",') for line in source.read_lines(file)]
        rows = [line.split(":") for line in lines if line and not line.startswith("#")]
        colors = [re.findall(r"\d{1,3}", row[1]) if len(row) > 1 else [] for row in rows]
        names = tuple(_parse_class_name(row[0].strip()) for row in rows)
        if 0 < len(names) <= 254 and not any(colors):
            names = names if None in names else (None, *names)
            return MaskEncoding(names, tuple(map(_compute_voc_color, range(len(names)))))
        if len(rows) > 254 or any(len(color) != 3 or max(map(int, color)) > 255 for color in colors):
            raise context.make_error(file, "expected at most 254 lines of the form `Crack:128,0,0`")
        rgb = tuple(tuple(map(int, color)) for color in colors)
        return MaskEncoding(names, rgb) if None in names else MaskEncoding((None, *names), ((0, 0, 0), *rgb))
    for file in source.list_by_suffix("_classes.csv"):
        table = source.read_table(file, {"pixel value": (), "class": ()})
        by_value = dict(
            zip(table.get_texts("pixel value"), map(_parse_class_name, table.get_texts("class")), strict=True)
        )
        if by_value.keys() != set(map(str, range(len(by_value)))):
            raise context.make_error(file, "`Pixel Value` must count from 0 without gaps")
        return MaskEncoding(tuple(by_value[str(value)] for value in range(len(by_value))))
    for file in source.list_by_suffix("classes.txt", "class_names.txt", ".names"):
        if names := tuple(map(_parse_class_name, source.read_class_names(file))):
            return MaskEncoding(names if names[0] is None else (None, *names))
    return None


def read_encodings(context: ParseContext, files: list[str]) -> dict[str, MaskEncoding | None]:
    """The encoding of each directory of the mask `files`: that of the nearest parent, or else the only one."""
    lists: defaultdict[str, list[str]] = defaultdict(list)
    for name in context.source.list_by_suffix(*_ENCODING_FILES):
        lists[posixpath.dirname(name)].append(name)
    encodings = {key: _read_encoding(context, context.source.select_files(names)) for key, names in lists.items()}
    result = {}
    for directory in sorted(set(map(posixpath.dirname, files))):
        nearest = list_nearest_directories([key for key in encodings if encodings[key]], directory)
        if len({encodings[key] for key in nearest}) > 1:
            names = format_name_list([lists[key][0] for key in nearest])
            raise context.make_error(directory, f"{names} name different classes; put the one that applies here")
        result[directory] = encodings[nearest[0]] if nearest else None
    return result


def read_box_encodings(context: ParseContext, files: list[str], parsed: ParsedDataset) -> dict[str, MaskEncoding]:
    """The encoding of each directory of masks that accompany boxes."""
    if parsed.format == "codebrim":
        return dict.fromkeys(map(posixpath.dirname, files), MaskEncoding(CODEBRIM_CLASSES, is_bit_flags=True))
    default = MaskEncoding((None, *parsed.classes))
    return {directory: encoding or default for directory, encoding in read_encodings(context, files).items()}


def pair_mask_files(
    context: ParseContext, files: list[str], index: ImageIndex, classes: list[str]
) -> dict[str, dict[str, str]]:
    """For each image, its mask file for each of `classes` that has a directory, or its only one, under FOREGROUND."""
    references, labels = {}, {}
    subdirectories = {name: _get_subdirectory(name) for name in files}
    columns = {label: map_class_names([label], classes)[0] for label in set(subdirectories.values())}
    for name in files:
        directory, stem, _ = split_name(name)
        column = columns[label := subdirectories[name]]
        labels[name] = classes[column] if label and column >= 0 else FOREGROUND
        if labels[name]:
            head, _, tail = f"/{directory}/".rpartition(f"/{label}/")
            directory = f"{head}/{tail}".strip("/")
        stem = stem if index.has_stem(stem) else _MASK_SUFFIX.sub("", stem)
        references[name] = f"{directory}/{stem}".lstrip("/")
    matches = index.match_references(references.values(), context.source.path)
    files_by_image: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, reference in references.items():
        if not (image := matches[reference]):
            context.issues["missing_photo"].append(name)
        elif (previous := files_by_image[image].setdefault(labels[name], name)) != name:
            raise context.make_error(image, f"has several masks ({previous}, {name}); keep one")
    return files_by_image


def _get_subdirectory(name: str) -> str:
    """The directory directly below `masks/`, which may be a class; empty if there is none."""
    match = MASK_DIRECTORY.search(name)
    directory, separator, _ = name[match.end() :].partition("/") if match else ("", "", "")
    return directory if separator and not parse_split_alias(directory) else ""


def _read_image_masks(
    context: ParseContext, image: str, files: dict[str, str], encodings: dict[str, MaskEncoding]
) -> tuple[ParsedImage, float]:
    """The record of `image`, and the fraction of it that cracks or a binary mask's foreground cover."""
    record, coverage = ParsedImage(next(iter(files.values())), [], "mask", image=image), 0.0
    for directory_label, name in files.items():
        encoding = encodings[posixpath.dirname(name)]
        size, masks = decode_class_masks(FileRef(context.source, name), encoding, directory_label)
        if record.size not in (None, size):
            raise context.make_error(name, f"differs in size from {record.origin}; resize it")
        record.size = size
        for label, pixels in masks.items():
            if not (label or len(encoding.classes) == 1):
                names = format_name_list(encoding.classes)
                raise context.make_error(name, f"its gray levels do not tell {names} apart; name them in labelmap.txt")
            if not label or is_thin_class(label):
                coverage += np.count_nonzero(pixels) / pixels.size
            label = label or encoding.classes[0]
            components = split_components(context, name, pixels)
            record.boxes += [ParsedBox(mask.xyxy, [label], mask=mask) for mask in components]
    return record, coverage


def read_labels(context: ParseContext, files: list[str], index: ImageIndex, names: list[str]) -> ParsedDataset:
    """One box for each connected component. `names` are the classes if no file lists them."""
    directories = sorted(set(map(_get_subdirectory, files)) - {"", *index.list_directory_names()})
    default = MaskEncoding((None, *(directories or names or [DEFAULT_CLASS])))
    encodings = {directory: encoding or default for directory, encoding in read_encodings(context, files).items()}
    classes = list(dict.fromkeys(name for encoding in encodings.values() for name in encoding.classes))
    mask_files = pair_mask_files(context, files, index, classes)

    def read_masks(context: ParseContext, image: str) -> tuple[ParsedImage, float]:
        try:
            return _read_image_masks(context, image, mask_files[image], encodings)
        except UnreadableImageError as error:
            raise CodebrimError(f"{error}; fix or remove the mask") from error

    results = context.parse_files(read_masks, list(mask_files))
    records, coverages = [record for record, _ in results], [coverage for _, coverage in results]
    if coverages and np.median(coverages) > _MAX_COVERAGE:
        raise CodebrimError(
            f"{context.source.path}: defects cover most of each mask; if they are black on white, add labelmap.txt "
            f"with the lines `background:255,255,255` and `{classes[0]}:0,0,0`"
        )
    return ParsedDataset("masks", classes, records)


def get_image_path(sample: Sample) -> str:
    return f"images/{sample.split}/{sample.name}"


def generate_mask_files(sample: Sample, classes: dict[int, str], stem: str) -> Iterator[tuple[str, bytes]]:
    """A binary PNG for each of `classes`, whose keys are columns, so that classes can overlap."""
    annotations = sample.annotations
    masks = [render_instance(annotations, row) for row in range(len(annotations))]
    for column, name in classes.items():
        if re.search(r'[/\\<>:"|?*]|^\.', name) or parse_split_alias(name):
            raise CodebrimError(
                f"the class `{name}` cannot name a directory of masks; rename it with --classes New=Old"
            )
        pixels = render_masks(compress(masks, annotations.labels[:, column]), sample.size)
        yield f"masks/{name}/{stem}.png", encode_png(pixels.view(np.uint8) * np.uint8(255))


def generate_sample_files(dataset: Dataset, samples: Iterable[Sample]) -> Iterator[tuple[str, str | bytes]]:
    classes = dict(compress(enumerate(dataset.classes), dataset.find_used_classes())) or {0: dataset.classes[0]}
    for sample in samples:
        yield from generate_mask_files(sample, classes, f"{sample.split}/{split_name(sample.name)[1]}")


def generate_dataset_files(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    for sample in dataset.samples:
        issues["mask_missing"] += [sample.name] * sample.annotations.count_plain_boxes()
    yield "classes.txt", "".join(f"{name}\n" for name in dataset.classes)
