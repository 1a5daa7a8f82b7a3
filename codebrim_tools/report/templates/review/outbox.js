// The decisions that the survey has not stored yet. Each batch is a partial review file under its own key of
// localStorage, so no tab overwrites another's.

import { downloadBlob, requestRender } from "./dom.js";
import { containsDecision, overlayDecision } from "./fields.js";
import { embeddedData, overlayReview, survey } from "./survey.js";

export const outbox = { batches: new Map(), unstoredKeys: new Set() };

const getKeyPrefix = () => `codebrim-review-${survey.id}`;

// Null if the browser denies storage, or has no space left.
export function useStorage(action) {
  try {
    return action(localStorage) ?? true;
  } catch {
    return null;
  }
}

export function addBatch(entries) {
  const [key, batch] = [`${getKeyPrefix()} ${survey.latestTime}`, { format: 1, survey: survey.id, ...entries }];
  outbox.batches.set(key, batch);
  if (!useStorage((storage) => storage.setItem(key, JSON.stringify(batch)))) outbox.unstoredKeys.add(key);
  overlayReview(batch);
  requestRender();
}

export function removeBatch(key) {
  outbox.batches.delete(key);
  outbox.unstoredKeys.delete(key);
  useStorage((storage) => storage.removeItem(key));
}

function isEmbedded({ heading, decisions = {}, checked = {} }) {
  const review = embeddedData?.index.review;
  return review && (!heading || heading.time <= review.heading.time) &&
    Object.entries(decisions).every(([key, decision]) => containsDecision(review.decisions[key], decision)) &&
    Object.entries(checked).every(([digest, { time }]) => time <= review.checked[digest]?.time);
}

export function readStoredBatch(key) {
  if (!key?.startsWith(getKeyPrefix())) return;
  useStorage((storage) => {
    const batch = JSON.parse(storage.getItem(key));
    if (!batch || isEmbedded(batch)) return removeBatch(key);
    overlayReview(batch);
    outbox.batches.set(key, batch);
  });
}

export function readStoredBatches() {
  useStorage((storage) => Object.keys(storage).sort().forEach(readStoredBatch));
}

export function countUnsavedChanges() {
  const batches = [...outbox.batches.values()];
  const listKeys = ({ heading, decisions, checked }) =>
    Object.keys({ ...decisions, ...checked, ...(heading && { heading }) });
  return new Set(batches.flatMap(listKeys)).size;
}

export function downloadReview() {
  const [decisions, checked, changed] = [{}, { ...survey.checked }, new Set()];
  for (const batch of outbox.batches.values()) {
    for (const [key, decision] of Object.entries(batch.decisions ?? {})) {
      decisions[key] = overlayDecision(decisions[key], decision);
    }
    batch.heading?.changed?.forEach((name) => changed.add(name));
  }
  const stored = embeddedData?.index.review ?? { format: 1, survey: survey.id };
  const heading = { ...survey.heading, changed: [...changed] };
  const review = { ...stored, heading, checked, decisions: { ...stored.decisions, ...decisions } };
  const blob = new Blob([JSON.stringify(review, null, 1)], { type: "application/json" });
  downloadBlob(blob, `review-${new Date().toISOString().slice(0, 10)}.json`);
}
