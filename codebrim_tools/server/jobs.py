"""The work that locks the survey's directory: derived files, merge proposals and the condition report."""

import threading
from pathlib import Path
from typing import Any

from codebrim_tools.commands.assess import merge_findings
from codebrim_tools.commands.condition_report import write_condition_report
from codebrim_tools.commands.survey_outputs import ReviewResult, publish_review, publish_tables
from codebrim_tools.report.condition_report import Change, ChangeSide, Comparison, ConditionReport
from codebrim_tools.report.match_decisions import apply_match_decisions
from codebrim_tools.report.sizes import format_size
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.opening import connect_store, open_store
from codebrim_tools.survey.overlaps import OpenSurvey, register_within_survey
from codebrim_tools.survey.quantities import Assessment
from codebrim_tools.survey.reading import read_survey
from codebrim_tools.survey.regions import RegionReader
from codebrim_tools.survey.report_settings import read_report_settings
from codebrim_tools.survey.shapes import store_shape_masks
from codebrim_tools.survey.units import UnitSystem
from codebrim_tools.system.errors import CodebrimError

_PUBLISHED_REVISION = "published_revision"  # a setting: the revision that the tables show


def _describe_assessment(assessment: Assessment, units: UnitSystem) -> dict[str, Any]:
    """Quantities are in the unit of their element."""
    elements = [
        {
            "id": entry.element.id,
            "quantities": [*entry.quantities, entry.undetermined_quantity],
            "imageCount": entry.image_count,
            "remarks": entry.remarks,
        }
        for entry in assessment.elements
    ]
    defects = [
        {
            "number": entry.defect.number,
            "labels": entry.defect.labels,
            "element": entry.element and entry.element.id,
            "size": format_size(entry.defect.size, units),
            "suggestedState": entry.suggestion.state,
            "inspectorState": entry.defect.inspector_state,
            "quantity": entry.quantity,
            "inspectorQuantity": entry.defect.inspector_quantity,
            "countedQuantity": entry.counted_quantity,
        }
        for entry in assessment.defects
    ]
    return {"elements": elements, "defects": defects}


def _describe_change(change: Change, units: UnitSystem, previous_digests: dict[str, str]) -> dict[str, Any]:
    def describe_side(side: ChangeSide | None) -> dict[str, Any] | None:
        if not side:
            return None
        image = {"name": side.image.name, "size": side.image.size}
        size = side.size and format_size(side.size, units)
        return {"image": image, "number": side.number, "xyxy": list(map(float, side.view.xyxy)), "size": size}

    if previous := describe_side(change.previous):
        previous["image"] |= {"digest": previous_digests.get(previous["image"]["name"]), "isPrevious": True}
    fields = {"status": change.status, "labels": change.labels, "remark": change.remark}
    return fields | {"previous": previous, "current": describe_side(change.current)}


class SurveyJobs:
    """Thread-safe: it runs one job at a time."""

    def __init__(self, reader: RegionReader, previous: Path | None) -> None:
        self._directory, self._reader, self._previous = reader.directory, reader, previous
        self._lock = threading.Lock()
        self._comparison: Comparison | None = None
        with connect_store(self._directory) as store:
            store.set_setting(_PUBLISHED_REVISION, store.get_setting(_PUBLISHED_REVISION, store.get_revision()))

    def update_tables(self) -> None:
        """Rewrite the top-level files if they lack a decision, also one that was saved before a kill."""
        with connect_store(self._directory) as store:
            if (revision := store.get_revision()) == store.get_setting(_PUBLISHED_REVISION):
                return
        with self._lock, open_store(self._directory) as store:
            store_shape_masks(store, self._reader)
            publish_tables(GeneratedFiles(store))
            store.set_setting(_PUBLISHED_REVISION, revision)

    def publish_all(self) -> ReviewResult:
        with self._lock, open_store(self._directory) as store:
            revision = store.get_revision()
            store_shape_masks(store, self._reader)
            result = publish_review(store)
            store.set_setting(_PUBLISHED_REVISION, revision)
            return result

    def propose_merges(self) -> None:
        with self._lock:
            merge_findings(self._directory)

    def _write_report(self, **options: Any) -> ConditionReport:
        with self._lock:
            # The report is one transaction, during which decisions wait. So the images are registered before it.
            with open_store(self._directory) as store:
                store_shape_masks(store, self._reader)
                register_within_survey(OpenSurvey(GeneratedFiles(store), read_survey(store)))
            return write_condition_report(self._directory, **options)

    def assess_conditions(self) -> dict[str, Any]:
        report = self._write_report()
        return _describe_assessment(report.assessment, report.units)

    def export_report(self, kind: str) -> Path:
        """`kind` is pdf or xlsx."""
        path = self._directory / f"condition-report.{kind}"
        self._write_report(previous=self._previous, **{kind: path})
        return path

    def compare_with_previous(self, use_cache: bool) -> dict[str, Any]:
        """With `use_cache`, only the inspector's match decisions are applied again."""
        if self._previous and not (use_cache and self._comparison):
            self._comparison = self._write_report(previous=self._previous).comparison
        if not (self._previous and (comparison := self._comparison)):
            raise CodebrimError("there is no previous survey; start `codebrim review` with --previous DIR")
        with connect_store(self._directory) as store, connect_store(self._previous) as previous_store:
            previous_id, units = previous_store.get_setting("id"), read_report_settings(store).units
            comparison = apply_match_decisions(comparison, store.read_review().matches.values(), previous_id)
            digests = {image.name: image.digest for image in previous_store.read_record().photos}
        changes = [_describe_change(change, units, digests) for change in comparison.changes]
        return {"previousId": previous_id, "previousName": comparison.previous_name, "changes": changes}
