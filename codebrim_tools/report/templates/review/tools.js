// Drawing and adjusting in the viewer. Nothing is recorded before a shape is complete, and without a chosen tool a
// touch only pans, zooms and selects.

import { Path2D } from "./browser.js";
import { showToast } from "./controls.js";
import { addFinding, editFindings } from "./decisions.js";
import { requestRender } from "./dom.js";
import { buildGeometry, clampPoint, listHandles, measureArea, measureDistance } from "./geometry.js";
import { getCurrentFinding, navigate, passesFilters, position } from "./navigation.js";
import { drawCaption, drawFinding, formatShapePath, layers } from "./overlay.js";
import { askForScale } from "./scale_dialog.js";
import { runCommand } from "./server.js";
import { findFinding, isServed, isThin, listFindings, survey } from "./survey.js";
import { createViewer, getCenterPoint, getUnit, redrawOverlay, toImagePoint, viewer } from "./viewer.js";

// A tool with a `pointCount` ends by itself.
export const TOOLS = {
  adjust: { title: "Adjust", shortcut: "V", hint: "Drag a handle. A double click removes a vertex." },
  box: { title: "Draw a box", shortcut: "B", pointCount: 2, hint: "Drag, or mark two opposite corners." },
  polygon: { title: "Draw a polygon", shortcut: "P", hint: "Mark the outline, then finish." },
  line: { title: "Draw a crack line", shortcut: "L", hint: "Mark points along the crack, then finish." },
  cut: {
    title: "Cut the finding in two",
    shortcut: "/",
    pointCount: 2,
    hint: "Mark two points of the cut.",
    needsServer: true,
  },
  distance: {
    title: "Scale from two points",
    shortcut: "S",
    pointCount: 2,
    hint: "Mark the ends of a known length.",
    needsServer: true,
  },
  rectangle: {
    title: "Scale from four corners",
    shortcut: "K",
    pointCount: 4,
    hint: "Mark a rectangle's corners, in order.",
    needsServer: true,
  },
};
// `replacedKey` is that of the finding that is being redrawn, and `label` that of a new one.
export const tool = { name: null, points: [], label: null, replacedKey: null, usesCrosshair: false, pointer: null };
// The finding that the viewer was last moved to. One that is selected in the viewer is in sight already.
export const framing = { id: null };

let drag = null;

export const isPlacingPoints = () => tool.name !== null && tool.name !== "adjust";
export const createsFinding = () => ["box", "polygon", "line"].includes(tool.name) && !tool.replacedKey;

export function selectTool(name, { replacedKey = null, usesCrosshair = false } = {}) {
  if (!viewer.image || (TOOLS[name]?.needsServer && !isServed)) return;
  if ((name === "adjust" || name === "cut") && !getCurrentFinding()) return showToast("Select a finding first.");
  const names = survey.classes.map((entry) => entry.name);
  const candidates = [position.label, tool.label, ...names].filter(Boolean);
  const label = candidates.find((candidate) => name === "box" || isThin(candidate) === (name === "line")) ?? names[0];
  Object.assign(tool, { name, points: [], label, replacedKey, usesCrosshair, pointer: null });
  drag = null;
  if (name) viewer.api.canvas.focus({ preventScroll: true });
  requestRender();
}

function selectInViewer(key) {
  navigate({ finding: key });
  framing.id = getCurrentFinding()?.id ?? viewer.image.name;
}

function saveGeometry(finding, geometry) {
  if (geometry) editFindings([finding], "reshaped", () => ({ ...geometry, status: "accepted" }));
}

export function finishTool() {
  const { name, points, label, replacedKey } = tool;
  if (!isPlacingPoints()) return selectTool(null);
  if (points.length < (TOOLS[name].pointCount ?? 0)) return;
  if (name === "cut") runCommand("Cut", { number: getCurrentFinding()?.number, line: points.flat() });
  else if (name === "distance" || name === "rectangle") askForScale(viewer.image, points);
  else {
    const geometry = buildGeometry(name, points, viewer.image.size);
    if (!geometry) {
      if (name === "box") tool.points = [];
      return showToast(`These points do not make a ${name}.`);
    }
    if (replacedKey) saveGeometry(findFinding(viewer.image, replacedKey), geometry);
    else selectInViewer(addFinding(viewer.image, { ...geometry, labels: [label] }));
  }
  selectTool(null);
}

// A second click on the last point finishes, as does one on the first point of a polygon.
export function addPoint(target = getCenterPoint()) {
  const [point, { name, points }] = [clampPoint(target, viewer.image.size), tool];
  const isNear = (other, radius) => other && measureDistance(point, other) < radius * getUnit();
  if (isNear(points.at(-1), 4) || (name === "polygon" && points.length > 2 && isNear(points[0], 9))) {
    return finishTool();
  }
  points.push(point);
  if (points.length === TOOLS[name].pointCount) finishTool();
  requestRender();
}

export function removeLastPoint() {
  tool.points.pop();
  requestRender();
}

function listVisibleFindings() {
  const current = getCurrentFinding();
  return layers.overlay
    ? listFindings(viewer.image).filter((finding) => finding === current || passesFilters(finding))
    : [];
}

function findHandle(point, pointerType) {
  const finding = getCurrentFinding();
  if (!finding || tool.name !== "adjust") return null;
  const getDistance = (handle) => measureDistance(handle.point, point) / getUnit();
  const handles = listHandles(finding, viewer.image.size).sort((a, b) => getDistance(a) - getDistance(b));
  return getDistance(handles[0]) < (pointerType === "touch" ? 22 : 10) ? handles[0] : null;
}

function handlePress({ position: screenPoint, originalEvent }) {
  const point = toImagePoint(screenPoint);
  const handle = findHandle(point, originalEvent.pointerType);
  viewer.api.canvas.focus({ preventScroll: true });
  tool.usesCrosshair = false;
  drag = handle || (tool.name === "box" && !tool.points.length)
    ? { handle, start: point, finding: getCurrentFinding() }
    : null;
}

function handleDrag(event) {
  if (!drag) return;
  event.preventDefaultAction = true;
  const point = toImagePoint(event.position);
  if (!drag.end && measureDistance(point, drag.start) < 6 * getUnit()) return;
  drag.end = clampPoint(point, viewer.image.size);
  drag.geometry = drag.handle?.moveTo(drag.end) ?? drag.geometry;
  redrawOverlay();
}

function handleRelease() {
  const { handle, start, end, finding, geometry } = drag ?? {};
  drag = null;
  if (end && handle) saveGeometry(finding, geometry);
  else if (end) {
    tool.points = [clampPoint(start, viewer.image.size), end];
    finishTool();
  }
  requestRender();
}

function handleClick({ position: screenPoint, quick }) {
  if (!quick || tool.name === "adjust") return;
  const [x, y] = toImagePoint(screenPoint);
  if (isPlacingPoints()) return addPoint([x, y]);
  const margin = 10 * getUnit();
  const isHit = ({ xyxy: [x1, y1, x2, y2] }) =>
    x > x1 - margin && x < x2 + margin && y > y1 - margin && y < y2 + margin;
  const [smallest] = listVisibleFindings().filter(isHit).sort((a, b) => measureArea(a.xyxy) - measureArea(b.xyxy));
  if (smallest) selectInViewer(smallest.key);
}

function drawHandle(context, [x, y], unit, radius) {
  context.beginPath();
  context.arc(x, y, radius * unit, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: "#ffffff", strokeStyle: "#11151b", lineWidth: 1.5 * unit });
  context.fill();
  context.stroke();
}

function drawGuide(context, pathText, unit) {
  for (const [strokeStyle, width] of [["#11151bcc", 3.5], ["#ffe14d", 1.5]]) {
    Object.assign(context, { strokeStyle, lineWidth: width * unit, lineJoin: "round" }).stroke(new Path2D(pathText));
  }
}

function drawToolState(context, unit) {
  const cursor = tool.usesCrosshair ? getCenterPoint() : tool.pointer && toImagePoint(tool.pointer);
  const points = drag?.end ? [drag.start, drag.end] : [...tool.points, cursor].filter(Boolean);
  if (points.length > 1) {
    const [[x1, y1], [x2, y2]] = points;
    const kind = tool.name === "polygon" || tool.name === "rectangle" ? "polygon" : "line";
    drawGuide(
      context,
      tool.name === "box" ? `M${x1} ${y1}H${x2}V${y2}H${x1}z` : formatShapePath({ kind, points }),
      unit,
    );
  }
  for (const point of tool.points) drawHandle(context, point, unit, 4);
  if (tool.usesCrosshair) {
    const arms = [[1, 0], [-1, 0], [0, 1], [0, -1]].map(([x, y]) =>
      `M${cursor}m${4 * x * unit} ${4 * y * unit}l${14 * x * unit} ${14 * y * unit}`
    );
    drawGuide(context, arms.join(""), unit);
  }
}

function paintScene(context, unit) {
  const current = getCurrentFinding();
  const edited = current && { ...current, ...drag?.geometry };
  const findings = listVisibleFindings().filter((finding) => finding !== current);
  if (edited && layers.overlay) findings.push(edited);
  for (const finding of findings) drawFinding(context, finding, unit, { isCurrent: finding === edited });
  for (const finding of layers.boxes ? findings : []) drawCaption(context, finding, unit, finding === edited);
  if (isPlacingPoints()) drawToolState(context, unit);
  else if (tool.name && edited) {
    const [x1, y1, x2, y2] = edited.xyxy;
    drawGuide(context, edited.shape ? formatShapePath(edited.shape) : `M${x1} ${y1}H${x2}V${y2}H${x1}z`, unit);
    for (const { point, isMidpoint } of listHandles(edited, viewer.image.size)) {
      drawHandle(context, point, unit, isMidpoint ? 3 : 5.5);
    }
  }
}

export function installTools() {
  createViewer(paintScene);
  const cancelDrag = () => (drag = null);
  viewer.api.addHandler("canvas-press", handlePress);
  viewer.api.addHandler("canvas-drag", handleDrag);
  viewer.api.addHandler("canvas-release", handleRelease);
  viewer.api.addHandler("canvas-click", handleClick);
  viewer.api.addHandler("canvas-double-click", ({ position: screenPoint }) => {
    saveGeometry(getCurrentFinding(), findHandle(toImagePoint(screenPoint))?.remove?.());
  });
  // A second finger begins a pinch, and the system can take a touch away. Neither may store a shape.
  viewer.api.addHandler("canvas-pinch", cancelDrag);
  viewer.node.addEventListener("pointerdown", (event) => event.isPrimary || cancelDrag(), true);
  viewer.node.addEventListener("pointercancel", cancelDrag, true);
  viewer.node.addEventListener("pointermove", ({ clientX, clientY, pointerType }) => {
    const { left, top } = viewer.node.getBoundingClientRect();
    tool.pointer = pointerType === "touch" ? null : { x: clientX - left, y: clientY - top };
    if (isPlacingPoints()) redrawOverlay();
  }, true);
}
