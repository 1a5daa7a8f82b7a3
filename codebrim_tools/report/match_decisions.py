"""Applying an inspector's decisions to the comparison of two surveys."""

from collections.abc import Iterable
from dataclasses import replace

from codebrim_tools.report.condition_report import Change, Comparison
from codebrim_tools.survey.records import MatchDecision


def get_change_numbers(change: Change) -> tuple[int | None, int | None]:
    """The defect's number in the previous and in the current survey."""
    return change.previous.number if change.previous else None, change.current.number if change.current else None


def _separate_sides(change: Change, remark: str) -> list[Change]:
    previous_number, number = get_change_numbers(change)
    if not (previous_number and number):
        return [change]
    return [
        Change("not found again", change.labels, change.previous, None, remark),
        Change("new", change.labels, None, change.current, remark),
    ]


def _apply_decision(changes: list[Change], decision: MatchDecision) -> list[Change]:
    """A decision on a defect that is no longer listed has no effect."""
    numbers, remark = (decision.previous_number, decision.number), f"confirmed by {decision.author or 'the inspector'}"
    pairs = list(map(get_change_numbers, changes))
    if numbers in pairs:
        index = pairs.index(numbers)
        if decision.status == "different":
            replacements = _separate_sides(changes[index], f"separated by {decision.author or 'the inspector'}")
        else:
            replacements = [replace(changes[index], status=decision.status, remark=remark)]
        return [*changes[:index], *replacements, *changes[index + 1 :]]
    earlier = next((change for change, pair in zip(changes, pairs, strict=True) if pair[0] == numbers[0]), None)
    later = next((change for change, pair in zip(changes, pairs, strict=True) if pair[1] == numbers[1]), None)
    if not (all(numbers) and earlier and later) or decision.status == "different":
        return changes
    matched = Change(decision.status, later.labels, earlier.previous, later.current, remark)
    unmatched = [side for side in _separate_sides(later, "") if not get_change_numbers(side)[1]]
    return [matched if change is later else change for change in changes] + unmatched


def apply_match_decisions(comparison: Comparison, decisions: Iterable[MatchDecision], previous_id: str) -> Comparison:
    """`previous_id` is the id of the survey that `comparison` compares with. Applying them again changes nothing."""
    changes = list(comparison.changes)
    for decision in sorted(decisions, key=lambda decision: decision.time):
        if decision.previous_survey == previous_id:
            changes = _apply_decision(changes, decision)
    pairs = list(map(get_change_numbers, changes))
    matched_numbers = {previous_number for previous_number, number in pairs if previous_number and number}
    kept = [change for change, pair in zip(changes, pairs, strict=True) if pair[1] or pair[0] not in matched_numbers]
    return replace(comparison, changes=kept)
