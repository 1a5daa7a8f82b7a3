// The bar at the top: the views, the progress, and whether the decisions are saved.

import { formatCount, renderButton, renderIcon, renderIconButton, showToast } from "./controls.js";
import { redoStack, redoStep, undoStack, undoStep } from "./decisions.js";
import { h } from "./dom.js";
import { showHelp } from "./keyboard.js";
import { navigate, position } from "./navigation.js";
import { countUnsavedChanges, downloadReview, outbox } from "./outbox.js";
import { connection, discardRefusedBatches } from "./server.js";
import { countStatuses } from "./summary.js";
import { isServed, survey } from "./survey.js";

// A page cannot know whether a download was completed, so the changes count as unsaved until the survey has them.
function saveReviewFile() {
  downloadReview();
  showToast("Once the download is complete, apply it with: codebrim review DIR FILE");
}

function renderSaveState() {
  const count = countUnsavedChanges();
  const isStalled = connection.problem || connection.refusals.size;
  const servedText = !count ? "Saved" : isStalled ? `${count} not saved` : "Saving…";
  const text = isServed ? servedText : count ? `${count} not in the survey` : "No changes";
  const className = count && (isStalled || !isServed) ? "caution" : "quiet";
  return h("span", { id: "save-state", class: className }, isServed && !count && renderIcon("accept"), text);
}

function renderProgress() {
  const { open, accepted, rejected } = countStatuses();
  const total = open + accepted + rejected;
  const renderPart = (count, className) =>
    h("span", { class: className, style: `width:${(100 * count) / (total || 1)}%` });
  return h(
    "div",
    { class: "progress" },
    h("span", { id: "progress" }, `${accepted + rejected} of ${total} reviewed`),
    h("div", { class: "shares" }, renderPart(accepted, "state-1"), renderPart(rejected, "state-4")),
  );
}

export function renderBanner() {
  const [count, [refusal]] = [countUnsavedChanges(), connection.refusals.values()];
  const storage = outbox.unstoredKeys.size
    ? "This browser cannot keep the unsaved changes: download them before you leave."
    : `${formatCount(count, "unsaved change")} kept in this browser. They are sent when codebrim review runs again.`;
  const problem = refusal ? `The server refused a change: ${refusal}.` : connection.problem;
  const isShown = problem || (!isServed && outbox.unstoredKeys.size > 0);
  return isShown && h(
    "div",
    { class: "banner", role: "alert" },
    renderIcon("conflict"),
    h("span", {}, h("b", {}, problem), " ", !refusal && (count ? storage : "Every decision so far is saved.")),
    count > 0 && renderButton("Download changes", saveReviewFile),
    refusal && renderButton("Discard", discardRefusedBatches),
  );
}

// `views` maps each view's name to its title.
export function renderHeader(views) {
  const renderTab = ([view, { title }]) =>
    renderButton(title, () => navigate({ view }), { "aria-current": view === position.view && "page" });
  return h(
    "header",
    { class: "top" },
    h("h1", { title: survey.heading.structure }, survey.heading.structure || "Inspection"),
    h("nav", { "aria-label": "Views" }, [...views].map(renderTab)),
    survey.failureCount > 0 &&
      renderButton(`${formatCount(survey.failureCount, "file")} not inspected`, () => navigate({ view: "report" }), {
        class: "link caution",
      }),
    renderProgress(),
    renderSaveState(),
    h(
      "div",
      { class: "row" },
      !isServed && renderButton("Save review", saveReviewFile, { class: "primary" }),
      renderIconButton("undo", "Undo", undoStep, { shortcut: "Ctrl+Z", "aria-disabled": !undoStack.length }),
      renderIconButton("redo", "Redo", redoStep, { shortcut: "Ctrl+Y", "aria-disabled": !redoStack.length }),
      renderIconButton("help", "Keyboard shortcuts", showHelp, { shortcut: "?", id: "help" }),
    ),
  );
}
