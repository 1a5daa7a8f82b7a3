"""An inspector's decisions, one method each. Every one is appended to the store with its author and time."""

import dataclasses
import math
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import msgspec
from msgspec.structs import replace

from codebrim_tools.measurement.scale import Scale
from codebrim_tools.survey.defect_register import assign_survey_images, find_group_element
from codebrim_tools.survey.edits import validate_decision
from codebrim_tools.survey.elements import Assignment, Element, find_element
from codebrim_tools.survey.field_versions import stamp_changes
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.merges import group_findings
from codebrim_tools.survey.parts import build_parts, list_parts
from codebrim_tools.survey.records import (
    Decision,
    ElementTable,
    ImageResult,
    Line,
    MatchDecision,
    MergeDecision,
    Review,
    ScaleDecision,
)
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.errors import CodebrimError


class SurveyEditor:
    """`author` defaults to the inspector of the heading. The caller then publishes the derived files."""

    def __init__(self, store: SurveyStore, author: str | None = None) -> None:
        self.store, self.author = store, author or store.read_review(()).heading.inspector

    def _read_survey(self) -> Survey:
        proposals = self.store.get_setting("merge_proposals", [])
        return Survey(self.store.read_record(), self.store.read_review(), merge_proposals=proposals)

    def _make_signature(self) -> dict[str, Any]:
        """The time is later than that of every stored entry, even if this machine's clock is behind."""
        return {"time": max(time.time(), self.store.get_latest_entry_time() + 0.001), "author": self.author}

    def _append_entries(self, **entries: Any) -> None:
        self.store.apply_review(Review(survey=self.store.get_setting("id"), **entries))

    def _get_finding(self, survey: Survey, number: int) -> tuple[ImageResult, ReviewItem]:
        if number not in survey.items_by_number:
            raise CodebrimError(f"{self.store.directory}: has no finding {number}; use a number from findings.csv")
        return survey.items_by_number[number]

    def _get_group(self, survey: Survey, number: int) -> frozenset[int]:
        _, item = self._get_finding(survey, number)
        if not item.listed:
            raise CodebrimError(f"finding {number} is {item.status}; accept it first")
        return survey.groups[number]

    def set_scales(self, scales: Mapping[str, Scale | None]) -> None:
        """By image digest. None leaves an image without a scale, whatever its metadata says."""
        signature = self._make_signature()
        self._append_entries(scales={digest: ScaleDecision(scale, **signature) for digest, scale in scales.items()})

    def set_elements(self, elements: Sequence[Element], assignments: Sequence[Assignment]) -> None:
        self._append_entries(element_table=ElementTable(list(elements), list(assignments), **self._make_signature()))

    def update_finding(self, number: int, **changes: Any) -> None:
        """`changes` are fields of `Decision`, such as `status`, `xyxy`, `labels`, `condition` and `note`."""
        survey = self._read_survey()
        image, item = self._get_finding(survey, number)
        if item.status == "split" and (parts := [part for part in list_parts(survey, number) if part.listed]):
            numbers = ", ".join(str(part.number) for part in parts)
            raise CodebrimError(f"finding {number} was cut into {numbers}; use those, or reject them to restore it")
        fields: dict[str, Any] = {"image": image.name, "digest": image.digest, "status": "open", "xyxy": item.xyxy}
        fields |= {"labels": item.labels, "proposed": item.box and (item.box.xyxy, list(item.box.labels))}
        fields |= msgspec.to_builtins(item.decision or {}) | changes | self._make_signature()
        try:
            decision = stamp_changes(msgspec.convert(fields, Decision), changes)
            validate_decision(decision, image.size)
        except (msgspec.ValidationError, CodebrimError) as error:
            raise CodebrimError(f"finding {number}: {error}; correct that value") from error
        self._append_entries(decisions={item.id: decision})

    def set_finding_element(self, number: int, reference: str | None) -> None:
        """`reference` is an element's number, name or id; None restores the element of the finding's image."""
        elements = self.store.read_review().element_table.elements
        if reference and not elements:
            raise CodebrimError(f"{self.store.directory}: has no elements; add them with `codebrim report --elements`")
        self._update_defect(number, element=find_element(reference, elements).id if reference else None)

    def set_finding_state(self, number: int, state: int | None) -> None:
        """None restores the suggestion."""
        self._update_defect(number, condition=state)

    def set_finding_quantity(self, number: int, quantity: float | None) -> None:
        """`quantity` is in the unit of the finding's element, which is stored with it. None restores the suggestion."""
        if quantity is None:
            return self._update_defect(number, quantity=None)
        if not 0 <= quantity < math.inf:
            raise CodebrimError(f"finding {number}: quantity {quantity:g} is impossible; give 0 or more")
        survey = self._read_survey()
        element = find_group_element(survey, self._get_group(survey, number), assign_survey_images(survey))
        if not element:
            raise CodebrimError(f"finding {number} has no element, so a quantity has no unit; give --element too")
        self._update_defect(number, quantity=(quantity, element.unit))

    def _update_defect(self, number: int, **change: Any) -> None:
        """Set one field of a finding, and clear it in the findings that are merged with it."""
        survey, (name,) = self._read_survey(), change
        with self.store.transaction():
            for other in self._get_group(survey, number) - {number}:
                if getattr(survey.items_by_number[other][1].decision, name, None) is not None:
                    self.update_finding(other, **{name: None})
            self.update_finding(number, **change)

    def _append_merges(self, pairs: Collection[tuple[int, int]], is_same_defect: bool) -> None:
        template = MergeDecision((0, 0), is_same_defect, **self._make_signature())
        self._append_entries(merges={f"{a} {b}": replace(template, numbers=(a, b)) for a, b in map(sorted, pairs)})

    def merge_findings(self, numbers: Collection[int]) -> None:
        """Confirm that `numbers`, and the findings that were confirmed for any of them, show one defect."""
        if len(set(numbers)) < 2:
            raise CodebrimError("a merge needs two different findings; give their numbers")
        survey = self._read_survey()
        for number in numbers:
            self._get_group(survey, number)
        groups = group_findings(survey.groups, survey.review.merges.values())
        self._append_merges(list(combinations({other for number in numbers for other in groups[number]}, 2)), True)

    def confirm_proposed_merges(self) -> None:
        groups = set(self._read_survey().groups.values())
        self._append_merges([pair for group in groups for pair in combinations(group, 2)], True)

    def split_findings(self, numbers: Collection[int]) -> None:
        """Make each of `numbers` a defect of its own. The separated findings are never proposed together again."""
        survey, pairs = self._read_survey(), []
        for number in numbers:
            if not (others := self._get_group(survey, number) - {number}):
                raise CodebrimError(f"finding {number} is not merged; to cut it in two, give --x, --y or --points")
            pairs += [(number, other) for other in others]
        self._append_merges(pairs, False)

    def set_matches(self, decisions: Collection[MatchDecision]) -> None:
        """Confirm or correct the comparison with a previous survey."""
        signature = self._make_signature()
        keys = (f"{entry.previous_survey} {entry.previous_number} {entry.number}" for entry in decisions)
        self._append_entries(
            matches={key: replace(entry, **signature) for key, entry in zip(keys, decisions, strict=True)}
        )

    def cut_finding(self, number: int, line: Line) -> None:
        """Replace a finding by its two parts on either side of `line`, with new numbers and as separate defects."""
        survey = dataclasses.replace(self._read_survey(), masks=self.store.read_masks())
        self._get_group(survey, number)
        parts = build_parts(survey, number, line, self._make_signature())
        with self.store.transaction():
            self.update_finding(number, status="split")
            self._append_entries(decisions=parts)
            first, second = (item.number for item in list_parts(self._read_survey(), number) if item.id in parts)
            self._append_merges([(first, second)], False)
