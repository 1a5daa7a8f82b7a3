// The cameras' positions, on a plane in meters. It has no base map, so it needs no network.

import { ResizeObserver } from "./browser.js";
import { formatCount, formatQuantity, renderButton, renderEmptyState, renderIconButton } from "./controls.js";
import { h, requestRender } from "./dom.js";
import { renderElementSelect, summarizeImage } from "./image_controls.js";
import { getCurrentImage, navigate, openImage } from "./navigation.js";
import { getPreviewUrl, renderPicture } from "./pictures.js";
import { survey } from "./survey.js";

const METERS_PER_DEGREE = 111_320;
const METERS_PER_FOOT = 0.3048;
const MAP_LEGEND = { open: "Findings to review", accepted: "All findings reviewed", clean: "No findings" };
// `offset` is in meters from the center of all points, and `size` in screen pixels.
const mapView = { zoom: 1, offset: [0, 0], size: [800, 600] };
const mapObserver = new ResizeObserver(([{ contentRect }]) =>
  contentRect.width && moveMap({ size: [contentRect.width, contentRect.height] })
);

function moveMap(changes) {
  Object.assign(mapView, changes);
  requestRender();
}

const zoomMap = (factor) => moveMap({ zoom: Math.min(Math.max(mapView.zoom * factor, 0.5), 4096) });

// Meters to the east and to the south of the first position.
function projectPositions(images) {
  const [latitude, longitude] = images[0].position;
  const wrapDegrees = (degrees) => ((degrees + 540) % 360) - 180;
  return images.map(({ position: [north, east] }) => [
    wrapDegrees(east - longitude) * METERS_PER_DEGREE * Math.cos((latitude * Math.PI) / 180),
    (latitude - north) * METERS_PER_DEGREE,
  ]);
}

function renderScaleBar(pixelsPerMeter) {
  const [unit, pixelsPerUnit] = survey.units === "us"
    ? ["ft", pixelsPerMeter * METERS_PER_FOOT]
    : ["m", pixelsPerMeter];
  const magnitude = 10 ** Math.floor(Math.log10(140 / pixelsPerUnit));
  const length = [5, 2, 1].map((factor) => factor * magnitude).find((value) => value * pixelsPerUnit <= 140);
  const y = mapView.size[1] - 20;
  return [
    h("path", { d: `M20 ${y - 6}v6h${length * pixelsPerUnit}v-6` }),
    h("text", { x: 26, y: y - 10 }, `${formatQuantity(length)} ${unit}`),
  ];
}

function renderPlot(images, current, selectImage) {
  const [points, { size, zoom, offset }] = [projectPositions(images), mapView];
  const ranges = [0, 1].map((axis) => points.map((point) => point[axis])).map((
    values,
  ) => [Math.min(...values), Math.max(...values)]);
  const pixelsPerMeter = zoom *
    Math.min(...ranges.map(([low, high], axis) => (0.8 * size[axis]) / Math.max(high - low, 5)));
  const toScreen = (point) =>
    point.map((value, axis) =>
      (value - (ranges[axis][0] + ranges[axis][1]) / 2 - offset[axis]) * pixelsPerMeter + size[axis] / 2
    );
  const renderPoint = (image, index) => {
    const [cx, cy] = toScreen(points[index]);
    const className = `${summarizeImage(image).status}${image === current ? " current" : ""}`;
    const attributes = {
      cx,
      cy,
      r: images.length > 200 ? 5 : 9,
      class: className,
      onclick: () => selectImage(image),
      ondblclick: () => openImage(image),
    };
    return h("circle", attributes, h("title", {}, image.name));
  };
  const onpointermove = ({ buttons, movementX, movementY }) =>
    buttons &&
    moveMap({ offset: [movementX, movementY].map((pixels, axis) => mapView.offset[axis] - pixels / pixelsPerMeter) });
  const onwheel = (event) => {
    event.preventDefault();
    zoomMap(event.deltaY < 0 ? 1.3 : 1 / 1.3);
  };
  return h(
    "div",
    { class: "plot", ref: (node) => node.isObserved ||= !mapObserver.observe(node) },
    h(
      "svg",
      {
        role: "img",
        "aria-label": `Positions of ${formatCount(images.length, "camera")}, north up`,
        onpointermove,
        onwheel,
      },
      h(
        "g",
        { class: "axes" },
        renderScaleBar(pixelsPerMeter),
        h("path", { d: "M28 62V36m-6 8l6-8 6 8" }),
        h("text", { x: 23, y: 28 }, "N"),
      ),
      h("g", {}, images.map(renderPoint)),
    ),
    h(
      "div",
      { class: "row" },
      renderIconButton("zoomOut", "Zoom out", () => zoomMap(1 / 2)),
      renderIconButton("zoomIn", "Zoom in", () => zoomMap(2)),
      renderIconButton("fit", "All positions", () => moveMap({ zoom: 1, offset: [0, 0] })),
    ),
  );
}

export function renderMapView() {
  const images = survey.images.filter((image) => image.position);
  if (!images.length) {
    return renderEmptyState("No image has a position", "Positions come from the GPS tags in EXIF or XMP.");
  }
  const current = images.includes(getCurrentImage()) ? getCurrentImage() : images[0];
  const selectImage = (image) => navigate({ image: image.name, finding: "" });
  const renderStep = (icon, label, offset) =>
    renderIconButton(icon, label, () => selectImage(images.at((images.indexOf(current) + offset) % images.length)));
  const renderLegendEntry = ([status, text]) =>
    h("li", {}, h("svg", { viewBox: "0 0 16 16" }, h("circle", { cx: 8, cy: 8, r: 6, class: status })), text);
  return h(
    "div",
    { class: "map" },
    renderPlot(images, current, selectImage),
    h(
      "aside",
      { class: "panel", "aria-label": "Image" },
      h(
        "section",
        {},
        h(
          "div",
          { class: "row" },
          renderStep("previous", "Previous image", -1),
          renderStep("next", "Next image", 1),
          renderButton("Open", () => openImage(current), { class: "primary push" }),
        ),
        h("div", { class: "crop wide" }, renderPicture(getPreviewUrl(current), { class: "whole" })),
        h("h2", {}, current.name),
        h("p", { class: "quiet" }, summarizeImage(current).text),
        h("p", { class: "quiet" }, current.position.map((degrees) => degrees.toFixed(6)).join(", ")),
        renderElementSelect([current]),
      ),
      h(
        "section",
        {},
        h("ul", { class: "legend" }, Object.entries(MAP_LEGEND).map(renderLegendEntry)),
        h(
          "p",
          { class: "quiet" },
          `${images.length} of ${
            formatCount(survey.images.length, "image")
          } have a position. It is the camera's, not the defect's.`,
        ),
      ),
    ),
  );
}
