"""The survey's database. It assigns each finding number once; every other file of a survey is derived from it."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from codebrim_tools.storage.files import compute_digest, decode_json
from codebrim_tools.survey import records
from codebrim_tools.survey.field_versions import merge_decisions, merge_headings
from codebrim_tools.survey.matching import UNNUMBERED, group_decisions, match_findings
from codebrim_tools.survey.records import (
    Failure,
    ImageResult,
    ModelCard,
    Review,
    StoredFinding,
    StoredMask,
    SurveyRecord,
)

DATABASE = "survey.sqlite"
T = TypeVar("T")
_DIGEST_COLUMN = "json_extract(content, '$.digest')"  # of a decision, as it is indexed


class SurveyImage(NamedTuple):
    id: int | None  # None until it is saved
    result: ImageResult
    is_removed: bool = False


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _build_filter(column: str, values: Collection[str] | None) -> tuple[str, list[str]]:
    """An SQL condition that `column` is one of `values`, and its parameters. None selects every row."""
    return ("1", []) if values is None else (f"{column} IN (SELECT value FROM json_each(?))", [_encode(list(values))])


class SurveyStore:
    """Obtain one from `survey.opening.open_store`, and use it in one thread."""

    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self.directory, self.connection = directory, connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all of the block's changes or none. A nested block joins the outer transaction."""
        if self.connection.in_transaction:
            yield
            return
        self.connection.execute("BEGIN IMMEDIATE")
        with self.connection:
            yield

    def get_setting(self, name: str, default: Any = None) -> Any:
        row = self.connection.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return decode_json(row[0]) if row else default

    def set_setting(self, name: str, value: object) -> None:
        self.connection.execute("REPLACE INTO settings VALUES (?, ?)", (name, _encode(value)))

    def get_attachment(self, name: str) -> bytes | None:
        row = self.connection.execute("SELECT content FROM attachments WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set_attachment(self, name: str, content: bytes | None) -> None:
        self.connection.execute("DELETE FROM attachments WHERE name = ?", (name,))
        if content is not None:
            self.connection.execute("INSERT INTO attachments VALUES (?, ?)", (name, content))

    def read_cache(self, kind: str, value_type: type[T]) -> dict[str, T]:
        rows = self.connection.execute("SELECT key, value FROM derived_values WHERE kind = ?", (kind,))
        return {key: msgspec.msgpack.decode(value, type=value_type) for key, value in rows}

    def replace_cache(self, kind: str, values: Mapping[str, object]) -> None:
        rows = [(kind, key, msgspec.msgpack.encode(value)) for key, value in values.items()]
        with self.transaction():
            self.connection.execute("DELETE FROM derived_values WHERE kind = ?", (kind,))
            self.connection.executemany("INSERT INTO derived_values VALUES (?, ?, ?)", rows)

    def add_classes(self, names: Iterable[str]) -> None:
        """The class list only grows, so the class indices in exported label files stay valid."""
        self.set_setting("classes", list(dict.fromkeys([*self.get_setting("classes", []), *names])))

    def save_model(self, card: ModelCard, model_id: str | None = None) -> str:
        """Store `card` as the survey's latest model, and return its id."""
        model_id = model_id or compute_digest(msgspec.json.encode(card))[:12]
        self.connection.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", (model_id, _encode(card)))
        self.set_setting("model_id", model_id)
        self.add_classes(card.classes)
        return model_id

    def cache_result(self, result: ImageResult) -> None:
        self.connection.execute("REPLACE INTO result_cache VALUES (?, ?)", (result.key, _encode(result)))

    def list_cached_results(self) -> list[ImageResult]:
        rows = self.connection.execute("SELECT result FROM result_cache")
        return [decode_json(result, ImageResult) for (result,) in rows]

    def prune_cache(self) -> None:
        """Delete the cached results that are not the current result of an image, and unreferenced detected masks."""
        current_keys = "SELECT json_extract(result, '$.key') FROM images WHERE NOT is_removed"
        self.connection.execute(f"DELETE FROM result_cache WHERE key NOT IN ({current_keys})")
        mask_ids = "SELECT json_extract(box, '$.mask') AS mask_id FROM findings WHERE mask_id IS NOT NULL"
        query = f"DELETE FROM masks WHERE id NOT IN ({mask_ids}) AND id NOT LIKE ?"
        self.connection.execute(query, (f"{records.SHAPE_MASK_PREFIX}%",))

    def save_masks(self, masks: Mapping[str, StoredMask]) -> None:
        rows = [(mask_id, msgspec.msgpack.encode(mask)) for mask_id, mask in masks.items()]
        self.connection.executemany("INSERT OR IGNORE INTO masks VALUES (?, ?)", rows)

    def read_masks(self, mask_ids: Collection[str] | None = None) -> dict[str, StoredMask]:
        condition, parameters = _build_filter("id", mask_ids)
        rows = self.connection.execute(f"SELECT id, mask FROM masks WHERE {condition}", parameters)
        return {mask_id: msgspec.msgpack.decode(mask, type=StoredMask) for mask_id, mask in rows}

    def list_images(self, digests: Collection[str] | None = None) -> list[SurveyImage]:
        """In order of addition, including removed images. `result.findings` is left empty."""
        images, (condition, parameters) = [], _build_filter("digest", digests)
        query = f"SELECT id, result, model_id, mm_per_pixel, is_removed FROM images WHERE {condition} ORDER BY id"
        for image_id, content, model_id, scale, is_removed in self.connection.execute(query, parameters):
            result = replace(decode_json(content, ImageResult), model_id=model_id, mm_per_pixel=scale)
            images.append(SurveyImage(image_id, result, bool(is_removed)))
        return images

    def list_findings(self, image_id: int | None) -> list[StoredFinding]:
        query = "SELECT number, key, box, is_superseded FROM findings WHERE image_id = ? ORDER BY number"
        return [
            StoredFinding(number, key, decode_json(box, records.DetectedBox | None), bool(is_superseded))
            for number, key, box, is_superseded in self.connection.execute(query, (image_id,))
        ]

    def save_images(self, images: Sequence[SurveyImage]) -> None:
        """Insert or update `images`, and number their new findings."""
        with self.transaction():
            self._update_findings([image._replace(id=self._write_image(image)) for image in images])

    def _write_image(self, image: SurveyImage) -> int | None:
        result = image.result
        content = _encode(replace(result, findings=[], model_id=None, mm_per_pixel=None))
        row = image.id, result.name, result.digest, result.model_id, result.mm_per_pixel, image.is_removed, content
        return self.connection.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?, ?)", row).lastrowid

    def _update_findings(self, images: Sequence[SurveyImage]) -> None:
        """New numbers go to listed boxes first, then to boxes that the verifier dropped, then to drawn ones."""
        decisions = group_decisions(self.read_review({image.result.digest for image in images}))
        findings = []
        for image_id, result, _ in images:
            stored = self.list_findings(image_id) or result.findings
            findings += [(image_id, finding) for finding in match_findings(result, stored, decisions[result.digest])]
        last_number = self.get_setting("last_finding_number", 0)
        for image_id, finding in sorted(findings, key=lambda pair: pair[1].box.dropped if pair[1].box else 2):
            last_number += finding.number == UNNUMBERED
            row = finding.number or last_number, image_id, finding.key, _encode(finding.box), finding.superseded
            self.connection.execute("REPLACE INTO findings VALUES (?, ?, ?, ?, ?)", row)
        self.set_setting("last_finding_number", last_number)

    def list_failures(self) -> list[Failure]:
        rows = self.connection.execute("SELECT failure FROM failures ORDER BY name")
        return [decode_json(failure, Failure) for (failure,) in rows]

    def replace_failures(self, failures: Iterable[Failure]) -> None:
        rows = [(failure.name, _encode(failure)) for failure in failures]
        with self.transaction():
            self.connection.execute("DELETE FROM failures")
            self.connection.executemany("REPLACE INTO failures VALUES (?, ?)", rows)

    def apply_review(self, review: Review) -> None:
        """Append the entries of `review`, and number the findings that it adds. Applying it again changes nothing.

        An entry without an author gets the inspector of `review.heading`.
        """
        author = review.heading.inspector
        rows = [("heading", "", author, review.heading.time, _encode(review.heading))]
        groups: dict[str, Mapping[str, Any]] = {"decision": review.decisions, "checked": review.checked}
        groups |= {"scale": review.scales, "merge": review.merges, "match": review.matches}
        groups["elements"] = {"": review.element_table} if review.element_table.time else {}
        for kind, entries in groups.items():
            for key, entry in entries.items():
                rows.append((kind, key, entry.author or author, entry.time, _encode(replace(entry, author=""))))
        with self.transaction():
            self.connection.executemany("INSERT OR IGNORE INTO review_entries VALUES (NULL, ?, ?, ?, ?, ?)", rows)
            self.add_classes(label for decision in review.decisions.values() for label in decision.labels)
            digests = {decision.digest for decision in review.decisions.values()}
            self._update_findings(self.list_images(digests))

    def get_revision(self) -> int:
        """Increases with each new review entry."""
        return int(self.connection.execute("SELECT max(id) FROM review_entries").fetchone()[0] or 0)

    def list_changed_digests(self, revision: int) -> list[str]:
        """The images whose decisions, check or scale have changed since `revision`."""
        query = f"""SELECT DISTINCT coalesce({_DIGEST_COLUMN}, key) FROM review_entries NOT INDEXED
            WHERE id > ? AND kind IN ('decision', 'checked', 'scale')"""
        return [digest for (digest,) in self.connection.execute(query, (revision,))]

    def compute_layout_digest(self) -> str:
        """Changes with the images, models, classes, merges, elements and report settings."""
        queries = (
            "SELECT total(id), total(is_removed), total(length(result)), total(mm_per_pixel) FROM images",
            "SELECT count(*) FROM failures",
            "SELECT max(id) FROM review_entries WHERE kind IN ('merge', 'elements')",
            "SELECT value FROM settings WHERE name IN ('model_id', 'classes', 'merge_proposals', 'report')",
        )
        return compute_digest(repr([self.connection.execute(query).fetchall() for query in queries]).encode())[:16]

    def get_latest_entry_time(self) -> float:
        return float(self.connection.execute("SELECT max(time) FROM review_entries").fetchone()[0] or 0)

    def _read_entries(self, kind: str, entry_type: type[T], digests: Collection[str] | None) -> dict[str, list[T]]:
        """The entries of each key, sorted by time. The keys are in the order in which they first occurred."""
        entries: dict[str, list[Any]] = defaultdict(list)
        condition, parameters = _build_filter(_DIGEST_COLUMN if kind == "decision" else "key", digests)
        query = f"SELECT key, author, content FROM review_entries WHERE kind = ? AND {condition} ORDER BY id"
        for key, author, content in self.connection.execute(query, (kind, *parameters)):
            entry = decode_json(content, entry_type)
            entries[key].append(entry if kind == "heading" else replace(entry, author=author))
        return {key: sorted(history, key=attrgetter("time")) for key, history in entries.items()}

    def _read_latest_entries(self, kind: str, entry_type: type[T], digests: Collection[str] | None) -> dict[str, T]:
        return {key: history[-1] for key, history in self._read_entries(kind, entry_type, digests).items()}

    def read_review(self, digests: Collection[str] | None = None) -> Review:
        """The content of review.json; with `digests`, only the heading, the elements and those images' entries."""
        decisions = self._read_entries("decision", records.Decision, digests)
        element_tables = self._read_latest_entries("elements", records.ElementTable, None)
        return Review(
            survey=self.get_setting("id"),
            heading=merge_headings(self._read_entries("heading", records.Heading, None).get("", [])),
            decisions={key: merge_decisions(history) for key, history in decisions.items()},
            checked=self._read_latest_entries("checked", records.ImageCheck, digests),
            scales=self._read_latest_entries("scale", records.ScaleDecision, digests),
            merges=self._read_latest_entries("merge", records.MergeDecision, digests),
            matches=self._read_latest_entries("match", records.MatchDecision, digests),
            element_table=element_tables.get("", records.ElementTable()),
        )

    def read_record(self, digests: Collection[str] | None = None) -> SurveyRecord:
        """The content of detect.json: every image that is not removed, or those of `digests`, with its findings."""
        images = [
            replace(result, findings=self.list_findings(image_id))
            for image_id, result, is_removed in self.list_images(digests)
            if not is_removed
        ]
        rows = self.connection.execute("SELECT id, card FROM models")
        cards = {model_id: decode_json(card, ModelCard) for model_id, card in rows}
        scales, failures = {image.mm_per_pixel for image in images}, self.list_failures()
        return SurveyRecord(
            id=self.get_setting("id"),
            model=cards[self.get_setting("model_id")],
            csv_only=self.get_setting("csv_only"),
            mm_per_pixel=scales.pop() if len(scales) == 1 else None,
            photos=images,
            unreadable=[str(failure) for failure in failures],
            failures=failures,
            models={image.model_id: cards[image.model_id] for image in images if image.model_id},
            classes=tuple(self.get_setting("classes")),
            last_finding_number=self.get_setting("last_finding_number", 0),
        )
