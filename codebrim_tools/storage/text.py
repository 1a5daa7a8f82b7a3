"""The decoding of users' text files."""

import re

from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger

_UNICODE_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_LATIN_CODE_PAGES = ["cp1252", "cp1250", "cp1254"]
_ENCODINGS = [*_UNICODE_ENCODINGS, *_LATIN_CODE_PAGES, "cp1251", "cp932", "gbk"]


def _list_words(text: str) -> list[str]:
    """The runs of letters that are not ASCII alone."""
    return [word for word in re.findall(r"[^\W\d_²³¹¼½¾]+", text) if not word.isascii()]


def decode_text(data: bytes, path: object) -> str:
    """The text of the file `path`: UTF-8, UTF-16 or UTF-32 with a BOM, or Windows-1252 that has no other reading."""
    from charset_normalizer import from_bytes

    # chunk_size=0 turns off the ranking by plausibility, which is wrong for many short files. The result is then the
    # Unicode reading alone, or else each distinct reading of the code pages.
    matches = list(from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False))
    if matches and matches[0].encoding in _UNICODE_ENCODINGS:
        return str(matches[0])
    if not (text := next((str(match) for match in matches if "cp1252" in match.could_be_from_charset), None)):
        raise CodebrimError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    words = set(_list_words(text))
    for match in matches:
        for word in _list_words(str(match)):
            # In another script, a word is a reading only if it has no Latin letter.
            if word not in words and (match.encoding in _LATIN_CODE_PAGES or (word[1:] and min(word) > "z")):
                problem = f"the encoding is ambiguous: Windows-1252, or {match.encoding} with the word {word[:40]!r}"
                raise CodebrimError(f"{path}: {problem}; save it as UTF-8")
    logger.warning("%s is not UTF-8, and is read as Windows-1252", path)
    return text
