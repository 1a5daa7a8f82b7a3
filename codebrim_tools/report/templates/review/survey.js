// The survey as this page knows it: the stored state, with the decisions that are not stored yet laid over it.

import { document } from "./browser.js";
import { DEFAULT_VALUES, overlayDecision } from "./fields.js";

export const embeddedData = JSON.parse(document.getElementById("data").textContent);
export const isServed = embeddedData === null;
export const STATUS_NAMES = {
  open: "Not reviewed",
  accepted: "Accepted",
  rejected: "Rejected",
  split: "Cut in two",
  dropped: "Rejected by the verifier",
  superseded: "No longer detected",
};
export const STATE_NAMES = [null, "Good", "Fair", "Poor", "Severe"];
// The fields of the index. `version` increases with each change, and `latestTime` is that of the latest entry.
export const survey = { version: 0, latestTime: 0 };

const decisionsByDigest = new Map();
const findingsByDigest = new Map(); // a cache: for each digest, a map from image to findings

function invalidateDigest(digest) {
  findingsByDigest.delete(digest);
  survey.version += 1;
}

// `review` holds any entries of a review file. Those that are newer apply.
export function overlayReview({ heading, decisions = {}, checked = {} }) {
  for (const [key, decision] of Object.entries(decisions)) {
    if (!decisionsByDigest.has(decision.digest)) decisionsByDigest.set(decision.digest, new Map());
    const imageDecisions = decisionsByDigest.get(decision.digest);
    imageDecisions.set(key, overlayDecision(imageDecisions.get(key), decision));
    invalidateDigest(decision.digest);
  }
  for (const [digest, check] of Object.entries(checked)) {
    if (check.time > (survey.checked[digest]?.time ?? -1)) survey.checked[digest] = check;
  }
  if (heading?.time > survey.heading.time) {
    const names = heading.changed?.length ? heading.changed : ["structure", "date", "inspector"];
    for (const name of [...names, "time"]) survey.heading[name] = heading[name];
  }
  for (const entry of [survey.heading, ...Object.values(decisions), ...Object.values(checked)]) {
    survey.latestTime = Math.max(survey.latestTime, entry.time);
  }
}

export function loadIndex({ review, ...index }) {
  Object.assign(survey, index, { id: review.survey, heading: { ...review.heading }, checked: {} });
  survey.images.sort(
    ((collator) => (a, b) => collator.compare(a.name, b.name))(new Intl.Collator("en", { numeric: true })),
  );
  survey.imagesByName = new Map(survey.images.map((image, index) => [image.name, Object.assign(image, { index })]));
  survey.imageElements = new Map(index.imageElements);
  survey.classesByName = new Map(index.classes.map((entry) => [entry.name, entry]));
  survey.groupsByNumber = new Map(index.groups.flatMap((group) => group.numbers.map((number) => [number, group])));
  survey.version += 1;
  decisionsByDigest.clear();
  findingsByDigest.clear();
  overlayReview(review);
}

// The server's merged entries replace those of this page.
export function loadChanges({ review, images, author }) {
  for (const image of images) {
    Object.assign(survey.imagesByName.get(image.name) ?? {}, image);
    decisionsByDigest.delete(image.digest);
    invalidateDigest(image.digest);
  }
  Object.assign(survey, { heading: review.heading, author });
  overlayReview(review);
}

function buildFinding(image, { key, number, box, superseded }, decision) {
  const detected = box && { xyxy: box.xyxy, labels: Object.keys(box.labels) };
  const values = { ...DEFAULT_VALUES, ...detected, ...decision };
  const undecidedStatus = superseded && !decision ? "superseded" : box?.dropped ? "dropped" : "open";
  const status = values.status === "open" ? undecidedStatus : values.status;
  return { ...values, id: `${image.index} ${key}`, key, number, image, box, decision, status, values };
}

// A decision without a stored finding is a new finding, which has no number yet.
export function listFindings(image) {
  if (!findingsByDigest.has(image.digest)) findingsByDigest.set(image.digest, new Map());
  const cache = findingsByDigest.get(image.digest);
  if (!cache.has(image)) {
    const decisions = decisionsByDigest.get(image.digest) ?? new Map();
    const storedKeys = new Set(image.findings.map(({ key }) => key));
    const added = [...decisions.keys()].filter((key) => !storedKeys.has(key)).map((key) => ({ key, number: null }));
    cache.set(
      image,
      [...image.findings, ...added].map((stored) => buildFinding(image, stored, decisions.get(stored.key))),
    );
  }
  return cache.get(image);
}

// `compute` runs again only after the survey, or the result of `getKey`, has changed.
export function cacheByVersion(compute, getKey = () => "") {
  let cached;
  return () => {
    const key = `${survey.version} ${getKey()}`;
    if (cached?.key !== key) cached = { key, value: compute() };
    return cached.value;
  };
}

export const listAllFindings = cacheByVersion(() => {
  const findings = []; // flatMap is much slower
  for (const image of survey.images) findings.push(...listFindings(image));
  return findings;
});
export const getFindingsByNumber = cacheByVersion(() =>
  new Map(listAllFindings().map((finding) => [finding.number, finding]))
);
export const findFinding = (image, key) => image && listFindings(image).find((finding) => finding.key === key);
export const isListed = (finding) => finding.status === "open" || finding.status === "accepted";
export const isChecked = (image) => Boolean(survey.checked[image.digest]?.done);
export const isThin = (label) => Boolean(survey.classesByName.get(label)?.isThin);
export const getColor = (label) => survey.classesByName.get(label)?.color ?? "#888888";
export const formatNumber = (finding) => (finding.number ? `No. ${finding.number}` : "New finding");

// [final, detector, verifier], or null for a label that an inspector gave.
export const getScores = ({ box }, label) => (box && Object.hasOwn(box.labels, label) ? box.labels[label] : null);

// The score of `label` in findings.csv; without `label`, the best one.
export function getScore(finding, label) {
  return Math.max(...(label ? [label] : finding.labels).map((name) => getScores(finding, name)?.[0] ?? 1));
}

// The listed findings that are merged with `finding`, and itself.
export function listGroup(finding) {
  const numbers = (isListed(finding) && survey.groupsByNumber.get(finding.number)?.numbers) || [];
  const members = numbers.map((number) => getFindingsByNumber().get(number)).filter((other) =>
    other && isListed(other)
  );
  return members.length ? members : [finding];
}

// A defect's value is the one that was given last for any of its findings.
export function getGroupValue(finding, name) {
  const members = listGroup(finding).filter((member) => member[name] !== null);
  return members.sort((a, b) => b.time - a.time)[0]?.[name] ?? null;
}

export function findElement(finding) {
  const imageIds = listGroup(finding).map(({ image }) => survey.imageElements.get(image.name));
  const id = getGroupValue(finding, "element") ?? imageIds.find(Boolean);
  return survey.elements.find((element) => element.id === id);
}
