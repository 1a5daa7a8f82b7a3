"""Text files with one name a line, as editors and spreadsheet programs save them."""

import re

from codebrim_tools.system.errors import CodebrimError

_DECORATION = re.compile(r"```|sep=.$|#\s|//\s")  # a code fence, Excel's separator line, or a comment


def parse_names(text: str) -> list[str]:
    """The stripped lines, without trailing blank ones, and without separators or quotes that every line has."""
    lines = [line.strip() for line in text.rstrip().splitlines()]
    if len(lines) > 1 and all(line.endswith((",", ";")) for line in lines if line):
        lines = [line.rstrip(",; ") for line in lines]
    if all(line[0] == line[-1] == '"' for line in lines if line):
        lines = [line[1:-1].replace('""', '"') for line in lines]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def parse_unnumbered_names(text: str) -> list[str]:
    """For a list whose line numbers mean nothing, so that blank lines and comments can be skipped."""
    lines = (line for line in map(str.strip, text.splitlines()) if line and not _DECORATION.match(line))
    return list(filter(None, parse_names("\n".join(lines))))


def parse_class_names(text: str, path: object) -> list[str]:
    """A class is its line's index, so any other line before the last name is ambiguous."""
    names = parse_names(text)
    for line_number, name in enumerate(names, 1):
        if name in ("", '""') or _DECORATION.match(name):
            cause = f"`{name[:40]}`" if name else "a blank line"
            raise CodebrimError(f"{path}, line {line_number}: {cause} makes the class numbers ambiguous; remove it")
    return names
