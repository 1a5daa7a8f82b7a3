"""The fonts of a PDF: DejaVu Sans, and a user's font for the characters that it lacks."""

import struct
import unicodedata
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFError, TTFont

from codebrim_tools.storage.files import compute_file_digest
from codebrim_tools.system.errors import CodebrimError

TEXT_CACHE_SIZE = 4096  # most cells of a table repeat


def _load_font(path: Path) -> TTFont:
    try:
        font = TTFont(compute_file_digest(path), str(path))
    except (OSError, TTFError, struct.error) as error:
        raise CodebrimError(f"{path}: not a readable TrueType font; use a .ttf or .ttc file") from error
    pdfmetrics.registerFont(font)
    return pdfmetrics.getFont(font.fontName)


@lru_cache(TEXT_CACHE_SIZE)
def clean_text(text: str) -> str:
    """`text` in composed form, without control characters other than line feeds."""
    if text.isascii() and text.isprintable():
        return text
    text = unicodedata.normalize("NFC", text.encode("utf-8", "backslashreplace").decode().replace("\t", " "))
    return "".join(char for char in text if char == "\n" or unicodedata.category(char) not in ("Cc", "Cf"))


class Fonts:
    def __init__(self, user_font_path: Path | None) -> None:
        import matplotlib

        directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
        regular, bold = _load_font(directory / "DejaVuSans.ttf"), _load_font(directory / "DejaVuSans-Bold.ttf")
        user_fonts = [_load_font(user_font_path)] if user_font_path else []
        self._fonts = {False: [regular, *user_fonts], True: [bold, regular, *user_fonts]}
        self._get_font = cache(self._find_font)
        self._measure_text = lru_cache(TEXT_CACHE_SIZE)(self._compute_text_width)

    def _find_font(self, char: str, is_bold: bool) -> TTFont:
        font = next((font for font in self._fonts[is_bold] if font.face.charToGlyph.get(ord(char))), None)
        if unicodedata.bidirectional(char) in ("R", "AL"):
            raise CodebrimError("the PDF cannot print right-to-left text; transliterate it, or use --xlsx")
        if font is None:
            raise CodebrimError(
                f"the PDF's fonts lack {char!r} (U+{ord(char):04X}); give --font a .ttf file that has it"
            )
        return font

    def split_runs(self, text: str, is_bold: bool) -> list[tuple[TTFont, str]]:
        """The consecutive parts of `text` that one font prints."""
        if text.isascii():
            return [(self._fonts[is_bold][0], text)]
        try:
            runs = groupby(text, lambda char: self._get_font(char, is_bold))
            return [(font, "".join(chars)) for font, chars in runs]
        except CodebrimError as error:
            raise CodebrimError(f"{text[:60]!r}: {error}") from error

    def _compute_text_width(self, text: str, is_bold: bool) -> float:
        return sum(font.stringWidth(run, 1) for font, run in self.split_runs(text, is_bold))

    def measure_text(self, text: str, size: float, is_bold: bool = False) -> float:
        return size * self._measure_text(text, is_bold)

    def wrap_text(self, text: str, width: float, size: float, is_bold: bool = False) -> list[str]:
        """Lines of at most `width` points. Unlike reportlab's `simpleSplit`, it mixes fonts and breaks long words."""
        lines, space_width = [], self.measure_text(" ", size, is_bold)
        for paragraph in clean_text(text).split("\n"):
            if self.measure_text(paragraph, size, is_bold) <= width:
                lines.append(paragraph)
                continue
            line, line_width = "", 0.0
            for word in paragraph.split(" "):
                for piece in [word] if self.measure_text(word, size, is_bold) <= width else word:
                    piece_width = self.measure_text(piece, size, is_bold)
                    if line and line_width + piece_width > width:
                        lines.append(line.rstrip())
                        line, line_width = "", 0
                    line, line_width = line + piece, line_width + piece_width
                line, line_width = line + " ", line_width + space_width
            lines.append(line.rstrip())
        return lines
