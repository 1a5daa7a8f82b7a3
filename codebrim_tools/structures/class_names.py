"""Class names, and their mapping to the columns of a model or a dataset."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

BACKGROUND = "Background"
CODEBRIM_CLASSES = ("Crack", "Spallation", "Efflorescence", "ExposedBars", "CorrosionStain")
_BACKGROUND_PATTERN = re.compile(
    r"background|negatives?|neg|none|clean|intact|sound|normal|(no|non|un|without)[-_ ]?(crack|defect|damage)\w*",
    re.IGNORECASE,
)
# Özgenel's patches, and the datasets derived from them, name the crack class `Positive`.
_SYNONYMS = {"positive": "crack", "cracks": "crack", "cracked": "crack", "spalling": "spallation"}


def is_background(name: str) -> bool:
    """Whether the class `name` denotes concrete without a defect."""
    return bool(_BACKGROUND_PATTERN.fullmatch(name))


@lru_cache(4096)
def normalize_class_name(name: str) -> str:
    """`name` without case and separators, and with synonyms unified. Every background class gives `background`."""
    key = "background" if is_background(name) else re.sub(r"[-_ ]", "", unicodedata.normalize("NFKC", name)).casefold()
    return _SYNONYMS.get(key, key)


def map_class_names(names: Iterable[str], classes: Sequence[str], exact: bool = False) -> list[int]:
    """The index in `classes` of each of `names`, or -1. Unless `exact`, a name falls back to its normalized form."""
    normalize = partial(unicodedata.normalize, "NFC") if exact else normalize_class_name
    columns = {name: column for column, name in enumerate(classes)}
    normalized_columns = {normalize(name): column for name, column in columns.items()}
    return [columns.get(name, normalized_columns.get(normalize(name), -1)) for name in names]


def get_standard_name(name: str) -> str:
    """CODEBRIM's spelling of `name`, if it is one of that dataset's classes: `cracked` and `Positive` give `Crack`."""
    (column,) = map_class_names([name], CODEBRIM_CLASSES)
    return CODEBRIM_CLASSES[column] if column >= 0 else name


def is_thin_class(name: str) -> bool:
    """Whether the class is a crack, which is a line a few pixels wide rather than an area."""
    return "crack" in normalize_class_name(name)
