// What several views show of images.

import { formatCount, renderSelect } from "./controls.js";
import { runCommand } from "./server.js";
import { isChecked, isListed, isServed, listFindings, survey } from "./survey.js";

export function listImageWarnings({ failure, qualityIssues, isUnfamiliar }) {
  return [
    failure && `Not inspected by the latest model: ${failure}`,
    qualityIssues.length > 0 && `Take again: ${qualityIssues.join(", ")}`,
    isUnfamiliar && "Unlike the model's training images",
  ].filter(Boolean);
}

// `status` is open, accepted (all are decided), or clean (none is listed).
export function summarizeImage(image) {
  const listed = listFindings(image).filter(isListed);
  const openCount = listed.filter(({ status }) => status === "open").length;
  const parts = [
    formatCount(listed.length, "finding"),
    openCount && `${openCount} not reviewed`,
    isChecked(image) && "complete",
  ];
  return { status: openCount ? "open" : listed.length ? "accepted" : "clean", text: parts.filter(Boolean).join(" · ") };
}

export function renderElementSelect(images) {
  if (!isServed || !survey.elements.length) return null;
  const ids = new Set(images.map(({ name }) => survey.imageElements.get(name) ?? ""));
  const options = [["", "None, or by directory"], ...survey.elements.map(({ id }) => [id, id])];
  const assignImages = (id) =>
    runCommand("AssignImages", { names: images.map(({ name }) => name), element: id || null });
  const value = ids.size === 1 ? [...ids][0] : "mixed";
  return renderSelect("Element of the image", value, options, assignImages, { disabled: !images.length });
}
