import pytest

from codebrim_tools.survey.conditions import DEFAULT_LIMITS_PATH, read_limits
from codebrim_tools.survey.units import parse_us_length


@pytest.mark.parametrize(
    ("text", "expected_mm"),
    [
        *[("6in", 152.4), ('6"', 152.4), ("6 Inches", 152.4), (".5 in.", 12.7), ("2.5 ft", 762), ("10'", 3048)],
        *[("3ft6in", 1066.8), ("3'-6 1/2\"", 1079.5), ("11/16in", 17.4625), ("1-1/2 in", 38.1), ("1' 1/2in", 317.5)],
        *[(text, None) for text in ("", "6", "in", "ft", "-6in", "1,200 ft", "1/0in", "3ft 6", "1.1/2in", "6 min")],
    ],
)
def test_us_lengths_are_parsed(text, expected_mm):
    assert parse_us_length(text, "mm") == expected_mm


def test_a_distance_is_converted_to_meters():
    assert parse_us_length("20ft", "m") == 6.096


def test_limits_in_us_units(tmp_path):
    text = DEFAULT_LIMITS_PATH.read_text("utf-8").replace("= 304.8", '= "1 ft"').replace("= 0.3048", '= "0.012 in"')
    assert '"1 ft"' in text and '"0.012 in"' in text
    (path := tmp_path / "limits.toml").write_text(text, "utf-8")
    assert read_limits(path) == read_limits()
