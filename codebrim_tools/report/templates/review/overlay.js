// Drawing findings on a canvas whose transform maps the image's pixels.

import { Path2D } from "./browser.js";
import { getDetails } from "./server.js";
import { formatNumber, getColor, isListed, isThin } from "./survey.js";

const CRACK_CLEARANCE = 7; // screen pixels between a crack and the line around it
export const layers = { overlay: true, masks: true, boxes: true, contrast: false };

export function formatShapePath({ kind, points }) {
  return `M${points.join("L")}${kind === "polygon" ? "z" : ""}`;
}

// The SVG path of a finding's mask, or null. `isClipped` says that only its part in the finding's box applies.
export function getOutline(finding) {
  const details = getDetails(finding);
  if (finding.shape && !(details?.isCurrent && details.outline && (finding.shape.kind === "line" || finding.part))) {
    return { path: formatShapePath(finding.shape), offset: 0 };
  }
  // A crack's mask does not apply to an area class, nor the reverse.
  const isApplicable = details?.isCurrent ||
    (!details?.shape && finding.labels.some((label) => details?.labels.map(isThin).includes(isThin(label))));
  // A stored outline joins the centers of pixels.
  return details?.outline && isApplicable
    ? { path: details.outline, offset: 0.5, isClipped: !details.isCurrent }
    : null;
}

// Call it before drawing anything else there, since it erases the canvas over the crack.
function drawCrackBorder(context, path, unit, lineWidth, isOpen) {
  context.lineWidth = 2 * (CRACK_CLEARANCE + lineWidth) * unit;
  context.stroke(path);
  context.save();
  Object.assign(context, {
    globalCompositeOperation: "destination-out",
    globalAlpha: 1,
    lineWidth: 2 * CRACK_CLEARANCE * unit,
  });
  context.stroke(path);
  if (!isOpen) context.fill(path);
  context.restore();
}

function drawMask(context, finding, outline, unit, lineWidth) {
  const [[x1, y1, x2, y2], path, isOpen] = [finding.xyxy, new Path2D(outline.path), !outline.path.endsWith("z")];
  context.save();
  if (outline.isClipped) context.clip(new Path2D(`M${x1} ${y1}H${x2}V${y2}H${x1}z`));
  context.translate(outline.offset, outline.offset);
  if (isOpen || finding.labels.every(isThin)) drawCrackBorder(context, path, unit, lineWidth, isOpen);
  else {
    context.stroke(path);
    context.globalAlpha *= 0.14;
    context.fill(path, "evenodd");
  }
  context.restore();
}

// `unit` is the size of a screen pixel, in pixels of the image. No line covers a crack.
export function drawFinding(
  context,
  finding,
  unit,
  { isCurrent = true, hasBox = layers.boxes, hasMask = layers.masks } = {},
) {
  const [outline, color, lineWidth] = [
    hasMask && getOutline(finding),
    getColor(finding.labels[0]),
    isCurrent ? 2 : 1.25,
  ];
  context.save();
  Object.assign(context, {
    strokeStyle: color,
    fillStyle: color,
    lineJoin: "round",
    lineCap: "round",
    lineWidth: lineWidth * unit,
  });
  context.globalAlpha = isCurrent ? 1 : isListed(finding) ? 0.75 : 0.4;
  if (outline) drawMask(context, finding, outline, unit, lineWidth);
  if (hasBox && (isCurrent || !outline)) {
    const [x1, y1, x2, y2] = finding.xyxy;
    const margin = (finding.labels.every(isThin) && outline ? CRACK_CLEARANCE + 5 : lineWidth / 2) * unit;
    if (outline) Object.assign(context, { strokeStyle: "#ffffffcc", lineWidth: unit });
    if (!isListed(finding)) context.setLineDash([6 * unit, 5 * unit]);
    context.strokeRect(x1 - margin, y1 - margin, x2 - x1 + 2 * margin, y2 - y1 + 2 * margin);
  }
  context.restore();
}

export function drawCaption(context, finding, unit, isCurrent) {
  const text = isCurrent ? `${formatNumber(finding)}  ${finding.labels.join(", ")}` : String(finding.number ?? "new");
  context.save();
  context.translate(finding.xyxy[0], finding.xyxy[1]);
  context.scale(unit, unit);
  context.translate(finding.labels.every(isThin) ? -13 : -2, finding.labels.every(isThin) ? -32 : -22);
  context.font = "600 12px Inter, system-ui, sans-serif";
  context.fillStyle = isCurrent ? "#11151b" : "#11151bb8";
  context.fillRect(0, 0, context.measureText(text).width + 15, 19);
  context.fillStyle = getColor(finding.labels[0]);
  context.fillRect(0, 0, 4, 19);
  context.fillStyle = "#ffffff";
  context.fillText(text, 9, 14);
  context.restore();
}
