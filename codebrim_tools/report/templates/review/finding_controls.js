// What the review and the grid both show of findings, and do with them.

import { renderButton, renderIcon } from "./controls.js";
import { setCondition, setLabel, setStatus } from "./decisions.js";
import { h } from "./dom.js";
import { findSuccessor, getCurrentFinding, selectFinding } from "./navigation.js";
import { findingSelection } from "./selection.js";
import { getColor, getGroupValue, STATE_NAMES, STATUS_NAMES, survey } from "./survey.js";

export const LABEL_KEYS = "QWERTYUIO";

export const renderSwatch = (label) => h("span", { class: "swatch", style: `background:${getColor(label)}` });

export function renderStatus({ status, conflicts }) {
  if (conflicts?.length) return h("span", { class: "badge conflict" }, renderIcon("conflict"), "Conflict");
  const icon = status === "open" ? null : renderIcon(status === "accepted" ? "accept" : "reject");
  return h("span", { class: `badge ${status}` }, icon, STATUS_NAMES[status]);
}

// A decision on the current finding alone moves on to the next. The selection ends, so that the next decision
// does not overwrite this one.
export function decideFindings(findings, status) {
  const isCurrent = findings.length === 1 && findings[0] === getCurrentFinding();
  const successor = isCurrent && status !== "open" && findSuccessor(findings[0]);
  setStatus(findings, status);
  findingSelection.replaceItems([]);
  if (successor) selectFinding(successor);
}

// `getFindings` is called on a click, since text that was typed just before may have changed them.
export function renderDecisionButtons(getFindings) {
  return [["Accept", "accepted", "A"], ["Reject", "rejected", "X"]].map(([text, status, shortcut]) => {
    const attributes = {
      icon: text.toLowerCase(),
      shortcut,
      class: text.toLowerCase(),
      disabled: !getFindings().length,
    };
    return renderButton(text, () => decideFindings(getFindings(), status), attributes);
  });
}

export function renderLabelButtons(getFindings) {
  const findings = getFindings();
  const renderLabel = ({ name }, index) =>
    renderButton([renderSwatch(name), h("span", {}, name)], () => setLabel(getFindings(), name, true), {
      shortcut: LABEL_KEYS[index],
      disabled: !findings.length,
      "aria-pressed": findings.length > 0 && findings.every(({ labels }) => labels.includes(name)),
    });
  return h("div", { class: "chips", role: "group", "aria-label": "Labels" }, survey.classes.map(renderLabel));
}

export function renderStateButtons(getFindings) {
  const findings = getFindings();
  const renderState = (name, state) => {
    const isPressed = findings.length > 0 &&
      findings.every((finding) => (getGroupValue(finding, "condition") ?? 0) === state);
    const attributes = {
      "aria-pressed": isPressed,
      "aria-label": state ? `State ${state} ${name}` : "State 0 Auto",
      disabled: !findings.length,
    };
    const content = [h("b", { class: `state-${state}` }, state), " ", name ?? "Auto"];
    return renderButton(content, () => setCondition(getFindings(), state), attributes);
  };
  return h("div", { class: "segments", role: "group", "aria-label": "Condition state" }, STATE_NAMES.map(renderState));
}
