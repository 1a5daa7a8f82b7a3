// The current finding's values, and the fields that edit them.

import { document } from "./browser.js";
import { formatQuantity, renderButton, renderIconButton, renderInput, renderSelect, showToast } from "./controls.js";
import { editFindings, setDefectValue, setStatus } from "./decisions.js";
import { h } from "./dom.js";
import { bindDraft } from "./drafts.js";
import { DEFAULT_VALUES, FIELDS, isEqual, pickValues } from "./fields.js";
import { renderLabelButtons, renderStateButtons } from "./finding_controls.js";
import { resizeGeometry } from "./geometry.js";
import { selectFinding } from "./navigation.js";
import { getPictureUrl, renderCrop, renderPicture } from "./pictures.js";
import { getDetails } from "./server.js";
import {
  findElement,
  findFinding,
  formatNumber,
  getGroupValue,
  getScores,
  isServed,
  listGroup,
  STATE_NAMES,
  STATUS_NAMES,
  survey,
} from "./survey.js";
import { selectTool } from "./tools.js";

const EDGE_NAMES = ["Left", "Top", "Right", "Bottom"];

const refreshFinding = ({ image, key }) => findFinding(survey.imagesByName.get(image.name), key);
const formatSignature = ({ author, time }) =>
  [author, new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })].filter(Boolean).join(
    ", ",
  );
export const renderSection = (title, ...content) => h("section", {}, h("h3", {}, title), content);
export const renderFacts = (facts) =>
  h("dl", {}, facts.filter(Boolean).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));

export function describeScores(finding, label) {
  const [final, detector, verifier] = (getScores(finding, label) ?? []).map((score) => score?.toFixed(2));
  return final ? `${final}${verifier ? ` (detector ${detector}, verifier ${verifier})` : ""}` : "by the inspector";
}

export function describeSize(finding) {
  const details = getDetails(finding);
  return details?.isCurrent
    ? details.sizes.join("; ")
    : isServed
    ? "Measuring…"
    : "Measured once the review is applied";
}

function formatFieldValue(field, values) {
  const text = {
    status: () => STATUS_NAMES[values.status],
    geometry: () => `${values.shape?.kind ?? "box"} at ${values.xyxy.map(Math.round).join(", ")}`,
    labels: () => values.labels.join(", "),
    quantity: () => values.quantity?.join(" "),
  }[field]?.() ?? values[field];
  return text || "none";
}

function renderConflict(finding, conflict) {
  const { field } = conflict;
  const renderChoice = (source, version) => {
    const values = pickValues({ ...DEFAULT_VALUES, ...source }, FIELDS[field]);
    const content = [h("b", {}, formatFieldValue(field, values)), h("small", {}, formatSignature(version))];
    return renderButton(content, () => editFindings([refreshFinding(finding)], "conflict resolved", () => values));
  };
  return h(
    "div",
    { class: "conflict-choices", role: "group", "aria-label": `Conflict in ${field}` },
    h("p", {}, `The ${field} was changed twice independently. Keep one:`),
    renderChoice(finding.values, finding.versions[field]),
    renderChoice(conflict, conflict.version),
  );
}

// The four edges are read together, once the last is typed: on the way, the left one may pass the right one.
function renderEdges(finding) {
  const applyEdges = (form) => {
    const [current, [width, height]] = [refreshFinding(finding), finding.image.size];
    const xyxy = EDGE_NAMES.map((name) => form.elements[name].valueAsNumber);
    if (isEqual(xyxy, current.xyxy) || !form.dataset.isEdited) return;
    const [x1, y1, x2, y2] = xyxy;
    if (!(x1 >= 0 && y1 >= 0 && x1 < x2 && y1 < y2 && x2 <= width && y2 <= height)) {
      return showToast(
        `The box is unchanged: it needs 0 ≤ left < right ≤ ${width} and 0 ≤ top < bottom ≤ ${height}.`,
        true,
      );
    }
    delete form.dataset.isEdited;
    editFindings([current], "box edited", () => ({ ...resizeGeometry(current, xyxy), status: "accepted" }));
  };
  const onblur = ({ target: { form }, relatedTarget }) =>
    !document.hasFocus() || form.contains(relatedTarget) || applyEdges(form);
  const oninput = ({ currentTarget }) => (currentTarget.dataset.isEdited = "true");
  const onkeydown = ({ key, currentTarget }) => key === "Enter" && applyEdges(currentTarget);
  const renderEdge = (name, index) =>
    renderInput(name, { name, type: "number", step: "any", value: finding.xyxy[index], onblur });
  return h("form", { key: finding.id, class: "edges", oninput, onkeydown }, EDGE_NAMES.map(renderEdge));
}

export function renderQuantityInput(finding, element, placeholder = "Auto") {
  const [quantity, unit] = getGroupValue(finding, "quantity") ?? [];
  const onchange = ({ target }) => {
    if (!target.reportValidity()) return;
    const value = target.value === "" ? null : [target.valueAsNumber, element.unit];
    setDefectValue([refreshFinding(finding)], "quantity", value, `quantity ${value?.join(" ") ?? "suggested"}`);
  };
  const isOtherUnit = unit && unit !== element.unit;
  const values = isOtherUnit
    ? { value: "", placeholder: `${formatQuantity(quantity)} ${unit}` }
    : { value: quantity ?? "", placeholder };
  return renderInput(`Quantity (${element.unit})`, {
    key: finding.id,
    type: "number",
    min: 0,
    step: "any",
    onchange,
    ...values,
  });
}

function renderElementFields(finding) {
  const options = [["", "That of the image"], ...survey.elements.map(({ id }) => [id, id])];
  const setElement = (id) =>
    setDefectValue([refreshFinding(finding)], "element", id || null, id || "element of the image");
  const element = findElement(finding);
  const select = renderSelect("Element", getGroupValue(finding, "element") ?? "", options, setElement);
  return h("div", { class: "columns" }, select, element && renderQuantityInput(finding, element));
}

function renderMeasurements(finding) {
  const [details, others] = [getDetails(finding), listGroup(finding).filter((other) => other.id !== finding.id)];
  const state = details?.isCurrent && details.suggestedState;
  const suggestion = [state ? `${state}: ${STATE_NAMES[state]}` : "none", ...(details?.remarks ?? [])].join("; ");
  const renderLink = (other) => renderButton(formatNumber(other), () => selectFinding(other), { class: "link" });
  const isConfirmed = survey.groupsByNumber.get(finding.number)?.isConfirmed;
  return renderFacts([
    ["Size", h("span", { id: "size" }, describeSize(finding))],
    ["Suggested", details?.isCurrent ? suggestion : "…"],
    ...finding.labels.map((label) => [finding.labels.length > 1 ? label : "Score", describeScores(finding, label)]),
    others.length > 0 && [isConfirmed ? "Merged with" : "May repeat", others.map(renderLink)],
    finding.decision && ["Decided", formatSignature(finding.decision)],
  ]);
}

// Controls come before any text that varies, so that they stay under the pointer.
export function renderFindingSections(finding) {
  const getFindings = () => [refreshFinding(finding)];
  const saveNote = (note) => editFindings([finding], "note", () => ({ note }));
  const renderRedrawButton = (name) =>
    renderIconButton(name, `Redraw as a ${name}`, () => selectTool(name, { replacedKey: finding.key }));
  const { heatmap } = finding.box ?? {};
  return [
    h("div", {}, (finding.conflicts ?? []).map((conflict) => renderConflict(finding, conflict))),
    renderSection("Labels", renderLabelButtons(getFindings)),
    renderSection(
      "Condition state",
      renderStateButtons(getFindings),
      survey.elements.length > 0 && renderElementFields(finding),
    ),
    h(
      "section",
      {},
      renderInput("Note", { id: "note", rows: 2, ...bindDraft(finding.id, finding.note, saveNote) }, "textarea"),
    ),
    renderSection(
      "Measurements",
      renderMeasurements(finding),
      h(
        "div",
        { class: "columns" },
        !isServed && finding.image.preview && renderCrop(finding),
        heatmap &&
          renderPicture(getPictureUrl(finding.image, heatmap), {
            class: "heatmap",
            alt: "What the verifier looked at",
          }),
      ),
    ),
    renderSection(
      "Box in pixels",
      renderEdges(finding),
      h(
        "div",
        { class: "row" },
        h("span", { class: "quiet" }, "Redraw"),
        ["box", "polygon", "line"].map(renderRedrawButton),
        renderButton("Reopen", () => setStatus(getFindings(), "open"), {
          class: "push",
          disabled: finding.values.status === "open",
        }),
      ),
    ),
  ];
}
