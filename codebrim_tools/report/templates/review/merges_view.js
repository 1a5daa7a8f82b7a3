// Findings in overlapping images that show one defect.

import { formatCount, paginate, renderButton, renderEmptyState, showToast } from "./controls.js";
import { h } from "./dom.js";
import { renderSwatch } from "./finding_controls.js";
import { position, selectFinding, selectPage } from "./navigation.js";
import { renderCrop } from "./pictures.js";
import { connection, runCommand, runJob, sendRequest, synchronize } from "./server.js";
import { formatNumber, getFindingsByNumber, isListed, survey } from "./survey.js";

export const PAIR_PAGE_SIZE = 12;

function findMerges() {
  runJob("proposals", async () => {
    await sendRequest("proposals", null);
    await synchronize();
    showToast(`${formatCount(survey.groups.filter((group) => !group.isConfirmed).length, "merge")} proposed.`);
  });
}

function renderGroup({ findings, isConfirmed }) {
  const numbers = findings.map(({ number }) => number);
  const renderMember = (finding) =>
    h(
      "figure",
      {},
      renderCrop(finding),
      h(
        "figcaption",
        {},
        renderButton(formatNumber(finding), () => selectFinding(finding, { view: "review" }), { class: "link" }),
        findings.length > 2 &&
          renderButton("Take out", () => runCommand("Separate", { numbers: [finding.number] }), { class: "link" }),
        h("small", {}, finding.image.name),
      ),
    );
  return h(
    "section",
    { class: "pair", "aria-label": `Findings ${numbers.join(", ")}` },
    h(
      "div",
      { class: "row" },
      h("h2", {}, renderSwatch(findings[0].labels[0]), findings[0].labels.join(", ")),
      h("span", { class: `badge push ${isConfirmed ? "accepted" : "open"}` }, isConfirmed ? "Confirmed" : "Proposed"),
    ),
    h("div", { class: "figures" }, findings.map(renderMember)),
    h(
      "div",
      { class: "row" },
      renderButton("One defect", () => runCommand("Merge", { numbers }), {
        icon: "accept",
        class: "accept",
        "aria-disabled": isConfirmed,
      }),
      renderButton("Different defects", () => runCommand("Separate", { numbers: numbers.slice(1) }), {
        icon: "reject",
      }),
    ),
  );
}

export function renderMergesView() {
  const listMembers = (numbers) =>
    numbers.map((number) => getFindingsByNumber().get(number)).filter((finding) => finding && isListed(finding));
  const groups = survey.groups.map((group) => ({ ...group, findings: listMembers(group.numbers) })).filter((
    { findings },
  ) => findings.length > 1);
  const [proposedCount, isBusy] = [
    groups.filter((group) => !group.isConfirmed).length,
    connection.runningJobs.has("proposals"),
  ];
  const { pageItems, pager } = paginate(groups, PAIR_PAGE_SIZE, Number(position.page) || 0, selectPage);
  const emptyText =
    "A defect that several images show counts once. Find merges compares the images; or select findings in the grid and merge them.";
  return [
    h(
      "div",
      { class: "bar" },
      renderButton(isBusy ? "Comparing images…" : "Find merges", findMerges, {
        class: "primary",
        "aria-disabled": isBusy,
      }),
      renderButton("Confirm all", () => runCommand("ConfirmMerges"), { disabled: !proposedCount }),
      h("output", {}, `${proposedCount} proposed, ${groups.length - proposedCount} confirmed`),
    ),
    h(
      "div",
      { class: "page" },
      groups.length
        ? h("div", { class: "pairs" }, pageItems.map(renderGroup))
        : renderEmptyState("No merges", emptyText),
      pager,
    ),
  ];
}
