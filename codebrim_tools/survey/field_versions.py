"""Merging the entries of one finding field by field, with the same result in any order of arrival.

Each version of a field lists the times of the versions that its author had seen. Of the versions that no other
replaces, the latest holds, and any other with a different value is a conflict.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from codebrim_tools.survey.records import Decision, FieldConflict, FieldName, FieldVersion, Heading

# The attributes of `Decision` in each field.
FIELDS: dict[FieldName, tuple[str, ...]] = {
    "status": ("status",),
    "geometry": ("xyxy", "shape"),
    "labels": ("labels",),
    "note": ("note",),
    "condition": ("condition",),
    "quantity": ("quantity",),
    "element": ("element",),
}
_REVERTIBLE_FIELDS = ("status", "geometry", "labels")
_History = dict[float, tuple[FieldVersion, dict[str, Any]]]  # by time


def _has_default_value(decision: Decision, name: FieldName) -> bool:
    xyxy, labels = decision.proposed or (None, None)
    defaults = {"status": "open", "xyxy": xyxy, "labels": labels, "note": ""}
    return all(getattr(decision, attribute) == defaults.get(attribute) for attribute in FIELDS[name])


def _infer_version(entry: Decision, name: FieldName, history: _History, is_restamped: bool) -> FieldVersion | None:
    """For an entry that does not say which fields it sets. It never erases another author's value with a default."""
    replaced = [time for time, (version, _) in history.items() if version.author == entry.author and time < entry.time]
    if version := entry.versions.get(name):
        replaced += [*version.replaces, version.time]
    elif _has_default_value(entry, name) and not (is_restamped and replaced and name in _REVERTIBLE_FIELDS):
        return None
    return FieldVersion(entry.time, entry.author, tuple(sorted(set(replaced))))


def _collect_histories(entries: Sequence[Decision]) -> dict[FieldName, _History]:
    histories: dict[FieldName, _History] = defaultdict(dict)
    for entry in entries:
        # True in a file of 0.1.0, and if another program has edited an exported decision.
        is_restamped = all(version.time < entry.time for version in entry.versions.values())
        for name, attributes in FIELDS.items():
            version = entry.versions.get(name)
            if is_restamped or not version:
                version = _infer_version(entry, name, histories[name], is_restamped)
            if version:
                version = version if version.author else replace(version, author=entry.author)
                histories[name][version.time] = version, {key: getattr(entry, key) for key in attributes}
        for conflict in entry.conflicts:
            values = {key: getattr(conflict, key) for key in FIELDS[conflict.field]}
            histories[conflict.field].setdefault(conflict.version.time, (conflict.version, values))
    return histories


def merge_decisions(entries: Sequence[Decision]) -> Decision:
    """`entries` have one key, and are sorted by time."""
    changes: dict[str, Any] = {}
    versions, conflicts = {}, []
    for name, history in _collect_histories(entries).items():
        if not history:
            continue
        replaced = {time for version, _ in history.values() for time in version.replaces if time < version.time}
        *others, (version, values) = (history[time] for time in sorted(history.keys() - replaced))
        for other_version, other_values in others:
            if other_values == values:
                version = replace(version, replaces=tuple(sorted({*version.replaces, other_version.time})))
            else:
                conflicts.append(FieldConflict(name, other_version, **other_values))
        changes |= values
        versions[name] = version
    time = max((version.time for version in versions.values()), default=entries[-1].time)
    return replace(entries[-1], versions=versions, conflicts=conflicts, time=time, **changes)


def stamp_changes(decision: Decision, attributes: Collection[str]) -> Decision:
    """`decision` with a new version, at its time and by its author, of each field that has one of `attributes`."""
    versions = dict(decision.versions)
    for name in (name for name in FIELDS if not set(FIELDS[name]).isdisjoint(attributes)):
        seen = [conflict.version for conflict in decision.conflicts if conflict.field == name]
        seen += [versions[name]] if name in versions else []
        replaced = {time for version in seen for time in (*version.replaces, version.time)}
        versions[name] = FieldVersion(decision.time, decision.author, tuple(sorted(replaced)))
    return replace(decision, versions=versions, conflicts=[])


def merge_headings(entries: Sequence[Heading]) -> Heading:
    """`entries` are sorted by time."""
    heading = Heading()
    for entry in entries:
        names = entry.changed or ("structure", "date", "inspector")
        heading = replace(heading, time=entry.time, **{name: getattr(entry, name) for name in names})
    return heading
