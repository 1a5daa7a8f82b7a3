// The report's heading, the summary, and the exports.

import { renderButton, renderInput, renderSelect } from "./controls.js";
import { setHeading } from "./decisions.js";
import { downloadBlob, h } from "./dom.js";
import { bindDraft } from "./drafts.js";
import { HEADING_FIELDS, printReport } from "./printout.js";
import { connection, runCommand, runJob, sendRequest } from "./server.js";
import { countStatuses, renderCounts, renderModelSummary } from "./summary.js";
import { isServed, survey } from "./survey.js";

function renderExportButton(kind, text) {
  const exportReport = async () =>
    downloadBlob(await (await sendRequest(`export/${kind}`, null)).blob(), `condition-report.${kind}`);
  const isBusy = connection.runningJobs.has(kind);
  return renderButton(isBusy ? "Writing…" : text, () => runJob(kind, exportReport), {
    icon: "download",
    class: "primary",
    "aria-disabled": isBusy,
  });
}

export function renderReportView() {
  const renderHeadingField = ([name, label]) =>
    renderInput(label, bindDraft(name, survey.heading[name], (text) => setHeading(name, text)));
  const settings = isServed && [
    renderInput("Firm", {
      value: survey.firm,
      onchange: ({ target }) => runCommand("SetReportSettings", { firm: target.value }),
    }),
    renderSelect(
      "Units",
      survey.units,
      [["metric", "Metric"], ["us", "US"]],
      (units) => runCommand("SetReportSettings", { units }),
    ),
  ];
  const note = isServed
    ? countStatuses().open > 0 && "Findings that are not reviewed are included, and marked so."
    : "The PDF and the workbook come from codebrim review DIR, or codebrim report DIR.";
  return h(
    "div",
    { class: "page" },
    h(
      "div",
      { class: "document narrow" },
      h(
        "section",
        {},
        h("h2", {}, "Inspection report"),
        h("div", { class: "heading" }, Object.entries(HEADING_FIELDS).map(renderHeadingField), settings),
        h(
          "div",
          { class: "row" },
          isServed && [renderExportButton("pdf", "Export PDF"), renderExportButton("xlsx", "Export XLSX")],
          renderButton("Print findings", printReport, { "aria-disabled": connection.runningJobs.has("print") }),
          h("span", { class: "quiet" }, note),
        ),
      ),
      h("section", {}, renderCounts()),
      h("section", {}, renderModelSummary()),
    ),
  );
}
