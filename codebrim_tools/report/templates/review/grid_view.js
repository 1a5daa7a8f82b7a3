// The findings that pass the filters, as close-ups.

import { paginate, renderButton, renderEmptyState } from "./controls.js";
import { h } from "./dom.js";
import { hasFilters, renderClearButton, renderFilterBar } from "./filter_bar.js";
import {
  renderDecisionButtons,
  renderLabelButtons,
  renderStateButtons,
  renderStatus,
  renderSwatch,
} from "./finding_controls.js";
import { getCurrentFinding, getQueue, listNeighbors, position, selectFinding } from "./navigation.js";
import { renderCrop } from "./pictures.js";
import { findingSelection } from "./selection.js";
import { runCommand } from "./server.js";
import { formatNumber, getScore, isServed } from "./survey.js";

const GRID_PAGE_SIZE = 60;

// The selected findings that pass the filters, or else the one with the cursor.
export function listGridTargets() {
  const selected = findingSelection.filterItems(getQueue());
  return selected.length ? selected : getQueue().filter((finding) => finding === getCurrentFinding());
}

function renderFindingCard(finding) {
  return [
    renderCrop(finding),
    renderStatus(finding),
    h("b", {}, renderSwatch(finding.labels[0]), finding.labels.join(", ")),
    h("span", { class: "score" }, finding.box && getScore(finding, position.label).toFixed(2)),
    h("small", {}, `${formatNumber(finding)} · ${finding.image.name}`),
  ];
}

export function renderGridView() {
  const [queue, current] = [getQueue(), getCurrentFinding()];
  if (!queue.length) {
    return [
      renderFilterBar(),
      renderEmptyState(
        hasFilters() ? "No finding passes the filters" : "No findings",
        "",
        hasFilters() && renderClearButton(),
      ),
    ];
  }
  const index = queue.includes(current) ? queue.indexOf(current) : queue.length - listNeighbors(1).length;
  const showPage = (pageIndex) => selectFinding(queue[pageIndex * GRID_PAGE_SIZE]);
  const { pageItems, pager } = paginate(queue, GRID_PAGE_SIZE, Math.floor(index / GRID_PAGE_SIZE), showPage);
  const onOpen = (finding) => selectFinding(finding, { view: "review" });
  const selected = findingSelection.filterItems(queue);
  const mergeSelected = () => runCommand("Merge", { numbers: selected.map(({ number }) => number) });
  const cards = findingSelection.renderCards("Findings", queue, pageItems, {
    current,
    onMove: selectFinding,
    onOpen,
    renderContent: renderFindingCard,
  });
  return [
    renderFilterBar(),
    h("div", { class: "page" }, cards, pager),
    h(
      "div",
      { class: "bar actions", role: "group", "aria-label": "Selection" },
      h("output", {}, selected.length ? `${selected.length} selected` : current && formatNumber(current)),
      renderButton(
        selected.length ? "Select none" : "Select page",
        () => findingSelection.replaceItems(selected.length ? [] : pageItems),
      ),
      renderDecisionButtons(listGridTargets),
      renderButton("Open", () => onOpen(current), { disabled: !current }),
      isServed &&
        renderButton("Merge", mergeSelected, {
          disabled: selected.length < 2,
          title: "These findings show one defect",
        }),
      renderLabelButtons(listGridTargets),
      renderStateButtons(listGridTargets),
    ),
  ];
}
