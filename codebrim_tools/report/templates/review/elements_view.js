// Each element's quantities by condition state, and the defects that they come from, as in the condition report.

import { formatQuantity, paginate, renderButton, renderEmptyState, renderSelect, renderTable } from "./controls.js";
import { setCondition } from "./decisions.js";
import { h } from "./dom.js";
import { importElementFile, showElementDialog } from "./element_dialog.js";
import { renderSwatch } from "./finding_controls.js";
import { renderQuantityInput } from "./finding_panel.js";
import { position, selectFinding, selectPage } from "./navigation.js";
import { connection, fetchJson, runJob } from "./server.js";
import { getFindingsByNumber, getGroupValue, STATE_NAMES, survey } from "./survey.js";

const REGISTER_PAGE_SIZE = 50;
const assessment = { elements: [], defects: [], surveyState: null, error: "" };

function updateAssessment() {
  const surveyState = `${survey.revision} ${survey.layout}`;
  if (assessment.surveyState === surveyState) return;
  runJob("assessment", async () => {
    assessment.surveyState = surveyState;
    const result = await fetchJson("assessment", null).catch(({ message }) => ({
      elements: [],
      defects: [],
      error: message,
    }));
    Object.assign(assessment, { error: "" }, result);
  });
}

function listElementCells(element) {
  const { quantities = [], imageCount, remarks = [] } = assessment.elements.find(({ id }) => id === element.id) ?? {};
  const renderShare = (quantity, index) =>
    h("span", { class: `state-${(index + 1) % 5}`, style: `width:${(100 * quantity) / element.total_quantity}%` });
  return [
    renderButton(element.id, () => showElementDialog(element), { class: "link", title: "Edit" }),
    `${formatQuantity(element.total_quantity)} ${element.unit}`,
    h("div", { class: "shares" }, quantities.map(renderShare)),
    ...[0, 1, 2, 3, 4].map((index) => formatQuantity(quantities[index])),
    imageCount,
    h("small", {}, remarks.join("; ")),
  ];
}

function listDefectCells(defect) {
  const [finding, element] = [
    getFindingsByNumber().get(defect.number),
    survey.elements.find(({ id }) => id === defect.element),
  ];
  const states = STATE_NAMES.map((
    name,
    state,
  ) => [state, state ? `${state}: ${name}` : `Auto: ${defect.suggestedState ?? "none"}`]);
  const setState = (state) => setCondition([getFindingsByNumber().get(defect.number)], Number(state));
  const suggestedQuantity = defect.inspectorQuantity === null ? formatQuantity(defect.quantity) : "Auto";
  return [
    renderButton(`No. ${defect.number}`, () => selectFinding(finding, { view: "review" }), { class: "link" }),
    [renderSwatch(defect.labels[0]), defect.labels.join(", ")],
    defect.element ?? "none",
    h("small", {}, defect.size),
    renderSelect(`State of No. ${defect.number}`, getGroupValue(finding, "condition") ?? 0, states, setState),
    element && renderQuantityInput(finding, element, suggestedQuantity),
    defect.countedQuantity !== null && `${formatQuantity(defect.countedQuantity)} ${element?.unit ?? ""}`,
  ];
}

export function renderElementsView() {
  const buttons = [
    renderButton("Add an element", () => showElementDialog(null), { class: "primary" }),
    renderButton("Import CSV or XLSX", importElementFile),
  ];
  if (!survey.elements.length) {
    return renderEmptyState(
      "No elements",
      "The condition report gives each element's quantity in each state. A table needs the columns number, name, material, quantity and unit.",
      buttons,
    );
  }
  queueMicrotask(updateAssessment);
  const defects = assessment.defects.filter(({ number }) => getFindingsByNumber().has(number));
  const { pageItems, pager } = paginate(defects, REGISTER_PAGE_SIZE, Number(position.page) || 0, selectPage);
  const headings = [
    "Element",
    "Total",
    "Condition",
    "CS 1",
    "CS 2",
    "CS 3",
    "CS 4",
    "Not determined",
    "Images",
    "Remarks",
  ];
  return [
    h(
      "div",
      { class: "bar" },
      buttons,
      h("output", {}, connection.runningJobs.has("assessment") && "Computing quantities…"),
    ),
    h(
      "div",
      { class: "page" },
      h(
        "div",
        { class: "document" },
        assessment.error && h("p", { class: "warning", role: "alert" }, assessment.error),
        h(
          "section",
          {},
          h("h2", {}, "Elements"),
          renderTable("Elements", headings, survey.elements.map(listElementCells)),
        ),
        h(
          "section",
          { class: "register" },
          h("h2", {}, "Defects"),
          renderTable(
            "Defects",
            ["Defect", "Class", "Element", "Size", "State", "Quantity", "Counted"],
            pageItems.map(listDefectCells),
          ),
          pager,
        ),
      ),
    ),
  ];
}
