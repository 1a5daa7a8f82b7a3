// The main view: the queue, the viewer, and the panel of the current finding.

import {
  formatCount,
  renderButton,
  renderCheckbox,
  renderEmptyState,
  renderIconButton,
  renderSelect,
} from "./controls.js";
import { setChecked } from "./decisions.js";
import { h, requestRender } from "./dom.js";
import { hasFilters, renderClearButton, renderFilterBar } from "./filter_bar.js";
import { renderDecisionButtons, renderStatus, renderSwatch } from "./finding_controls.js";
import { renderFacts, renderFindingSections, renderSection } from "./finding_panel.js";
import { listImageWarnings, renderElementSelect } from "./image_controls.js";
import {
  getCurrentFinding,
  getCurrentImage,
  getQueue,
  listNeighbors,
  passesFilters,
  position,
  selectFinding,
  stepFinding,
  stepImage,
} from "./navigation.js";
import { layers } from "./overlay.js";
import { renderCrop } from "./pictures.js";
import { connection, runCommand } from "./server.js";
import { formatNumber, getScore, isChecked, isServed, listFindings, survey } from "./survey.js";
import {
  createsFinding,
  finishTool,
  framing,
  isPlacingPoints,
  removeLastPoint,
  selectTool,
  tool,
  TOOLS,
} from "./tools.js";
import { prefetchImages, redrawOverlay, showBox, showImage, showWholeImage, viewer, zoomBy } from "./viewer.js";

const ROW_HEIGHT = 60; // as in review.css
const PREFETCHED_IMAGE_COUNT = 2;
export const LAYER_CONTROLS = [["overlay", "Findings", "H"], ["masks", "Masks", "M"], ["boxes", "Boxes", "J"], [
  "contrast",
  "High contrast",
  "C",
]];
let queueScrollTop = 0;

export function toggleLayer(name) {
  layers[name] = !layers[name];
  requestRender();
}

// Only the rows in sight exist.
function renderQueue(current) {
  const [queue, rowCount] = [getQueue(), Math.ceil(globalThis.innerHeight / ROW_HEIGHT) + 2];
  const firstIndex = Math.max(0, Math.min(Math.floor(queueScrollTop / ROW_HEIGHT), queue.length - rowCount));
  const renderRow = (finding, offset) => {
    const index = firstIndex + offset;
    const aria = {
      role: "option",
      "aria-selected": finding === current,
      "aria-posinset": index + 1,
      "aria-setsize": queue.length,
    };
    return h(
      "div",
      {
        id: `row-${index}`,
        class: "queue-row",
        style: `top:${index * ROW_HEIGHT}px`,
        onclick: () => selectFinding(finding),
        ...aria,
      },
      renderCrop(finding, { isThumbnail: true }),
      h("b", {}, renderSwatch(finding.labels[0]), finding.labels.join(", ")),
      h("span", { class: "score" }, finding.box && getScore(finding, position.label).toFixed(2)),
      h("small", { title: finding.image.name }, `${formatNumber(finding)} · ${finding.image.name.split("/").at(-1)}`),
      renderStatus(finding),
    );
  };
  const onscroll = ({ target }) => {
    queueScrollTop = target.scrollTop;
    requestRender();
  };
  const currentIndex = queue.indexOf(current);
  const revealCurrent = (node) => {
    if (currentIndex < 0 || node.revealedId === current.id) return;
    node.revealedId = current.id;
    const top = currentIndex * ROW_HEIGHT;
    node.scrollTop = Math.min(Math.max(node.scrollTop, top + 3 * ROW_HEIGHT - node.clientHeight), top - ROW_HEIGHT);
    onscroll({ target: node });
  };
  const isCurrentRendered = currentIndex >= firstIndex && currentIndex < firstIndex + rowCount;
  const aria = {
    role: "listbox",
    "aria-label": "Findings",
    "aria-activedescendant": isCurrentRendered ? `row-${currentIndex}` : null,
  };
  const rows = h(
    "div",
    { style: `height:${queue.length * ROW_HEIGHT}px` },
    queue.slice(firstIndex, firstIndex + rowCount).map(renderRow),
  );
  return h("div", { class: "queue", tabindex: 0, onscroll, ref: revealCurrent, ...aria }, rows);
}

function updateViewer(host) {
  const [image, finding] = [getCurrentImage(), getCurrentFinding()];
  if (viewer.node.parentNode !== host) host.append(viewer.node);
  const isNewImage = showImage(image);
  if (isNewImage || framing.id !== (finding?.id ?? image.name)) {
    framing.id = finding?.id ?? image.name;
    if (finding) showBox(finding.xyxy, isNewImage);
    else showWholeImage(isNewImage);
    if (tool.name && (isNewImage || tool.name !== "adjust")) selectTool(null);
    const following = new Set(listNeighbors(1).map((other) => other.image).filter((other) => other !== image));
    prefetchImages([...following].slice(0, PREFETCHED_IMAGE_COUNT));
  }
  redrawOverlay();
}

function renderToolHint() {
  const setToolLabel = (label) => {
    tool.label = label;
    requestRender();
  };
  const hint = tool.usesCrosshair && isPlacingPoints() ? " Arrows move, Space marks." : "";
  return h(
    "div",
    { class: "hint" },
    h("span", { role: "status" }, TOOLS[tool.name].hint, hint),
    createsFinding() && renderSelect("Label", tool.label, survey.classes.map(({ name }) => [name, name]), setToolLabel),
    isPlacingPoints() &&
      renderIconButton("undo", "Remove the last point", removeLastPoint, { disabled: !tool.points.length }),
    !TOOLS[tool.name].pointCount && renderButton("Finish", finishTool, { class: "primary", shortcut: "↵" }),
    isPlacingPoints() && renderButton("Cancel", () => selectTool(null), { shortcut: "Esc" }),
  );
}

function describeResolution(image) {
  if (isServed) {
    return viewer.lacksOriginal && !connection.problem &&
      "The original has moved or changed: only its preview is shown.";
  }
  if (!image.preview) return "No picture: run codebrim detect on the original again.";
  return Math.max(...image.size) > 1024 && "Preview only. codebrim review DIR zooms to the original's pixels.";
}

function renderStage(image) {
  const renderToolButton = ([name, { title, shortcut }]) => {
    const onclick = ({ detail }) => selectTool(tool.name === name ? null : name, { usesCrosshair: detail === 0 });
    return renderIconButton(name, title, onclick, { shortcut, "aria-pressed": tool.name === name });
  };
  const renderLayerButton = ([name, title, shortcut]) =>
    renderIconButton(name, title, () => toggleLayer(name), { shortcut, "aria-pressed": layers[name] });
  const resolution = describeResolution(image);
  return h(
    "div",
    { class: "stage" },
    h(
      "div",
      { class: "toolbar" },
      h(
        "div",
        { role: "group", "aria-label": "Tools" },
        Object.entries(TOOLS).filter(([, { needsServer }]) => isServed || !needsServer).map(renderToolButton),
      ),
      h("div", { role: "group", "aria-label": "Layers" }, LAYER_CONTROLS.map(renderLayerButton)),
      h(
        "div",
        { role: "group", "aria-label": "Zoom", class: "push" },
        renderIconButton("zoomOut", "Zoom out", () => zoomBy(1 / 2), { shortcut: "-" }),
        renderIconButton("zoomIn", "Zoom in", () => zoomBy(2), { shortcut: "+" }),
        renderIconButton("fit", "Whole image", () => showWholeImage(), { shortcut: "F" }),
      ),
    ),
    h(
      "div",
      { class: `viewport${isPlacingPoints() ? " placing" : ""}` },
      h("div", {
        class: "host",
        isOpaque: true,
        ref: (host) => queueMicrotask(() => host.isConnected && updateViewer(host)),
      }),
      tool.name && renderToolHint(),
      resolution && h("p", { class: "resolution" }, resolution),
    ),
    h(
      "div",
      { class: "caption" },
      renderIconButton("previous", "Previous image", () => stepImage(-1), {
        shortcut: "[",
        disabled: image.index === 0,
      }),
      renderIconButton("next", "Next image", () => stepImage(1), {
        shortcut: "]",
        disabled: image === survey.images.at(-1),
      }),
      h("b", { id: "image-name", title: image.name }, image.name),
      h("span", { class: "quiet" }, `${image.index + 1} of ${survey.images.length}`),
      renderCheckbox("Nothing is missed here", {
        checked: isChecked(image),
        onchange: ({ target }) => setChecked([image], target.checked),
      }),
    ),
  );
}

function renderImageSection(image) {
  const clearScale = () => runCommand("SetScale", { digests: [image.digest], options: null });
  return renderSection(
    "Image",
    listImageWarnings(image).map((text) => h("p", { class: "warning" }, text)),
    renderFacts([
      ["Pixels", image.size.join(" × ")],
      ["Scale", [
        image.scale ?? "none",
        isServed && image.scale && renderButton("Clear", clearScale, { class: "link" }),
      ]],
      image.taken && ["Taken", image.taken],
      image.position && ["Camera", image.position.map((degrees) => degrees.toFixed(5)).join(", ")],
      image.corrections.length > 0 && ["Enhanced", image.corrections.join(", ")],
      image.tile && ["Tiles", `${image.tile} px`],
      image.uninspectedClasses.length > 0 && ["Not searched", image.uninspectedClasses.join(", ")],
    ]),
    renderElementSelect([image]),
  );
}

function renderNoSelection(image) {
  const findings = listFindings(image);
  const hiddenCount = findings.filter((finding) => !passesFilters(finding)).length;
  if (findings.length > hiddenCount) return renderEmptyState("No finding is selected", "Select one in the image.");
  if (hiddenCount) {
    return renderEmptyState(
      `The filters hide ${formatCount(hiddenCount, "finding")} here`,
      "",
      hasFilters() && renderClearButton(),
    );
  }
  return renderEmptyState(
    image.failure ? "Not inspected" : "No findings in this image",
    "Draw a missed defect, or confirm that nothing is missed.",
  );
}

function renderPanel(image, finding) {
  const index = getQueue().indexOf(finding);
  return h(
    "aside",
    { class: "panel", "aria-label": "Finding" },
    h(
      "header",
      {},
      h(
        "div",
        { class: "row", "aria-live": "polite" },
        h("h2", { id: "finding-title" }, finding ? formatNumber(finding) : "No finding"),
        finding && renderStatus(finding),
        h("span", { class: "quiet push" }, index >= 0 && `${index + 1} of ${getQueue().length}`),
      ),
      h(
        "div",
        { class: "decision" },
        renderIconButton("previous", "Previous finding", () => stepFinding(-1), { shortcut: "←" }),
        renderDecisionButtons(() => [getCurrentFinding()].filter(Boolean)),
        renderIconButton("next", "Next finding", () => stepFinding(1), { shortcut: "→" }),
      ),
    ),
    h(
      "div",
      { class: "sections" },
      h("div", {}, finding ? renderFindingSections(finding) : renderNoSelection(image)),
      renderImageSection(image),
    ),
  );
}

export function renderReviewView() {
  const [image, finding] = [getCurrentImage(), getCurrentFinding()];
  if (!image) {
    return renderEmptyState(
      "No image to show",
      survey.images.length ? "Choose one under Images." : "Add images with codebrim detect.",
    );
  }
  return [
    renderFilterBar(),
    h("div", { class: "review" }, renderQueue(finding), renderStage(image), renderPanel(image, finding)),
  ];
}
