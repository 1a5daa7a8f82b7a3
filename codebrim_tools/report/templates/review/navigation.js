// The view, the filters and the current finding. They live in the URL's fragment, so Back restores all of them.

import { history } from "./browser.js";
import { requestRender } from "./dom.js";
import { saveDraft } from "./drafts.js";
import { useStorage } from "./outbox.js";
import { cacheByVersion, findFinding, getScore, isListed, listAllFindings, listFindings, survey } from "./survey.js";

export const DEFAULT_FILTERS = { show: "all", label: "", minScore: "", search: "", order: "name" };
const DEFAULT_POSITION = { view: "review", ...DEFAULT_FILTERS, images: "all", image: "", finding: "", page: "0" };
const hasStatus = (...statuses) => (finding) => statuses.includes(finding.status);
export const STATUS_FILTERS = new Map([
  ["all", ["All findings", hasStatus("open", "accepted", "rejected")]],
  ["open", ["Not reviewed", hasStatus("open")]],
  ["accepted", ["Accepted", hasStatus("accepted")]],
  ["rejected", ["Rejected", hasStatus("rejected", "split")]],
  ["listed", ["In findings.csv", isListed]],
  ["conflicts", ["With a conflict", (finding) => finding.conflicts?.length > 0]],
  ["dropped", ["Rejected by the verifier", hasStatus("dropped")]],
  ["superseded", ["No longer detected", hasStatus("superseded")]],
]);
export const ORDERS = new Map([
  ["name", ["Image name"]],
  ["score", ["Highest score", (finding) => -getScore(finding, position.label)]],
  ["doubt", ["Lowest score", (finding) => getScore(finding, position.label)]],
  ["size", ["Largest box", ({ xyxy: [x1, y1, x2, y2] }) => (x1 - x2) * (y2 - y1)]],
  ["count", ["Most per image", ({ image }) => -image.findings.length]],
]);
export const position = { ...DEFAULT_POSITION };

const getPositionKey = () => `codebrim-position-${survey.id}`;
let fragmentTimer;

function writeFragment(method = "replaceState") {
  const entries = Object.entries(position).filter(([name, value]) => value !== DEFAULT_POSITION[name]);
  const fragment = `#${new URLSearchParams(entries)}`;
  clearTimeout(fragmentTimer);
  fragmentTimer = null;
  history[method](null, "", fragment);
  useStorage((storage) => storage.setItem(getPositionKey(), fragment));
}

export function savePosition() {
  if (fragmentTimer) writeFragment();
}

// A change of view or of a chosen filter is an entry of the history. Browsers limit the rate of the other updates.
export function navigate(changes) {
  saveDraft();
  const isEntry = ["view", "show", "label", "order", "images"].some((name) =>
    name in changes && changes[name] !== position[name]
  );
  if (isEntry) savePosition();
  Object.assign(position, isEntry && { page: "0" }, changes);
  if (isEntry) writeFragment("pushState");
  else fragmentTimer ??= setTimeout(writeFragment, 300);
  requestRender();
}

export const selectPage = (index) => navigate({ page: String(index) });
export const getCurrentImage = () => survey.imagesByName.get(position.image);
export const getCurrentFinding = () => findFinding(getCurrentImage(), position.finding);

export function passesFilters(finding) {
  const { show, label, minScore, search } = position;
  return STATUS_FILTERS.get(show)[1](finding) && (!label || finding.labels.includes(label)) &&
    (!Number(minScore) || getScore(finding, label) >= Number(minScore)) &&
    (!search || finding.image.name.toLowerCase().includes(search.toLowerCase()));
}

const getFilterKey = () => JSON.stringify(Object.keys(DEFAULT_FILTERS).map((name) => position[name]));
const listSortedFindings = cacheByVersion(() => {
  const getSortKey = ORDERS.get(position.order)[1];
  if (!getSortKey) return listAllFindings();
  return listAllFindings().map((finding) => [getSortKey(finding), finding]).sort((a, b) => a[0] - b[0]).map((pair) =>
    pair[1]
  );
}, getFilterKey);

// The findings that pass the filters, in order.
export const getQueue = cacheByVersion(() => listSortedFindings().filter(passesFilters), getFilterKey);

export function selectFinding(finding, changes = {}) {
  navigate({ image: finding.image.name, finding: finding.key, ...changes });
}

export function openImage(image) {
  navigate({ view: "review", image: image.name, finding: listFindings(image).find(passesFilters)?.key ?? "" });
}

// The findings of the queue after or before the current position, nearest first. That need not be in the queue.
export function listNeighbors(direction) {
  const [sorted, current, image] = [listSortedFindings(), getCurrentFinding(), getCurrentImage()];
  const start = current
    ? sorted.indexOf(current)
    : sorted.findLastIndex((finding) => finding.image.index < image?.index);
  const candidates = direction > 0 ? sorted.slice(start + 1) : sorted.slice(0, start + !current).reverse();
  return candidates.filter(passesFilters);
}

export function stepFinding(offset) {
  const neighbors = listNeighbors(offset);
  if (neighbors.length) selectFinding(neighbors[Math.min(Math.abs(offset), neighbors.length) - 1]);
}

export function stepImage(offset) {
  const image = survey.images[getCurrentImage()?.index + offset];
  if (image) openImage(image);
}

// After a decision on an open finding, the next open one; otherwise simply the next.
export function findSuccessor(finding) {
  const following = listNeighbors(1);
  const isOpen = (other) => other.status === "open" && other.id !== finding.id;
  return (finding.status === "open" && (following.find(isOpen) ?? getQueue().find(isOpen))) || following[0];
}

function selectStart() {
  const first = getQueue().find(({ status }) => status === "open") ?? getQueue()[0];
  navigate({
    image: first?.image.name ?? getCurrentImage()?.name ?? survey.images[0]?.name ?? "",
    finding: first?.key ?? "",
  });
}

export function setFilters(changes) {
  navigate(changes);
  const current = getCurrentFinding();
  if (!current || !passesFilters(current)) selectStart();
}

export function readFragment(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  for (const [name, value] of Object.entries(DEFAULT_POSITION)) position[name] = parameters.get(name) ?? value;
  if (!STATUS_FILTERS.has(position.show) || !ORDERS.has(position.order)) Object.assign(position, DEFAULT_FILTERS);
  if (!survey.classesByName.has(position.label)) position.label = "";
  if (getCurrentImage()) navigate({});
  else selectStart();
}

export function restorePosition() {
  readFragment(location.hash || useStorage((storage) => storage.getItem(getPositionKey()) ?? "") || "");
}
