"""Matching stored findings with new detections and with decisions."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from codebrim_tools.survey.matching import UNNUMBERED, ReviewItem, group_decisions, match_findings
from codebrim_tools.survey.records import Decision, DetectedBox, LabelScores, Review, StoredFinding


def make_box(x1=0, x2=100, labels=("Crack",), **fields):
    """All boxes have the same y range, so their IoU is that of their x ranges."""
    return DetectedBox((x1, 0, x2, 10), dict.fromkeys(labels, LabelScores(0.9, 0.9, None)), **fields)


def make_decision(box, status="accepted", proposed_box=None, digest="digest"):
    proposed = proposed_box and (proposed_box.xyxy, list(proposed_box.labels))
    return Decision(
        image="a.jpg", digest=digest, status=status, xyxy=box.xyxy, labels=list(box.labels), proposed=proposed, time=1
    )


def match_boxes(boxes, stored=(), decisions=None):
    return match_findings(SimpleNamespace(digest="digest", boxes=boxes), list(stored), decisions or {})


def list_states(findings):
    return [(finding.number, finding.superseded) for finding in findings]


def test_identical_new_boxes_get_distinct_keys():
    findings = match_boxes([make_box(), make_box()])
    assert list_states(findings) == [(UNNUMBERED, False)] * 2
    assert findings[0].key != findings[1].key


@pytest.mark.parametrize(
    ("box", "is_match"),
    [
        (make_box(0, 50), True),
        (make_box(0, 49), False),
        (make_box(labels=("Crack", "Spallation")), True),
        (make_box(labels=("Spallation",)), False),
    ],
)
def test_match_needs_an_iou_of_one_half_and_a_common_label(box, is_match):
    findings = match_boxes([box], [StoredFinding(7, "key", make_box())])
    assert list_states(findings) == ([(7, False)] if is_match else [(7, True), (UNNUMBERED, False)])
    assert (findings[0].key, findings[-1].box) == ("key", box)


def test_box_without_area_keeps_its_finding():
    stored = [StoredFinding(1, "key", make_box(5, 5))]
    assert match_boxes([make_box(5, 5)], stored) == stored


def test_matching_is_one_to_one_by_descending_iou():
    findings = match_boxes([make_box(0, 60), make_box(0, 90)], [StoredFinding(1, "key", make_box())])
    assert [(finding.number, finding.box.xyxy[2]) for finding in findings] == [(1, 90), (UNNUMBERED, 60)]


def test_superseded_finding_drops_its_pictures_and_can_match_again():
    stored = StoredFinding(1, "key", make_box(crop="crop.jpg", heatmap="heatmap.jpg"))
    superseded = match_boxes([], [stored])
    assert superseded == [StoredFinding(1, "key", make_box(), superseded=True)]
    assert match_boxes([stored.box], superseded) == [stored]


def test_current_finding_has_priority_over_a_superseded_one_with_a_higher_iou():
    stored = [StoredFinding(1, "old", make_box(), superseded=True), StoredFinding(2, "current", make_box(0, 70))]
    assert list_states(match_boxes([make_box()], stored)) == [(1, True), (2, False)]


def test_unchanged_box_is_not_reassigned_to_an_overlapping_decision():
    stored = [StoredFinding(1, "detected", make_box()), StoredFinding(2, "drawn", None, superseded=True)]
    assert match_boxes([make_box()], stored, {"drawn": make_decision(make_box())}) == stored


def test_rejection_does_not_apply_to_a_new_label():
    decisions = {"key": make_decision(make_box(), "rejected", make_box())}
    findings = match_boxes([make_box(labels=("Crack", "Spallation"))], [StoredFinding(1, "key", make_box())], decisions)
    assert list_states(findings) == [(1, True), (UNNUMBERED, False)]
    assert findings[1].key not in decisions


@pytest.mark.parametrize("box", [make_box(0, 90), make_box(200, 290, ("Spallation",))], ids=["proposed", "edited"])
def test_edited_decision_matches_its_proposed_and_its_edited_box(box):
    decisions = {"key": make_decision(make_box(200, 300, ("Spallation",)), proposed_box=make_box())}
    assert match_boxes([box], [StoredFinding(1, "key", make_box())], decisions) == [StoredFinding(1, "key", box)]


def test_decision_with_an_unknown_key_is_matched_by_iou_or_becomes_a_finding():
    stored = StoredFinding(1, "key", make_box())
    decisions = {"disjoint": make_decision(make_box(200, 300)), "overlapping": make_decision(make_box(0, 90))}
    expected = [replace(stored, key="overlapping"), StoredFinding(UNNUMBERED, "disjoint", None, superseded=True)]
    assert match_boxes([make_box()], [stored], decisions) == expected
    assert match_boxes([make_box()], expected, decisions) == expected


@pytest.mark.parametrize(
    ("decision_status", "dropped", "superseded", "expected_status", "is_listed"),
    [
        (None, False, False, "open", True),
        (None, True, False, "dropped", False),
        (None, True, True, "superseded", False),
        ("open", True, False, "dropped", False),
        ("open", False, True, "open", True),
        ("accepted", True, True, "accepted", True),
        ("rejected", False, False, "rejected", False),
    ],
)
def test_item_status(decision_status, dropped, superseded, expected_status, is_listed):
    decision = decision_status and make_decision(make_box(), decision_status)
    item = ReviewItem("key", 1, make_box(dropped=dropped), decision, superseded)
    assert (item.status, item.listed) == (expected_status, is_listed)


def test_decision_overrides_the_detected_box_and_labels():
    item = ReviewItem("key", 1, make_box(), make_decision(make_box(5, 20, ("Spallation",))), False)
    assert (item.xyxy, item.labels) == ((5, 0, 20, 10), ["Spallation"])


def test_decisions_are_grouped_by_image_digest():
    first, second = (make_decision(make_box(), digest=digest) for digest in "ab")
    groups = group_decisions(Review(survey="id", decisions={"1": first, "2": second, "3": first}))
    assert groups == {"a": {"1": first, "3": first}, "b": {"2": second}}
