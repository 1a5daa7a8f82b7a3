import pytest
from condition_examples import COLUMN, DECK, GIRDER
from msgspec.structs import replace

from codebrim_tools.survey.elements import Assignment, Element, assign_images, read_assignments, read_elements
from codebrim_tools.system.errors import CodebrimError

HEADING = "No.;Name;Material;Total Quantity;Unit;Images;CS2;CS1\n"


def test_element_table(tmp_path):
    path = tmp_path / "elements.csv"
    path.write_text(HEADING + '12;Deck;RC;420,5;M²;"top;soffit_*";20\n205;P1;RC;1;EA\n205;P2;RC;30;LF\n', "utf-8")
    assert read_elements(path) == [
        Element("12", "Deck", "RC", 420.5, "m²", ("top", "soffit_*"), inspector_quantities=(400.5, 20, 0, 0)),
        Element("205", "P1", "RC", 1, "each"),
        Element("205", "P2", "RC", 30, "ft"),
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("12;deck;RC;5;m", "repeats row 2"),
        ("13;Slab;RC;5;kg", "unit 'kg' is unknown"),
        ("13;Slab;RC;0;m", "impossible"),
        ("13;Slab;RC;1,5;each", "impossible"),
        ("13;Slab;RC;5;m;;6", "add up to 6"),
        ("13;Slab;RC;5;m;;1;1", "add up to 2"),
    ],
)
def test_bad_elements_name_their_row(tmp_path, row, expected):
    (path := tmp_path / "elements.csv").write_text(f"{HEADING}12;Deck;RC;5;m2\n{row}\n")
    with pytest.raises(CodebrimError, match=f"row 3: .*{expected}"):
        read_elements(path)


def test_assignment_precedence():
    names = [
        "DECK/a.jpg",
        "deck/G1_1.JPG",
        "deck/G1_2.jpg",
        "deck/column_p2/b.jpg",
        "12/c.jpg",
        "2026/12/d.jpg",
        "e.jpg",
    ]
    elements = [DECK, replace(GIRDER, patterns=("g1_*",)), COLUMN]
    assigned = assign_images(names, elements, [Assignment("deck\\G1_2", COLUMN.id)])
    assert [assigned.get(name) for name in names] == [DECK.id, GIRDER.id, COLUMN.id, COLUMN.id, DECK.id, None, None]


@pytest.mark.parametrize(("number", "directory"), [("12.0", "12"), ("12,00", "012"), ("12", "12.0"), ("012", "12")])
def test_integer_matches_however_a_spreadsheet_saved_it(tmp_path, number, directory):
    (path := tmp_path / "elements.csv").write_text(f"{HEADING}{number};Deck;RC;5;m2\n120;Slab;RC;5;m2;7.0\n")
    elements, names = read_elements(path), [f"{directory}/a.jpg", "007/b.jpg", "0042.jpg"]
    assert int(elements[0].number) == 12
    path.write_text("image;element\n42;120.0\n")
    assigned = assign_images(names, elements, read_assignments(path, elements, names))
    assert [assigned[name] for name in names] == [elements[0].id, "120 Slab", "120 Slab"]


def test_decimal_element_numbers_stay_distinct(tmp_path):
    numbers = ["1.0", "1.1", "1.10", "1.01"]
    (path := tmp_path / "elements.csv").write_text(HEADING + "".join(f"{number};Pier;RC;5;m\n" for number in numbers))
    assigned = assign_images([f"{number}/a.jpg" for number in numbers], read_elements(path))
    assert list(assigned.values()) == [f"{number} Pier" for number in numbers]


def test_only_a_narrower_pattern_overrides_another():
    elements = [replace(DECK, patterns=("a*",)), replace(GIRDER, patterns=("*b.jpg",))]
    assert assign_images(["a.jpg", "ab.jpg"], elements) == {"a.jpg": DECK.id, "ab.jpg": GIRDER.id}
    with pytest.raises(CodebrimError, match=r"ab\.jpg: matches the elements"):
        assign_images(["a.jpg", "aa.jpg", "ab.jpg", "b.jpg"], elements)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("x/a.jpg,Pier", "element 'Pier' is not in the element table"),
        ("x/a.jpg,205", "element '205' is ambiguous"),
        ("c.jpg,Deck", "image 'c.jpg' is not in the survey"),
        ("a.jpg,Deck", "image 'a.jpg' is ambiguous"),
    ],
)
def test_assignment_table(tmp_path, row, expected):
    elements, names = [DECK, COLUMN, replace(COLUMN, name="Column P3")], ["x/a.jpg", "y/a.jpg", "b.jpg"]
    (path := tmp_path / "images.csv").write_text("Photo,Element\nB.JPG,column p3\n")
    assert assign_images(names, elements, read_assignments(path, elements, names)) == {"b.jpg": "205 Column P3"}
    path.write_text(f"Photo,Element\n{row}\n")
    with pytest.raises(CodebrimError, match=f"row 2: {expected}"):
        read_assignments(path, elements, names)
