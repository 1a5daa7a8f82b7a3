"""Tables as Markdown and LaTeX, with every cell escaped. The first row is the heading; the first column is text."""

import re

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX_ESCAPES |= {char: f"${char}$" for char in "<>|"} | {char: f"\\{char}" for char in "&%$#_{}"}
_LATEX_ESCAPES |= {char: f"{{{char}}}" for char in "[*`"}  # after `\\`, `[` and `*` would be its arguments


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES)))


def format_markdown_table(table: list[list[str]], caption: str) -> str:
    rows = [list(map(_escape_markdown, row)) for row in table]
    rows.insert(1, ["---"] + ["---:"] * (len(table[0]) - 1))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_escape_markdown(caption)}.\n"


def format_latex_table(table: list[list[str]], caption: str, has_total: bool = False) -> str:
    """A `tabular`, after `caption` as a comment. With `has_total`, a rule precedes the last row."""
    heading, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table)
    preamble = [f"% {' '.join(caption.split())}", rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"]
    if has_total:
        body.insert(-1, r"\hline")
    return "\n".join([*preamble, r"\hline", heading, r"\hline", *body, r"\hline", "\\end{tabular}\n"])
