"""An inspector's corrections of the comparison with a previous survey."""

import pytest

from codebrim_tools.report.condition_report import Change, ChangeSide, Comparison
from codebrim_tools.report.match_decisions import apply_match_decisions, get_change_numbers
from codebrim_tools.survey.records import MatchDecision

PROPOSED = [("unchanged", 1, 11), ("new", None, 12), ("not found again", 3, None)]


@pytest.mark.parametrize(
    ("decisions", "expected"),
    [
        ([("grown", 1, 11)], [("grown", 1, 11), *PROPOSED[1:]]),
        ([("different", 1, 11)], [("not found again", 1, None), ("new", None, 11), *PROPOSED[1:]]),
        ([("unchanged", 3, 12)], [PROPOSED[0], ("unchanged", 3, 12)]),
        ([("grown", 3, 11)], [("grown", 3, 11), PROPOSED[1], ("not found again", 1, None)]),
        ([("different", 1, 11), ("grown", 1, 12)], [("new", None, 11), ("grown", 1, 12), PROPOSED[2]]),
        ([("grown", 9, 12), ("different", 3, 12), ("new", None, 99)], PROPOSED),
    ],
)
def test_decisions_replace_the_proposed_matches(decisions, expected):
    changes = [Change(status, ["Crack"], *(ChangeSide(None, None, n) for n in pair)) for status, *pair in PROPOSED]
    entries = [MatchDecision("a", *pair, status, time) for time, (status, *pair) in enumerate(decisions)]
    comparison = Comparison("2026", changes)
    assert apply_match_decisions(comparison, entries, "another survey") == comparison
    for _ in range(2):
        comparison = apply_match_decisions(comparison, entries, "a")
        assert [(change.status, *get_change_numbers(change)) for change in comparison.changes] == expected
