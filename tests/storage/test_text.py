import pytest

from codebrim_tools.storage.text import decode_text
from codebrim_tools.system.errors import CodebrimError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "a+b-c", "§ 4", "°C ± 2", "Hääl", "m²", "{}", "# coding: cp1252\nBéton"])
def test_short_text_is_decoded(text, encoding):
    assert decode_text(text.encode(encoding), "obj.names") == text


@pytest.mark.parametrize(("text", "encoding"), [("Трещина", "cp1251"), ("裂缝", "gbk"), ("ひび割れ", "cp932")])
def test_other_code_pages_are_rejected(text, encoding):
    with pytest.raises(CodebrimError, match=r"obj\.names: .* save it as UTF-8"):
        decode_text(f"{text}\nCrack\n".encode(encoding), "obj.names")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(word, "cp1250") for word in ("Pęknięcie", "Odštěpení", "Łuszczenie", "Pilíř", "Fisură")],
        *[("Ayr\u0131k", "cp1254"), ("Дно", "cp1251"), ("クラック", "cp932"), ("橋脚", "cp932"), ("Pièce", "cp1252")],
    ],
)
def test_text_with_several_readings_is_rejected(text, encoding):
    with pytest.raises(CodebrimError, match=r"obj\.names: the encoding is ambiguous: .* save it as UTF-8"):
        decode_text(f"{text}\nCrack\n".encode(encoding), "obj.names")


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250"])
def test_letters_that_the_code_pages_share_are_decoded(encoding):
    text = "Brücke;Größe;élément;Corrosión;Façade"
    assert decode_text(text.encode(encoding), "obj.names") == text
