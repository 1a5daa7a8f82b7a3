"""Matching an image's stored findings with the latest detections and with review decisions."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
from msgspec.structs import replace

from codebrim_tools.structures.boxes import compute_iou
from codebrim_tools.survey.records import Corners, Decision, DetectedBox, ImageResult, Line, Review, StoredFinding

_MIN_IOU = 0.5
UNNUMBERED = 0  # the `number` of a finding that the store has not inserted yet


@dataclass(frozen=True)
class ReviewItem:
    """A stored finding together with its latest decision. At least one of `box` and `decision` is set."""

    id: str  # the key of its decision, once it has one
    number: int
    box: DetectedBox | None
    decision: Decision | None
    superseded: bool
    source_decision: Decision | None = None  # on the finding that this one was cut from

    @property
    def status(self) -> str:
        """open, accepted, rejected, split, dropped (by the verifier), or superseded (undecided and not detected)."""
        if not self.decision and self.superseded:
            return "superseded"
        status = self.decision.status if self.decision else "open"
        return "dropped" if status == "open" and self.box and self.box.dropped else status

    @property
    def listed(self) -> bool:
        return self.status in ("open", "accepted")

    @property
    def xyxy(self) -> Corners:
        return cast("Decision | DetectedBox", self.decision or self.box).xyxy

    @property
    def labels(self) -> list[str]:
        return list(cast("Decision | DetectedBox", self.decision or self.box).labels)

    @property
    def shape_decision(self) -> Decision | None:
        """The decision that holds its drawn shape."""
        return next((entry for entry in (self.decision, self.source_decision) if entry and entry.shape), None)

    @property
    def cuts(self) -> list[Line]:
        return self.decision.part.cuts if self.decision and self.decision.part else []


def _build_item(finding: StoredFinding, image: ImageResult, review: Review) -> ReviewItem:
    """A part of a cut finding has the detected box, and so the scores and the mask, of its source, and its shape."""
    decision, box, source_decision = review.decisions.get(finding.key), finding.box, None
    if decision and decision.part:
        source_decision = review.decisions.get(decision.part.source)
        box = next((other.box for other in image.findings if other.key == decision.part.source), None)
    return ReviewItem(finding.key, finding.number, box, decision, finding.superseded, source_decision)


def list_items(images: Iterable[ImageResult], review: Review) -> dict[str, list[ReviewItem]]:
    """The findings of each image, by image name."""
    return {image.name: [_build_item(finding, image, review) for finding in image.findings] for image in images}


def group_decisions(review: Review) -> dict[str, dict[str, Decision]]:
    """Decisions by image digest, then by key."""
    groups: dict[str, dict[str, Decision]] = defaultdict(dict)
    for key, decision in review.decisions.items():
        groups[decision.digest][key] = decision
    return groups


def _compute_decision_iou(box: DetectedBox, decision: Decision) -> float:
    """0 if `box` has a label that the author of `decision` did not see: that label needs a separate decision."""
    proposed_xyxy, proposed_labels = decision.proposed or (decision.xyxy, [])
    if decision.part or not box.labels.keys() <= {*proposed_labels, *decision.labels}:
        return 0
    return float(compute_iou(np.array(box.xyxy), np.array([proposed_xyxy, decision.xyxy])).max())


def _compute_finding_iou(box: DetectedBox, finding: StoredFinding, decision: Decision | None) -> float:
    if decision:
        return _compute_decision_iou(box, decision)
    if not finding.box or not box.labels.keys() & finding.box.labels.keys():
        return 0
    return 1 if box.xyxy == finding.box.xyxy else float(compute_iou(np.array(box.xyxy), np.array(finding.box.xyxy)))


def _match_greedily(candidates: Iterable[tuple[int, float, int, int]]) -> dict[int, int]:
    """A one-to-one mapping from left to right index. Candidates are (priority, IoU, left, right)."""
    matches: dict[int, int] = {}
    matched_right: set[int] = set()
    for _, iou, left, right in sorted(candidates, reverse=True):
        if iou >= _MIN_IOU and left not in matches and right not in matched_right:
            matches[left] = right
            matched_right.add(right)
    return matches


def _match_boxes(
    image: ImageResult, stored: list[StoredFinding], decisions: dict[str, Decision]
) -> list[StoredFinding]:
    """An unchanged box keeps its finding, and a superseded finding without a decision has the lowest priority."""
    unchanged = {
        index: image.boxes.index(finding.box)
        for index, finding in enumerate(stored)
        if finding.box and not finding.superseded and finding.key not in decisions and finding.box in image.boxes
    }
    matches = _match_greedily(
        (
            (finding.box == box and not finding.superseded) * 2 + (finding.key in decisions or not finding.superseded),
            _compute_finding_iou(box, finding, decisions.get(finding.key)),
            index,
            box_index,
        )
        for index, finding in enumerate(stored)
        for box_index, box in enumerate(image.boxes)
        if unchanged.get(index, box_index) == box_index
    )
    findings = [
        replace(finding, box=image.boxes[matches[index]], superseded=False)
        if index in matches
        else replace(finding, box=finding.box and replace(finding.box, crop=None, heatmap=None), superseded=True)
        for index, finding in enumerate(stored)
    ]
    keys, matched = {finding.key for finding in stored}, set(matches.values())
    for box_index, box in enumerate(image.boxes):
        if box_index not in matched:
            key = f"{image.digest} {box.xyxy} {sorted(box.labels)}"
            while key in keys:
                key += "+"
            keys.add(key)
            findings.append(StoredFinding(UNNUMBERED, key, box))
    return findings


def match_findings(
    image: ImageResult, stored: list[StoredFinding], decisions: dict[str, Decision]
) -> list[StoredFinding]:
    """Every finding of `stored`, updated with `image.boxes` and `decisions`, followed by the new findings."""
    findings = _match_boxes(image, stored, decisions)
    keys = {finding.key for finding in findings}
    new_keys = [key for key in decisions if key not in keys]
    matches = _match_greedily(
        (not finding.superseded, _compute_decision_iou(finding.box, decisions[key]), index, key_index)
        for index, finding in enumerate(findings)
        if finding.box and finding.key not in decisions
        for key_index, key in enumerate(new_keys)
    )
    for index, key_index in matches.items():
        findings[index] = replace(findings[index], key=new_keys[key_index])
    unmatched_keys = [key for key_index, key in enumerate(new_keys) if key_index not in matches.values()]
    return findings + [StoredFinding(UNNUMBERED, key, None, superseded=True) for key in unmatched_keys]
