"""A served survey: what the front end reads, and the decisions that it saves. Each call has its own connection."""

import getpass
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from codebrim_tools.report import review_data
from codebrim_tools.survey.conditions import read_limits
from codebrim_tools.survey.edits import validate_review
from codebrim_tools.survey.opening import connect_store
from codebrim_tools.survey.reading import read_survey
from codebrim_tools.survey.records import ImageResult, Review, StoredMask, SurveyRecord
from codebrim_tools.survey.regions import RegionReader
from codebrim_tools.survey.report_settings import read_report_settings
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.shapes import store_shape_masks
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.errors import CodebrimError

T = TypeVar("T")


class _ImageStore(SurveyStore):
    """The part of a store that concerns one image. Its caches are in memory, and leave the stored ones intact."""

    def __init__(self, store: SurveyStore, digest: str, caches: dict[tuple[str, str], Any]) -> None:
        super().__init__(store.directory, store.connection)
        self._digest, self._caches = digest, caches
        self._record, self._review = store.read_record([digest]), store.read_review([digest])

    def read_record(self, digests: Collection[str] | None = None) -> SurveyRecord:
        return self._record

    def read_review(self, digests: Collection[str] | None = None) -> Review:
        return self._review

    def read_masks(self, mask_ids: Collection[str] | None = None) -> dict[str, StoredMask]:
        ids = [finding.box.mask or "" for image in self._record.photos for finding in image.findings if finding.box]
        return super().read_masks(ids + [decision.shape_mask_id for decision in self._review.decisions.values()])

    def read_cache(self, kind: str, value_type: type[T]) -> dict[str, T]:
        return dict(self._caches.get((kind, self._digest), {}))

    def replace_cache(self, kind: str, values: Mapping[str, object]) -> None:
        self._caches[kind, self._digest] = values


def read_unmeasured_survey(store: SurveyStore, digests: Collection[str] | None = None) -> Survey:
    proposals = store.get_setting("merge_proposals", []) if digests is None else []
    return Survey(store.read_record(digests), store.read_review(digests), merge_proposals=proposals)


class ReviewSession:
    """Thread-safe. It holds no lock on the directory, so other commands can change the survey meanwhile."""

    def __init__(self, directory: Path, author: str | None = None) -> None:
        self.directory, self.reader, self._author = directory, RegionReader(directory), author
        self._default_limits = read_limits()
        self._image_elements: dict[str, str] = {}
        self._caches: dict[tuple[str, str], Any] = {}

    def get_author(self, store: SurveyStore) -> str:
        return self._author or store.read_review(()).heading.inspector or getpass.getuser()

    def find_image(self, digest: str) -> ImageResult | None:
        with connect_store(self.directory) as store:
            return next((image.result for image in store.list_images([digest]) if not image.is_removed), None)

    def read_index(self) -> dict[str, Any]:
        with connect_store(self.directory) as store:
            # The cursor is read first, so that a concurrent change is sent again rather than missed.
            cursor = {"revision": store.get_revision(), "layout": store.compute_layout_digest()}
            settings = read_report_settings(store)
            index = review_data.build_index(read_unmeasured_survey(store), settings.units)
            self._image_elements = dict(index["imageElements"])
            return index | cursor | {"author": self.get_author(store), "firm": settings.firm}

    def read_changes(self, revision: int) -> dict[str, Any]:
        """The entries and images that have changed since `revision`. With another `layout`, the index is outdated."""
        with connect_store(self.directory) as store:
            changes: dict[str, Any] = {"revision": store.get_revision(), "layout": store.compute_layout_digest()}
            if changes["revision"] != revision:
                survey = read_unmeasured_survey(store, store.list_changed_digests(revision))
                changes |= {"review": survey.review, "images": review_data.describe_images(survey)}
                changes["author"] = self.get_author(store)
            return changes

    def read_details(self, digest: str) -> dict[int, dict[str, Any]]:
        with connect_store(self.directory) as store:
            store_shape_masks(store, self.reader, [digest])
            survey, settings = read_survey(_ImageStore(store, digest, self._caches)), read_report_settings(store)
        options = self._image_elements, settings.units, settings.limits or self._default_limits
        entries = (review_data.describe_findings(survey, image, *options) for image in survey.record.photos)
        return {number: details for entry in entries for number, details in entry.items()}

    def apply_review(self, review: Review) -> None:
        """Returns once the entries are on disk. Applying them again changes nothing."""
        with connect_store(self.directory) as store:
            if review.survey != store.get_setting("id"):
                raise CodebrimError("these decisions belong to another survey; open that one")
            images = store.list_images({decision.digest for decision in review.decisions.values()})
            validate_review(review, {image.result.digest: image.result.size for image in images})
            store.apply_review(review)
