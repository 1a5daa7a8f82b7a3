// The versioned fields of a decision. survey/field_versions.py merges them for good, and finds the conflicts.

export const FIELDS = {
  status: ["status"],
  geometry: ["xyxy", "shape"],
  labels: ["labels"],
  note: ["note"],
  condition: ["condition"],
  quantity: ["quantity"],
  element: ["element"],
};
export const DEFAULT_VALUES = { status: "open", shape: null, note: "", condition: null, quantity: null, element: null };

export const isEqual = (first, second) => JSON.stringify(first ?? null) === JSON.stringify(second ?? null);
export const pickValues = (source, names) => Object.fromEntries(names.map((name) => [name, source[name]]));

// The times of all versions of `field` that `decision` reflects.
function listSeenTimes(decision, field) {
  const conflicts = (decision?.conflicts ?? []).filter((conflict) => conflict.field === field);
  const versions = [decision?.versions?.[field], ...conflicts.map((conflict) => conflict.version)].filter(Boolean);
  return [...new Set(versions.flatMap(({ time, replaces = [] }) => [...replaces, time]))];
}

// `decision` with `values`, as new versions that replace those in `seenDecision`.
export function stampValues(decision, values, seenDecision, { time, author }) {
  const fields = Object.keys(FIELDS).filter((field) => FIELDS[field].some((name) => name in values));
  const versions = { ...decision.versions };
  for (const field of fields) versions[field] = { time, author, replaces: listSeenTimes(seenDecision, field) };
  const conflicts = (decision.conflicts ?? []).filter(({ field }) => !fields.includes(field));
  return { ...decision, ...values, versions, conflicts, time, author };
}

// `current` with each field that is newer in `other`. A decision of release 0.1.0 has no versions.
export function overlayDecision(current, other) {
  if (!current || !other.versions) return other.time > (current?.time ?? -1) ? other : current;
  const merged = { ...current, versions: { ...current.versions }, conflicts: current.conflicts ?? [] };
  for (const [field, version] of Object.entries(other.versions)) {
    if (version.time <= (merged.versions[field]?.time ?? -1)) continue;
    Object.assign(merged, pickValues(other, FIELDS[field]));
    merged.versions[field] = version;
    merged.conflicts = merged.conflicts.filter((conflict) => !version.replaces?.includes(conflict.version.time));
  }
  return other.time > current.time ? { ...merged, time: other.time, author: other.author } : merged;
}

export function containsDecision(stored, other) {
  if (!other.versions) return stored?.time >= other.time;
  return Object.entries(other.versions).every(([field, { time }]) => listSeenTimes(stored, field).includes(time));
}
