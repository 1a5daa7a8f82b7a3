"""Terminal output that several commands have."""

from collections.abc import Iterable


def print_table(*rows: Iterable[object]) -> None:
    """The first of `rows` is the heading."""
    from codebrim_tools.report.tables import format_text_table

    print(format_text_table([list(map(str, row)) for row in rows]))


def log_warnings(messages: Iterable[str]) -> None:
    from codebrim_tools.system.logging import logger

    for message in messages:
        logger.warning(message)


def report_unreadable(entries: list[str]) -> int:
    """Log each input that could not be read, and return the exit status."""
    log_warnings(f"not read: {entry}" for entry in entries)
    return int(bool(entries))
