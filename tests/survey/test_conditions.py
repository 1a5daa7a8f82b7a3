from dataclasses import replace

import numpy as np
import pytest
from condition_examples import COLUMN, DECK, GIRDER, SCALE, make_crack, make_patch
from msgspec import structs

from codebrim_tools.survey.conditions import DEFAULT_LIMITS_PATH, read_limits, suggest_state
from codebrim_tools.survey.defects import DefectSize, DefectView
from codebrim_tools.survey.quantities import assess_conditions
from codebrim_tools.system.errors import CodebrimError

LIMITS = read_limits()
LINE = (0, 500, 500, 500)  # 1 m long


def assess_element(element, defects):
    [condition] = assess_conditions([element], defects, {"deck.jpg": element.id, "b.jpg": element.id}, LIMITS).elements
    assert sum(condition.quantities) + condition.undetermined_quantity == pytest.approx(element.total_quantity)
    return condition


@pytest.mark.parametrize(
    ("material", "width", "expected"),
    [
        *(("RC", width, state) for width, state in ((0.3, 1), (0.3048, 2), (1.27, 2), (1.28, 3))),
        *(("Prestressed Concrete", width, state) for width, state in ((0.1, 1), (0.2, 2), (0.23, 3))),
        ("steel", 2, None),
        (None, 2, None),
    ],
)
def test_crack_states(material, width, expected):
    assert suggest_state(make_crack(1, LINE, width), material, LIMITS).state == expected


def test_uncertainty_that_includes_a_limit():
    assert suggest_state(make_crack(1, LINE, 0.28, uncertainty=0.05), "RC", LIMITS).possible_states == (1, 2)
    assert suggest_state(make_crack(1, LINE, 0.5, uncertainty=0.05), "RC", LIMITS).possible_states is None


def test_pixels_give_no_state_from_size():
    crack = replace(make_crack(1, LINE, 9), size=DefectSize(unit="px", length=500, width=9))
    spall = make_patch(2, (0, 0, 900, 900), homography=None)
    assert [suggest_state(defect, "RC", LIMITS).state for defect in (crack, spall)] == [None, 2]
    condition = assess_element(DECK, [crack, spall])
    assert (condition.quantities, condition.undetermined_quantity) == ((0, 0, 0, 0), 20)


def test_replaced_limits(tmp_path):
    path, text = tmp_path / "limits.toml", DEFAULT_LIMITS_PATH.read_text()
    path.write_text(text.replace("= 1.27", "= 0.4"))
    assert suggest_state(make_crack(1, LINE, 0.5), "RC", read_limits(path)).state == 3
    for old, new in (("= 1.27", "= 0.1"), ("= 1.27", "= 1,27"), ("min_state", "minstate"), ('measure = "width"', "")):
        path.write_text(text.replace(old, new))
        with pytest.raises(CodebrimError, match=r"limits\.toml"):
            read_limits(path)


def test_overlap_counts_once_at_the_worst_state():
    stain = make_patch(1, (250, 100, 600, 300), "CorrosionStain")  # 0.7 x 0.4 m, of which 0.2 x 0.4 m is spalled
    spall = make_patch(2, (100, 100, 350, 300))  # 0.5 x 0.4 m
    condition = assess_element(DECK, [stain, spall, make_crack(3, LINE, 0.5)])
    assert condition.quantities == pytest.approx((20 - 0.7048, 0.2 + 0.3048, 0.2, 0))


def test_merged_defect_counts_once_and_overlaps_in_each_image():
    spall = make_patch(1, (0, 0, 500, 500))
    spall = replace(spall, views=[*spall.views, DefectView("b.jpg", (250, 0, 750, 500), homography=SCALE)])
    stain = make_patch(2, (500, 0, 1000, 500), "Efflorescence", "b.jpg")
    assert assess_element(DECK, [spall, stain]).quantities == pytest.approx((18.5, 0.5, 1, 0))


def test_quantities_equal_a_raster_of_the_worst_state():
    rng, raster, defects = np.random.default_rng(0), np.ones((500, 500), int), []
    for number in range(30):
        (x, y), (width, height) = rng.integers(0, 400, 2), rng.integers(10, 100, 2)
        state = int(rng.integers(1, 5))
        defects.append(make_patch(number, (x, y, x + width, y + height), inspector_state=state))
        raster[y : y + height, x : x + width] = raster[y : y + height, x : x + width].clip(state)
    expected = [(raster == state).sum() * 4e-6 for state in (2, 3, 4)]
    assert assess_element(DECK, defects).quantities[1:] == pytest.approx(expected)


def test_length_is_the_span_along_the_element():
    defects = [
        make_patch(1, (0, 0, 500, 100)),
        make_patch(2, (250, 300, 750, 400), "Efflorescence"),
        make_crack(3, (900, 0, 900, 700), 0.15),
    ]
    assert assess_element(GIRDER, defects).quantities[1:] == pytest.approx((0.5 + 0.3048, 1, 0))
    vertical = structs.replace(GIRDER, axis="vertical", unit="ft")
    assert assess_element(vertical, defects[2:]).quantities[1] == pytest.approx(1400 / 304.8)


def test_elements_counted_by_each():
    defects = [make_patch(1, (0, 0, 10, 10), homography=None), make_patch(2, (0, 0, 500, 500), image="b.jpg")]
    assert assess_element(COLUMN, defects).quantities == (0, 0, 1, 0)
    condition = assess_element(structs.replace(COLUMN, total_quantity=4), defects)
    assert (condition.quantities, condition.undetermined_quantity) == ((2, 0, 1, 0), 1)


def test_the_inspector_overrides_suggestions():
    spall = make_patch(1, (0, 0, 500, 500))
    overridden = replace(spall, number=2, inspector_state=2, inspector_quantity=3)
    assert assess_element(DECK, [spall, overridden]).quantities == pytest.approx((16, 3, 1, 0))
    assert assess_element(structs.replace(DECK, inspector_quantities=(5, 5, 5, 5)), [spall]).quantities == (5, 5, 5, 5)


def test_the_inspectors_quantity_is_not_displaced_by_a_suggestion():
    defects = [make_patch(1, (0, 0, 500, 500)), make_patch(2, (0, 0, 9, 9), inspector_quantity=19.5)]
    assert assess_element(DECK, defects).quantities == pytest.approx((0, 19.5, 0.5, 0))


def test_quantities_do_not_exceed_the_total():
    condition = assess_element(DECK, [make_patch(1, (0, 0, 5000, 5000))])
    assert condition.quantities == (0, 0, 20, 0)
    assert "exceed" in condition.remarks[0]


def test_an_element_without_images_is_not_in_state_1():
    [condition] = assess_conditions([DECK], [], {}, LIMITS).elements
    assert (condition.quantities, condition.undetermined_quantity) == ((0, 0, 0, 0), 20)
