// The URLs of previews and regions, and square close-ups.

import { h } from "./dom.js";
import { isEqual } from "./fields.js";
import { drawFinding, getOutline, layers } from "./overlay.js";
import { connection } from "./server.js";
import { isServed } from "./survey.js";

const CROP_SIZE = 512; // pixels of a close-up that is read from the original
const MIN_CROP_EXTENT = 192;
const CROP_DISPLAY_SIZE = 240;

const getImageUrl = ({ digest, isPrevious }) => `${isPrevious ? "previous" : "images"}/${digest}`;

export function getPreviewUrl(image) {
  return isServed ? `${getImageUrl(image)}/preview.jpg` : image.preview && getPictureUrl(image, image.preview);
}

export function getPictureUrl(image, fileName) {
  return `${isServed ? `${getImageUrl(image)}/` : ""}pictures/${encodeURIComponent(fileName)}`;
}

// `region` is in pixels of the original, and is sent at `scale` times that size.
export function getRegionUrl(image, region, scale) {
  const size = [region[2] - region[0], region[3] - region[1]].map((extent) => Math.max(1, Math.ceil(extent * scale)));
  return `${getImageUrl(image)}/${region}/${size}.jpg`;
}

// [left, top, side] of a square around `xyxy`, inside the image where it fits.
export function computeCropWindow({ size }, [x1, y1, x2, y2]) {
  const side = Math.round(Math.max(1.25 * (x2 - x1), 1.25 * (y2 - y1), MIN_CROP_EXTENT));
  const getOrigin = (center, extent) =>
    Math.round(side > extent ? (extent - side) / 2 : Math.min(Math.max(center - side / 2, 0), extent - side));
  return [getOrigin((x1 + x2) / 2, size[0]), getOrigin((y1 + y2) / 2, size[1]), side];
}

export function renderPicture(src, attributes = {}) {
  const onerror = ({ target }) => (target.hidden = true);
  return src && h("img", { key: src, src, alt: "", draggable: "false", onerror, ...attributes });
}

// The preview is shown until the region of the original arrives. A thumbnail has only a stored picture.
export function renderCrop(finding, { isThumbnail = false } = {}) {
  const { image, xyxy, box } = finding;
  const hasStoredCrop = box?.crop && image.preview && !finding.shape && isEqual(box.xyxy, xyxy);
  if (hasStoredCrop && (isThumbnail || !isServed)) {
    return h(
      "div",
      { class: "crop", key: "stored" },
      renderPicture(getPictureUrl(image, box.crop), { class: "whole" }),
    );
  }
  const [left, top, side] = computeCropWindow(image, xyxy);
  const renderRegion = (url, [x1, y1, x2, y2]) => {
    const [x, y, width, height] = [x1 - left, y1 - top, x2 - x1, y2 - y1].map((value) => (100 * value) / side);
    return renderPicture(url, { style: `left:${x}%;top:${y}%;width:${width}%;height:${height}%`, loading: "lazy" });
  };
  const region = [left, top, left + side, top + side].map((value, index) =>
    Math.min(Math.max(value, 0), image.size[index % 2])
  );
  const drawOverlay = (canvas) => {
    const inputs = JSON.stringify([xyxy, finding.labels, finding.status, getOutline(finding), layers]);
    if (canvas.drawnInputs === inputs) return;
    const [context, scale] = [Object.assign(canvas, { drawnInputs: inputs }).getContext("2d"), CROP_SIZE / side];
    context.reset();
    context.setTransform(scale, 0, 0, scale, -left * scale, -top * scale);
    if (layers.overlay) {
      drawFinding(context, finding, side / CROP_DISPLAY_SIZE, { hasBox: !(layers.masks && getOutline(finding)) });
    }
  };
  const hasOriginal = isServed && !isThumbnail && !connection.problem;
  return h(
    "div",
    { class: "crop" },
    renderRegion(getPreviewUrl(image), [0, 0, ...image.size]),
    hasOriginal && renderRegion(getRegionUrl(image, region, Math.min(1, CROP_SIZE / side)), region),
    !isThumbnail && h("canvas", { width: CROP_SIZE, height: CROP_SIZE, ref: drawOverlay }),
  );
}
