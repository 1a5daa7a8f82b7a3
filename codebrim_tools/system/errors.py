"""Errors that a user can act on."""

from collections.abc import Iterable

MAX_NETWORK_SIZE = 8192  # pixels of a side
MAX_BATCH_SIZE = 65_536
MAX_SEED = 2**63 - 1
_DEFAULT_MAXIMUM = 10**9
_OPTION_MAXIMUMS = {
    "size": MAX_NETWORK_SIZE,
    "batch": MAX_BATCH_SIZE,
    "seed": MAX_SEED,
    "split_seed": MAX_SEED,
    "folds": 1000,
    "views": 1000,
    "photos": 100_000,
    "epochs": 1_000_000,
}


class CodebrimError(Exception):
    """One line that names the file, the cause and the fix. The command line ends with status 2."""


class UnreadableImageError(CodebrimError):
    """An image that cannot be decoded. A command over many images reports it and continues."""


class NonFiniteOutputError(UnreadableImageError):
    """A network's output for an image contains NaN or infinity, so the image counts as not inspected."""


def format_name_list(names: list[str], max_count: int = 5) -> str:
    """The first `max_count` of `names`, for a one-line message."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def format_flag(option_name: str) -> str:
    return f"--{option_name.replace('_', '-')}"


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """The one of `known_names` that is most similar to the misspelt `name`."""
    import difflib

    return difflib.get_close_matches(name[:200].lower().replace("-", "_"), list(known_names), 1, 0)[0]


def validate_minimums(**options: tuple[float | None, float]) -> None:
    """Each keyword is an option's (value, minimum). Reject a value, other than None, below that or over its limit."""
    for name, (value, minimum) in options.items():
        if value is None:
            continue
        option = f"{format_flag(name)} {value:{'g' if isinstance(value, float) else ''}}"
        if not minimum <= value < float("inf"):
            raise CodebrimError(f"{option}: must be at least {minimum:g}")
        if value > (maximum := _OPTION_MAXIMUMS.get(name, _DEFAULT_MAXIMUM)):
            raise CodebrimError(f"{option}: exceeds the limit; give at most {maximum}")


def validate_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise CodebrimError(f"--threshold {threshold:g}: scores lie between 0 and 1")
