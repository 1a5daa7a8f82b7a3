// The counts, and the warnings and model figures that Python renders. The screen and the printout share them.

import { document } from "./browser.js";
import { renderTable } from "./controls.js";
import { h } from "./dom.js";
import { renderSwatch } from "./finding_controls.js";
import { fetchJson, runJob } from "./server.js";
import { cacheByVersion, isChecked, isListed, isServed, listAllFindings, survey } from "./survey.js";

let summaryMarkup = document.getElementById("summary-template").innerHTML;

export const countStatuses = cacheByVersion(() => {
  const counts = { open: 0, accepted: 0, rejected: 0 };
  for (const { status } of listAllFindings()) if (status in counts) counts[status] += 1;
  return counts;
});

export async function updateSummary() {
  if (isServed) await runJob("summary", async () => (summaryMarkup = await fetchJson("summary")));
}

// The markup comes from a template that escapes all text.
export function renderModelSummary() {
  const ref = (node) => {
    if (node.markup !== summaryMarkup) node.innerHTML = node.markup = summaryMarkup;
  };
  return h("div", { class: "models", isOpaque: true, ref });
}

// A class's count is that of its rows in findings.csv.
export function renderCounts() {
  const [{ open, accepted, rejected }, listed] = [countStatuses(), listAllFindings().filter(isListed)];
  const listCells = ({ name, title, isInspected, code }) => {
    const findings = listed.filter(({ labels }) => labels.includes(name));
    const counts = [
      findings.length,
      findings.filter(({ status }) => status === "accepted").length,
      new Set(findings.map(({ image }) => image)).size,
    ];
    return [[renderSwatch(name), title], ...counts.map((count) => (isInspected || findings.length ? count : "")), code];
  };
  const figures = [
    [open + accepted, "findings"],
    [open, "not reviewed"],
    [rejected, "rejected"],
    [survey.images.filter(({ failure }) => !failure).length, "images inspected"],
    [survey.images.filter(isChecked).length, "marked complete"],
  ];
  return [
    h(
      "div",
      { class: "headline" },
      figures.map(([count, text]) => h("div", {}, h("b", {}, count.toLocaleString("en")), text)),
    ),
    renderTable("Classes", ["Class", "Findings", "Accepted", "Images", "AASHTO code"], survey.classes.map(listCells)),
  ];
}
