"""Merging decisions field by field."""

from msgspec.structs import replace

from codebrim_tools.survey.field_versions import merge_decisions, merge_headings, stamp_changes
from codebrim_tools.survey.records import Decision, Heading

BOX = 0, 0, 9, 9
UNDECIDED = Decision(
    image="a", digest="0", status="open", xyxy=BOX, labels=["Crack"], proposed=(BOX, ["Crack"]), time=0
)


def edit_decision(seen, time, author, **values):
    return stamp_changes(replace(seen, time=time, author=author, **values), values)


def list_conflicts(decision):
    return [(conflict.field, conflict.note, conflict.version.author) for conflict in decision.conflicts]


def test_independent_edits_of_different_fields_add_up():
    first = edit_decision(UNDECIDED, 1, "Ana", note="wet", condition=3)
    merged = merge_decisions([first, edit_decision(UNDECIDED, 2, "Ben", status="accepted", xyxy=(1, 1, 5, 5))])
    assert (merged.note, merged.condition, merged.status, merged.xyxy) == ("wet", 3, "accepted", (1, 1, 5, 5))
    assert merged.conflicts == []


def test_only_an_unseen_different_value_is_a_conflict():
    first = edit_decision(UNDECIDED, 1, "Ana", note="wet")
    assert merge_decisions([first, edit_decision(first, 2, "Ben", note="")]).note == ""
    assert list_conflicts(merge_decisions([first, edit_decision(first, 2, "Ben", note="dry")])) == []
    entries = [first, edit_decision(UNDECIDED, 2, "Ben", note="wet")]
    entries.append(edit_decision(merge_decisions(entries), 3, "Cy", note="damp"))
    assert list_conflicts(merge_decisions(entries)) == []

    entries = [first, edit_decision(UNDECIDED, 2, "Ben", note="dry")]
    merged = merge_decisions(entries)
    assert (merged.note, list_conflicts(merged)) == ("dry", [("note", "wet", "Ana")])
    assert merge_decisions([merged]) == merged  # as after an import of review.json
    assert merge_decisions([*entries, edit_decision(merged, 3, "Ana", condition=2)]).conflicts == merged.conflicts
    assert merge_decisions([*entries, edit_decision(merged, 3, "Ana", note="wet")]).conflicts == []


def test_released_files_erase_no_note_or_state_and_can_undo_their_own_decision():
    first = replace(UNDECIDED, status="accepted", note="wet", condition=3, time=1, author="Ana")
    merged = merge_decisions([first, replace(UNDECIDED, labels=["Spallation"], time=2, author="Ben")])
    assert (merged.status, merged.note, merged.condition, merged.labels) == ("accepted", "wet", 3, ["Spallation"])
    assert merge_decisions([first, replace(first, status="open", time=2)]).status == "open"


def test_exported_decision_that_another_program_has_edited_applies():
    exported = merge_decisions([edit_decision(UNDECIDED, 1, "Ana", status="accepted", note="wet")])
    merged = merge_decisions([exported, replace(exported, status="rejected", note="", time=2, author="Ben")])
    assert (merged.status, merged.note, merged.conflicts) == ("rejected", "", [])


def test_heading_keeps_the_fields_that_an_entry_does_not_set():
    entries = [Heading("Mill Lane", time=1), Heading(date="2027", time=2, changed=("date",))]
    assert merge_headings(entries) == Heading("Mill Lane", "2027", time=2)
