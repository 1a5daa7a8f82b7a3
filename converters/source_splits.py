"""The splits that a source defines: lists of images, or directories named after splits."""

import posixpath

from codebrim_tools.converters.pairing import ImageIndex, get_unique_match
from codebrim_tools.converters.record import ParseContext
from codebrim_tools.converters.split_names import parse_split_alias
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures.dataset import SPLITS


def find_split_lists(context: ParseContext, index: ImageIndex, has_masks: bool) -> dict[str, list[str]]:
    """Files such as splits/train.txt or ImageSets/Main/val.txt. VOC lists its masks apart from its boxes."""
    lists: dict[str, list[str]] = {}
    trainval: list[str] = []
    other_tasks = ("Main" if has_masks else "Segmentation", "Layout", "Action")
    for name in context.source.list_by_suffix(".txt"):
        directory, stem, _ = split_name(name)
        other_task = "ImageSets" in directory and posixpath.basename(directory) in other_tasks
        if (parse_split_alias(stem) or stem == "trainval") and not other_task and not index.has_stem(stem):
            (trainval if stem == "trainval" else lists.setdefault(parse_split_alias(stem) or "", [])).append(name)
    if trainval and "train" not in lists:
        lists["trainval"] = trainval
    return lists


def _read_entries(context: ParseContext, name: str) -> list[str]:
    """Without the quotes of Explorer's "Copy as path", or a spreadsheet's trailing separators."""
    entries = (line.rstrip(",;\t ") for line in context.source.read_lines(name))
    return [entry[1:-1] if entry[0] == entry[-1] in "\"'" else entry for entry in entries if entry]


def read_split_lists(context: ParseContext, lists: dict[str, list[str]], index: ImageIndex) -> dict[str, str]:
    """The split of each image of `index` that is in one of the `lists`, each a text file or a directory."""
    splits: dict[str, str] = {}
    for split in (*SPLITS, "trainval"):
        for list_path in lists.get(split, []):
            members = [name for name in index.names if name.startswith(list_path + "/")]
            entries = _read_entries(context, list_path) if list_path.lower().endswith(".txt") else []
            origin = context.source.format_path(list_path)
            for entry, matches in index.find_all_images(entries).items():
                if len(matches) > 1:
                    matches = index.find_images(posixpath.join(posixpath.dirname(list_path), entry))
                if not get_unique_match(matches, origin, entry):
                    context.issues["listed_missing"].append(f"{list_path}: {entry}")
                members += matches
            for name in members:
                if split == "trainval":
                    splits.setdefault(name, "train")
                elif splits.setdefault(name, split) != split:
                    context.issues["listed_twice"].append(name)
    return splits
