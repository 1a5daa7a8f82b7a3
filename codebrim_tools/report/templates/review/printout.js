// The printed report: the summary, and each image with its findings that pass the filters.

import { document } from "./browser.js";
import { formatCount } from "./controls.js";
import { h, patchChildren } from "./dom.js";
import { saveDraft } from "./drafts.js";
import { describeFilters } from "./filter_bar.js";
import { describeScores, describeSize } from "./finding_panel.js";
import { listImageWarnings } from "./image_controls.js";
import { getQueue, position } from "./navigation.js";
import { getOutline } from "./overlay.js";
import { computeCropWindow, getPictureUrl, getPreviewUrl } from "./pictures.js";
import { requestDetails, runJob } from "./server.js";
import { renderCounts, renderModelSummary, updateSummary } from "./summary.js";
import { formatNumber, getColor, isListed, STATE_NAMES, STATUS_NAMES, survey } from "./survey.js";

export const HEADING_FIELDS = { structure: "Structure", date: "Date of inspection", inspector: "Inspector" };
const printout = document.getElementById("printout");

// Rejected findings are printed only if a filter asks for them.
const listPrintedFindings = () => getQueue().filter((finding) => position.show !== "all" || isListed(finding));

function renderPrintedPicture(image, findings, [left, top, width, height], hasNumbers) {
  const renderMarks = (finding) => {
    const [[x1, y1, x2, y2], outline] = [finding.xyxy, hasNumbers && getOutline(finding)];
    return h(
      "g",
      { color: getColor(finding.labels[0]) },
      h("rect", { x: x1, y: y1, width: x2 - x1, height: y2 - y1 }),
      outline && !outline.isClipped && h("path", { d: outline.path }),
      hasNumbers && h("text", { x: x1, y: Math.max(y1, width / 28), "font-size": width / 28 }, finding.number ?? "new"),
    );
  };
  const preview = h("image", {
    href: getPreviewUrl(image),
    width: image.size[0],
    height: image.size[1],
    preserveAspectRatio: "none",
  });
  return h("svg", { viewBox: `${left} ${top} ${width} ${height}` }, preview, findings.map(renderMarks));
}

function renderPrintedFinding(finding) {
  const { image, box, xyxy, labels, condition, quantity, note } = finding;
  const [left, top, side] = computeCropWindow(image, xyxy);
  const hasStoredCrop = box?.crop && image.preview && String(box.xyxy) === String(xyxy);
  return h(
    "div",
    { class: "printed-finding" },
    hasStoredCrop
      ? h("img", { src: getPictureUrl(image, box.crop), alt: "" })
      : renderPrintedPicture(image, [finding], [left, top, side, side]),
    h(
      "div",
      {},
      h("p", {}, h("b", {}, formatNumber(finding)), ` · ${STATUS_NAMES[finding.status]}`),
      labels.map((label) => h("p", {}, `${label} ${describeScores(finding, label)}`)),
      h("p", {}, describeSize(finding)),
      condition && h("p", {}, `Condition state ${condition}: ${STATE_NAMES[condition]}`),
      quantity && h("p", {}, `Quantity ${quantity.join(" ")}`),
      h("p", { class: "note" }, note),
    ),
  );
}

function renderPrintedImage([image, findings]) {
  const facts = [image.size.join(" × "), image.scale ?? "no scale", image.taken, ...listImageWarnings(image)];
  return h(
    "article",
    {},
    h("header", {}, h("h3", {}, image.name), h("p", {}, facts.filter(Boolean).join(" · "))),
    renderPrintedPicture(image, findings, [0, 0, ...image.size], true),
    h("div", {}, findings.map(renderPrintedFinding)),
  );
}

export function layOutPrintout() {
  saveDraft();
  const findings = listPrintedFindings();
  const findingsByImage = Map.groupBy(findings, ({ image }) => image);
  patchChildren(printout, [
    h("h1", {}, "Inspection report"),
    h(
      "dl",
      {},
      Object.entries(HEADING_FIELDS).map(([name, label]) => [h("dt", {}, label), h("dd", {}, survey.heading[name])]),
    ),
    ...renderCounts(),
    renderModelSummary(),
    h("h2", {}, `${describeFilters()}: ${findings.length} in ${formatCount(findingsByImage.size, "image")}`),
    h("div", {}, [...findingsByImage].map(renderPrintedImage)),
    h("div", { class: "signature" }, h("span", {}, "Signature of the inspector"), h("span", {}, "Date")),
  ]);
  for (const details of printout.querySelectorAll("details")) details.open = true;
}

export const clearPrintout = () => patchChildren(printout, []);

export function printReport() {
  runJob("print", async () => {
    await updateSummary();
    for (const image of new Set(listPrintedFindings().map((finding) => finding.image))) await requestDetails(image);
    layOutPrintout();
    await Promise.allSettled([...printout.querySelectorAll("img, image")].map((picture) => picture.decode()));
    globalThis.print();
  });
}
