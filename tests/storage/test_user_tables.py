import datetime

import openpyxl
import pytest

from codebrim_tools.storage.tables import parse_csv, read_table
from codebrim_tools.system.errors import CodebrimError

COLUMNS = {"name": ("element",), "distance_m": ()}


def read_pairs(path):
    return [(row.get_text("name"), row.get_number("distance_m")) for row in read_table(path, COLUMNS)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "name,distance_m\nStütze Süd,2.5\nTräger,1200\n",
        "Brücke 7;;\r\n\r\n ELEMENT ;Distance (m);\r\nStütze Süd;2,5;\r\n;;\r\nTräger;1.200;\r\n",
        "sep=\t\nDistance m\tname\n2.5\tStütze Süd\n1,200\tTräger",
        'name, distance_m\rStütze Süd, "2,5"\rname,distance_m\rTräger,1\u00a0200\r',
    ],
)
def test_csv_dialects_give_the_same_values(tmp_path, text, encoding):
    (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
    assert read_pairs(path) == [("Stütze Süd", 2.5), ("Träger", 1200)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"name;distance_m\n\na;1.234\n", r"row 3: distance_m '1.234' is ambiguous; write 1.2340 or 1234"),
        (b'name,distance_m\na,"1,234"\n', "row 2: .* ambiguous"),
        (b"name,distance_m\na,2,5\n", "row 2: more cells than headings"),
        (b"name,distance_m\na,2 m\n", "row 2: .* not a number"),
        (b"name,distance_m\na,nan\n", "row 2: .* not a number"),
        (b"name,distance_m\na,1e999\n", "row 2: .* not a number"),
        (b"name,distance_m\na,\n", "row 2: distance_m is empty"),
        (b"name,Distance (ft)\na,2\n", "no column distance_m"),
        (b"name,element,distance_m\na,b,2\n", "row 1: two columns give name"),
        (b"name,distance_m\n", "no rows"),
        (b"PK\x03\x04broken", "not a readable XLSX"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(301), "not a CSV or XLSX"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, content, expected):
    (path := tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(CodebrimError, match=expected):
        read_pairs(path)


def test_workbook_with_a_cover_sheet_and_merged_cells(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "table.xlsx"
    workbook.active.append(["Instructions"])
    sheet = workbook.create_sheet("Data")
    for row in (["Bridge 7"], [], ["Name", "Distance (m)"], [12.0, 1.234], ["Pier", None], ["Deck", "2,5"]):
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    workbook.save(path)
    assert read_pairs(path) == [("12", 1.234), ("Pier", 1.234), ("Deck", 2.5)]

    sheet["A6"] = datetime.date(2026, 1, 2)
    workbook.save(path)
    with pytest.raises(CodebrimError, match="row 6: name was converted to 2026-01-02"):
        read_pairs(path)

    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(CodebrimError, match="each have this table"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Rië Lâlü-Fuçnävö", "utf-8"),
        ("Culée", "utf-8"),
        ("橋脚", "utf-8"),
        ("Опора моста", "utf-16"),
        ("Culée", "cp1252"),
        ("Pile n°2", "cp1252"),
        ("Опора", "utf-8"),
    ],
)
def test_names_are_decoded(tmp_path, name, encoding):
    (path := tmp_path / "table.csv").write_text(f"name,distance_m\n{name},2\n", encoding)
    assert read_pairs(path) == [(name, 2)]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Опора", "cp1251"), ("Βάθρο", "cp1253"), ("桥墩", "gb18030"), ("橋脚", "cp932"), ("Słup", "cp1250")],
)
def test_other_code_pages_are_rejected(tmp_path, name, encoding):
    (path := tmp_path / "table.csv").write_text(f"name,distance_m\n{name},2\n", encoding)
    with pytest.raises(CodebrimError, match="save it as UTF-8"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["1.200", "3"], [1.2, 3]),
        (";", ["1,200", "0,5"], [1.2, 0.5]),
        (";", ["1.200", "0,5"], [1200, 0.5]),
        (";", ["1.200", "1.200.000"], [1200, 1200000]),
        ("\t", ["\u22122", "1e-05"], [-2, 0.00001]),
    ],
)
def test_a_column_gives_the_numbers_of_its_rows(separator, cells, expected):
    table = parse_csv("a.csv", "\n".join(f"name{separator}{cell}" for cell in ["distance_m", *cells]), COLUMNS)
    assert table.get_numbers("distance_m") == expected
    assert [row.get_number("distance_m") for row in table.select_rows(COLUMNS)] == expected
