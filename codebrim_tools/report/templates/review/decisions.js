// Recording decisions, with undo and redo. The record only grows: an undo is a further decision.

import { formatCount, showToast } from "./controls.js";
import { FIELDS, isEqual, pickValues, stampValues } from "./fields.js";
import { selectFinding } from "./navigation.js";
import { addBatch } from "./outbox.js";
import { synchronize } from "./server.js";
import { findFinding, formatNumber, getGroupValue, isChecked, listGroup, survey } from "./survey.js";

// A step is {description, edits, checks}, each of which has the values `before` and `after`.
export const undoStack = [];
export const redoStack = [];

// Later than every known entry, even if this machine's clock is behind, and distinct from another tab's.
// Without a server the author is empty, and `review` takes it from the heading.
function createSignature() {
  survey.latestTime = Math.max(Date.now() / 1000, survey.latestTime + 0.001) + Math.random() / 2000;
  return { time: survey.latestTime, author: survey.author ?? "" };
}

function saveEntries(entries) {
  addBatch(entries);
  synchronize();
}

const resolveEdit = ({ imageName, key }) => findFinding(survey.imagesByName.get(imageName), key);

function applyStep({ edits = [], checks = [] }, side) {
  const [signature, decisions, checked] = [createSignature(), {}, {}];
  for (const edit of edits) {
    const [image, finding] = [survey.imagesByName.get(edit.imageName), resolveEdit(edit)];
    if (!image) continue;
    const proposed = finding?.box && !finding.decision ? [finding.box.xyxy, finding.labels] : null;
    const current = { proposed, ...finding?.values, image: image.name, digest: image.digest };
    decisions[edit.key] = stampValues(current, edit[side], "seen" in edit ? edit.seen : finding?.decision, signature);
    delete edit.seen;
  }
  for (const check of checks) checked[check.digest] = { done: check[side], ...signature };
  saveEntries({ decisions, checked });
}

function recordStep(step) {
  applyStep(step, "after");
  undoStack.push(step);
  redoStack.length = 0;
}

function buildEdit(finding, values) {
  const hasConflict = (name) => finding.conflicts?.some(({ field }) => FIELDS[field].includes(name));
  const names = Object.keys(values).filter((name) => hasConflict(name) || !isEqual(values[name], finding.values[name]));
  if (names.includes("xyxy") || names.includes("shape")) names.push("xyxy", "shape");
  const [before, after] = [finding.values, { ...finding.values, ...values }].map((source) => pickValues(source, names));
  // An open decision would list a finding that is no longer detected.
  if (finding.status === "superseded" && "status" in before) before.status = "rejected";
  return names.length
    ? [{ imageName: finding.image.name, key: finding.key, before, after, seen: finding.decision }]
    : [];
}

// `getValues` gives the new values of a finding. One that was cut in two stays so.
export function editFindings(findings, description, getValues) {
  const edits = findings.filter(({ status }) => status !== "split").flatMap((finding) =>
    buildEdit(finding, getValues(finding))
  );
  const subject = findings.length === 1 ? formatNumber(findings[0]) : formatCount(edits.length, "finding");
  if (edits.length) recordStep({ description: `${subject}: ${description}`, edits });
  if (findings.length > 1) showToast(`${subject}: ${description}.`);
}

export function setStatus(findings, status) {
  editFindings(findings, status === "open" ? "reopened" : status, () => ({ status }));
}

// With `isToggled`, the label is added to the others or removed from them.
export function setLabel(findings, name, isToggled) {
  const isRemoved = isToggled && findings.every(({ labels }) => labels.includes(name));
  editFindings(findings, `${isRemoved ? "no longer " : ""}${name}`, ({ labels }) => {
    const others = isToggled ? labels.filter((label) => label !== name) : [];
    const isUnchanged = isRemoved ? !others.length : isToggled && labels.includes(name);
    return { status: "accepted", labels: isUnchanged ? labels : isRemoved ? others : [...others, name] };
  });
}

// Sets the condition, element or quantity of a defect, and clears it in the defect's other findings.
export function setDefectValue(findings, name, value, description) {
  const selected = new Set(findings);
  const isOverridden = (other) => !selected.has(other) && other[name] !== null;
  const others = findings.filter((finding) => getGroupValue(finding, name) !== null).flatMap(listGroup).filter(
    isOverridden,
  );
  const getValues = (finding) => (selected.has(finding) ? { status: "accepted", [name]: value } : { [name]: null });
  editFindings([...findings, ...new Set(others)], description, getValues);
}

export function setCondition(findings, state) {
  setDefectValue(findings, "condition", state || null, state ? `state ${state}` : "suggested state");
}

// Returns the key of the new finding. Undoing it rejects it, since its number is permanent.
export function addFinding(image, values) {
  const key = `${image.digest} drawn ${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
  const edit = { imageName: image.name, key, before: { status: "rejected" }, after: { status: "accepted", ...values } };
  recordStep({ description: `${values.labels[0]} drawn`, edits: [edit] });
  return key;
}

export function setChecked(images, isDone) {
  const checks = images.map((image) => ({ digest: image.digest, before: isChecked(image), after: isDone }));
  recordStep({ description: `${formatCount(images.length, "image")}: ${isDone ? "" : "not "}complete`, checks });
}

export function setHeading(name, value) {
  const heading = { ...survey.heading, [name]: value, changed: [name], time: createSignature().time };
  saveEntries({ heading });
}

function moveStep(source, target, side, verb) {
  const step = source.pop();
  if (!step) return;
  applyStep(step, side);
  target.push(step);
  const finding = step.edits?.length && resolveEdit(step.edits[0]);
  if (finding) selectFinding(finding);
  showToast(`${verb} ${step.description}.`);
}

export const undoStep = () => moveStep(undoStack, redoStack, "before", "Undid");
export const redoStep = () => moveStep(redoStack, undoStack, "after", "Redid");
