"""Images that are labelled by their directory: one directory for each class, or one of clean images."""

from codebrim_tools.converters.record import ParsedBox, ParsedDataset, ParsedImage
from codebrim_tools.converters.split_names import parse_split_alias
from codebrim_tools.structures.class_names import CODEBRIM_CLASSES, get_standard_name, is_background


def get_directory_labels(names: list[str]) -> dict[str, str]:
    """An image's class is its first directory, not counting a split's, or directories that hold all of the images."""
    paths = {name: [d for d in name.split("/")[:-1] if not parse_split_alias(d)] for name in names}
    depth, max_depth = 0, max(map(len, paths.values()), default=0)
    while depth + 1 < max_depth and len({path[depth] for path in paths.values() if path[depth:]}) == 1:
        depth += 1
    return {name: path[depth] for name, path in paths.items() if path[depth:]}


def has_class_directories(names: list[str]) -> bool:
    """Whether a directory is named after the background or a known class, which `day1` and `day2` are not."""
    labels = set(get_directory_labels(names).values())
    return any(is_background(label) or get_standard_name(label) in CODEBRIM_CLASSES for label in labels)


def read_patch_labels(names: list[str]) -> ParsedDataset:
    """One cell for each image, which covers all of it."""
    records = []
    for name, label in get_directory_labels(names).items():
        labels = [] if is_background(label) else [get_standard_name(label)]
        records.append(
            ParsedImage(name, [ParsedBox((0, 0, 1, 1), labels)], "relative", image=name, is_clean=not labels)
        )
    classes = sorted({label for record in records for label in record.boxes[0].labels})
    if not classes:
        return read_clean_images([record.origin for record in records])
    return ParsedDataset("patches", classes, records, has_cells=True)


def read_clean_images(names: list[str]) -> ParsedDataset:
    return ParsedDataset("clean", [], [ParsedImage(name, [], "relative", image=name, is_clean=True) for name in names])
