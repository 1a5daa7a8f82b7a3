"""Recognizing a split in the name of a file or directory."""

import re
from functools import lru_cache

from codebrim_tools.storage.sources import split_name

_SPLIT_ALIAS = re.compile(
    r"(?:obj_)?(train|val|test)(?:ing|id|idation)?(?:\d{4}|_data|_?set|_images|_imgs?)?", re.IGNORECASE
)


@lru_cache(maxsize=4096)
def parse_split_alias(word: str) -> str | None:
    """`Validation`, `valid` and `val2017` are all `val`."""
    match = _SPLIT_ALIAS.fullmatch(word)
    return match[1].lower() if match else None


def get_directory_split(name: str) -> str | None:
    return next(filter(None, map(parse_split_alias, reversed(name.split("/")[:-1]))), None)


def get_file_split(name: str) -> str | None:
    """`instances_val2017.json` and `valid/_annotations.coco.json` are both `val`."""
    words = re.split(r"[\W_]+", split_name(name)[1])
    return next(filter(None, map(parse_split_alias, words)), None) or get_directory_split(name)
