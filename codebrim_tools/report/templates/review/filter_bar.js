// The filters, and the decisions on everything that passes them.

import { formatCount, renderButton, renderInput, renderSelect, showDialog } from "./controls.js";
import { setStatus } from "./decisions.js";
import { h, requestRender } from "./dom.js";
import { DEFAULT_FILTERS, getQueue, ORDERS, position, setFilters, STATUS_FILTERS } from "./navigation.js";
import { cacheByVersion, listAllFindings, survey } from "./survey.js";

let areFiltersExpanded = false; // on a phone

const getOccupiedFilters = cacheByVersion(() =>
  new Map([...STATUS_FILTERS].map(([name, [, matches]]) => [name, listAllFindings().some(matches)]))
);
export const hasFilters = () =>
  ["show", "label", "minScore", "search"].some((name) => position[name] !== DEFAULT_FILTERS[name]);
export const renderClearButton = () => renderButton("Clear filters", () => setFilters(DEFAULT_FILTERS));

export function describeFilters() {
  const { show, label, minScore, search } = position;
  const parts = [
    STATUS_FILTERS.get(show)[0],
    label,
    minScore && `score from ${minScore}`,
    search && `names with “${search}”`,
  ];
  return parts.filter(Boolean).join(", ");
}

function confirmBulkStatus(verb, status) {
  const queue = getQueue();
  const undecided = queue.filter((finding) => finding.values.status === "open");
  const actions = [[`${verb} all ${queue.length}`, () => setStatus(queue, status)]];
  if (undecided.length && undecided.length < queue.length) {
    actions.unshift([`${verb} the ${undecided.length} not reviewed`, () => setStatus(undecided, status)]);
  }
  const text = `${formatCount(queue.length, "finding")} in the filter “${describeFilters()}”. This can be undone.`;
  showDialog(`${verb} everything that passes the filter`, h("p", {}, text), actions);
}

export function renderFilterBar() {
  const isOffered = ([name]) =>
    ["all", "open", "accepted", "rejected", position.show].includes(name) || getOccupiedFilters().get(name);
  const statuses = [...STATUS_FILTERS].filter(isOffered).map(([name, [text]]) => [name, text]);
  const classes = [["", "All classes"], ...survey.classes.map(({ name }) => [name, name])];
  const orders = [...ORDERS].map(([name, [text]]) => [name, text]);
  const bindFilter = (name) => ({
    value: position[name],
    oninput: ({ target }) => setFilters({ [name]: target.value }),
  });
  const toggleFilters = () => {
    areFiltersExpanded = !areFiltersExpanded;
    requestRender();
  };
  const { length } = getQueue();
  return h(
    "div",
    { class: `bar filters${areFiltersExpanded ? " expanded" : ""}`, role: "group", "aria-label": "Filters" },
    renderButton("Filters", toggleFilters, {
      icon: "filter",
      class: "phone-only",
      "aria-expanded": areFiltersExpanded,
    }),
    renderSelect("Show", position.show, statuses, (show) => setFilters({ show })),
    renderSelect("Class", position.label, classes, (label) => setFilters({ label })),
    renderInput("Score from", {
      type: "number",
      min: 0,
      max: 1,
      step: 0.05,
      placeholder: "0",
      ...bindFilter("minScore"),
    }),
    renderInput("Image name", { type: "search", ...bindFilter("search") }),
    renderSelect("Sort by", position.order, orders, (order) => setFilters({ order })),
    h("output", { id: "queue-count" }, formatCount(length, "finding"), hasFilters() && " in the filter"),
    h(
      "div",
      { class: "row" },
      renderButton("Accept all…", () => confirmBulkStatus("Accept", "accepted"), { disabled: !length }),
      renderButton("Reject all…", () => confirmBulkStatus("Reject", "rejected"), { disabled: !length }),
    ),
  );
}
