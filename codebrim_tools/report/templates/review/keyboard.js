// The keyboard shortcuts, and the overlay that lists them.

import { document } from "./browser.js";
import { notices, showDialog } from "./controls.js";
import { redoStep, setChecked, setCondition, setLabel, undoStep } from "./decisions.js";
import { h, requestRender } from "./dom.js";
import { decideFindings, LABEL_KEYS } from "./finding_controls.js";
import { listGridTargets } from "./grid_view.js";
import { getCurrentFinding, getCurrentImage, navigate, position, stepFinding, stepImage } from "./navigation.js";
import { LAYER_CONTROLS, toggleLayer } from "./review_view.js";
import { findingSelection, imageSelection } from "./selection.js";
import { isChecked, isServed, survey } from "./survey.js";
import {
  addPoint,
  createsFinding,
  finishTool,
  isPlacingPoints,
  removeLastPoint,
  selectTool,
  tool,
  TOOLS,
} from "./tools.js";
import { panBy, showBox, showWholeImage, zoomBy } from "./viewer.js";

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const listTargets = () => (position.view === "grid" ? listGridTargets() : [getCurrentFinding()].filter(Boolean));

function applyLabelKey(name, isToggled) {
  if (position.view === "review" && createsFinding()) tool.label = name;
  else setLabel(listTargets(), name, isToggled);
}

// A shortcut is [keys, description, action]. One without an action is handled elsewhere.
// Those of the group Decide act in the grid too, and do not repeat while their key is held.
function listShortcuts() {
  const [image, finding] = [getCurrentImage(), getCurrentFinding()];
  const tools = Object.entries(TOOLS).filter(([, { needsServer }]) => isServed || !needsServer);
  return {
    Decide: [
      [["A"], "Accept, and go on", () => decideFindings(listTargets(), "accepted")],
      [["X"], "Reject, and go on", () => decideFindings(listTargets(), "rejected")],
      [["Delete"], "Reopen", () => decideFindings(listTargets(), "open")],
      [
        ["1", "2", "3", "4", "0"],
        "Condition state; 0 is the suggestion",
        ({ key }) => setCondition(listTargets(), Number(key)),
      ],
      ...survey.classes.slice(0, LABEL_KEYS.length).map((
        { name },
        index,
      ) => [[LABEL_KEYS[index]], name, ({ shiftKey }) => applyLabelKey(name, shiftKey)]),
      [["Shift"], "with a label's key: add or remove it"],
      [["Ctrl Z", "Ctrl Y"], "Undo, redo"],
    ],
    Move: [
      [["←", "→"], "Previous, next finding"],
      [["[", "]"], "Previous, next image", ({ key }) => stepImage(key === "[" ? -1 : 1)],
      [["N"], "Write a note; Esc leaves it", () => document.getElementById("note")?.focus()],
      [["D"], "Nothing is missed here", () => setChecked([image], !isChecked(image))],
      [["G"], "Grid, and back"],
      [["Space", "Ctrl A"], "In a grid: select one, or the page"],
    ],
    View: [
      [["+", "=", "-"], "Zoom in, out", ({ key }) => zoomBy(key === "-" ? 1 / 2 : 2)],
      [["Shift ←"], "Pan, with any arrow"],
      [["F"], "Whole image", () => showWholeImage()],
      [["Z"], "Zoom to the finding", () => finding && showBox(finding.xyxy)],
      ...LAYER_CONTROLS.map(([name, title, key]) => [[key], `${title} on or off`, () => toggleLayer(name)]),
    ],
    Draw: [
      ...tools.map((
        [name, { title, shortcut }],
      ) => [[shortcut], title, () => selectTool(name, { usesCrosshair: true })]),
      [["Space"], "Mark the point at the crosshair"],
      [["Enter", "Esc"], "Finish, cancel"],
    ],
  };
}

export function showHelp() {
  const renderShortcut = ([keys, text]) => [h("dt", {}, keys.map((key) => h("kbd", {}, key))), h("dd", {}, text)];
  const renderShortcutGroup = ([title, shortcuts]) =>
    h("section", {}, h("h3", {}, title), h("dl", {}, shortcuts.map(renderShortcut)));
  showDialog(
    "Keyboard shortcuts",
    h("div", { class: "shortcuts", tabindex: 0 }, Object.entries(listShortcuts()).map(renderShortcutGroup)),
  );
}

function handleViewerKey({ key, shiftKey }) {
  const direction = ARROW_DIRECTIONS[key];
  if (direction && (shiftKey || isPlacingPoints())) {
    const distance = !isPlacingPoints() ? 80 : shiftKey ? 2 : 20;
    tool.usesCrosshair = true;
    panBy(...direction.map((sign) => sign * distance));
  } else if (direction) stepFinding(direction[0] + direction[1]);
  else if (key === " " && isPlacingPoints()) addPoint();
  else if (key === "Backspace" && isPlacingPoints()) removeLastPoint();
  else if (key === "Enter" && tool.name) finishTool();
  else if (key === "Escape") selectTool(null);
  else return false;
  return true;
}

// Returns whether the key has had an effect.
function dispatchKey(event) {
  const [{ view }, key, hasModifier] = [position, event.key.toUpperCase(), event.ctrlKey || event.metaKey];
  const isTextKey = (event.ctrlKey && event.altKey) || (!hasModifier && !event.altKey); // AltGr is Ctrl and Alt
  const selection = document.querySelector(".cards") && (view === "grid" ? findingSelection : imageSelection);
  if (hasModifier && (key === "Z" || key === "Y")) (key === "Y" || event.shiftKey ? redoStep : undoStep)();
  else if (selection && !event.altKey && selection.handleKey(event)) return true;
  else if (!isTextKey) return false;
  else if (key === "?") showHelp();
  else if (key === "G") navigate({ view: view === "grid" ? "review" : "grid" });
  else if ((view !== "review" && view !== "grid") || !getCurrentImage()) return false;
  else if (view !== "review" || !handleViewerKey(event)) {
    const { Decide, ...viewerGroups } = listShortcuts();
    const others = Object.values(viewerGroups).flat().filter(([[first]]) =>
      view === "review" || first === "H" || first === "M"
    );
    const matchesKey = ([keys, , action]) => action && keys.some((name) => name.toUpperCase() === key);
    const shortcut = Decide.find(matchesKey) ?? others.find(matchesKey);
    if (!event.repeat || !Decide.includes(shortcut)) shortcut?.[2](event);
    return Boolean(shortcut);
  }
  return true;
}

export function installKeyboard() {
  let isPointerInUse = false;
  addEventListener("pointerdown", () => (isPointerInUse = true), true);
  // A list that was set by pointer would otherwise take the next shortcut as the initial of an option.
  addEventListener(
    "change",
    ({ target }) => isPointerInUse && !notices.dialog && target.matches("select") && target.blur(),
  );
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    isPointerInUse = false;
    if (notices.dialog || event.isComposing || !key) return;
    if (target.matches("input:not([type=checkbox]), textarea, select")) {
      if (key === "Escape") target.blur();
      return;
    }
    const isActivation = (key === " " || key === "Enter") && target.matches("button, input, summary, a");
    if (isActivation || !dispatchKey(event)) return;
    event.preventDefault();
    event.stopPropagation();
    requestRender();
  }, true);
}
