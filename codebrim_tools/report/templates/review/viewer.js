// The zoomable image. OpenSeadragon's viewport coordinates are the pixels of the original.

import { document, Image, ResizeObserver } from "./browser.js";
import { requestRender } from "./dom.js";
import { getPreviewUrl, getRegionUrl } from "./pictures.js";
import { requestDetails } from "./server.js";
import { isServed } from "./survey.js";

const { OpenSeadragon } = globalThis;
const PREVIEW_SIZE = 1024;
const TILE_SIZE = 512;
const MAX_FINDING_ZOOM = 2; // screen pixels for each pixel of the original
// `api` is OpenSeadragon's viewer. `lacksOriginal` is true once a tile of `image` has failed.
export const viewer = { node: document.createElement("div"), api: null, image: null, lacksOriginal: false };

const overlayCanvas = Object.assign(document.createElement("canvas"), { className: "overlay" });
const prefetchedDigests = new Set();
let paintOverlay;
let pendingRegion = null; // to be shown once the viewer has a size

export function createViewer(onPaint) {
  const gestures = { clickToZoom: false, dblClickToZoom: false, flickEnabled: false, pinchRotate: false };
  viewer.node.className = "canvas";
  viewer.api = OpenSeadragon({
    element: viewer.node,
    drawer: "canvas",
    showNavigationControl: false,
    keyboardNavEnabled: false,
    preserveViewport: true,
    autoResize: false,
    immediateRender: true,
    imageLoaderLimit: 4, // leaves connections for decisions
    animationTime: globalThis.matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : 0.3,
    maxZoomPixelRatio: 16,
    minZoomImageRatio: 0.8,
    visibilityRatio: 0.4,
    zoomPerScroll: 1.35,
    clickTimeThreshold: 1000,
    gestureSettingsMouse: gestures,
    gestureSettingsTouch: gestures,
    gestureSettingsPen: gestures,
  });
  paintOverlay = onPaint;
  viewer.api.canvas.append(overlayCanvas);
  viewer.api.canvas.setAttribute("role", "application");
  viewer.api.canvas.setAttribute("aria-label", "Image");
  viewer.api.addHandler("viewport-change", redrawOverlay);
  viewer.api.addHandler("tile-load-failed", ({ tiledImage }) => {
    viewer.lacksOriginal ||= tiledImage.source.digest === viewer.image?.digest;
    requestRender();
  });
  new ResizeObserver(resizeViewer).observe(viewer.node);
}

function resizeViewer() {
  const [{ clientWidth, clientHeight }, { viewport }] = [viewer.node, viewer.api];
  const previousSize = viewport.getContainerSize();
  if (!clientWidth || !clientHeight || (clientWidth === previousSize.x && clientHeight === previousSize.y)) return;
  const [center, unit] = [viewport.getCenter(), viewport.getBounds().width / previousSize.x];
  viewport.resize(new OpenSeadragon.Point(clientWidth, clientHeight), false);
  if (pendingRegion) showRegion(pendingRegion, true);
  else viewport.panTo(center, true).zoomTo(1 / (unit * clientWidth), null, true);
  viewer.api.forceRedraw();
  redrawOverlay();
}

// The size of a screen pixel, in pixels of the image.
export const getUnit = () => viewer.api.viewport.getBounds(true).width / viewer.api.viewport.getContainerSize().x;

export function toImagePoint({ x, y }) {
  const point = viewer.api.viewport.pointFromPixel(new OpenSeadragon.Point(x, y), true);
  return [point.x, point.y];
}

export function getCenterPoint() {
  const { x, y } = viewer.api.viewport.getCenter();
  return [x, y];
}

export function redrawOverlay() {
  if (!viewer.image || !viewer.node.isConnected) return;
  const [{ viewport }, { devicePixelRatio }] = [viewer.api, globalThis];
  const [size, bounds, scale] = [viewport.getContainerSize(), viewport.getBounds(true), devicePixelRatio / getUnit()];
  const [width, height] = [size.x, size.y].map((extent) => Math.round(extent * devicePixelRatio));
  if (overlayCanvas.width !== width || overlayCanvas.height !== height) Object.assign(overlayCanvas, { width, height });
  const context = overlayCanvas.getContext("2d");
  context.reset();
  context.setTransform(scale, 0, 0, scale, -bounds.x * scale, -bounds.y * scale);
  paintOverlay(context, getUnit());
}

function createTileSource(image) {
  const [width, height] = image.size;
  const maxLevel = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / TILE_SIZE)));
  const getTileUrl = (level, column, row) => {
    const side = TILE_SIZE * 2 ** (maxLevel - level);
    const region = [
      column * side,
      row * side,
      Math.min((column + 1) * side, width),
      Math.min((row + 1) * side, height),
    ];
    return getRegionUrl(image, region, TILE_SIZE / side);
  };
  return { width, height, tileSize: TILE_SIZE, minLevel: 0, maxLevel, getTileUrl, digest: image.digest };
}

function createPreviewSource(image) {
  const scale = Math.min(1, PREVIEW_SIZE / Math.max(...image.size));
  const [width, height] = image.size.map((extent) => Math.max(1, Math.round(extent * scale)));
  return { width, height, tileSize: PREVIEW_SIZE, minLevel: 0, maxLevel: 0, getTileUrl: () => getPreviewUrl(image) };
}

// The preview appears at once, and the original's tiles cover it as they arrive.
export function showImage(image) {
  const isShown = viewer.image?.digest === image.digest;
  viewer.image = image;
  if (isShown) return false;
  viewer.lacksOriginal = false;
  viewer.api.close();
  for (const tileSource of [getPreviewUrl(image) && createPreviewSource(image), isServed && createTileSource(image)]) {
    const success = ({ item }) => viewer.image.digest !== image.digest && viewer.api.world.removeItem(item);
    if (tileSource) viewer.api.addTiledImage({ tileSource, width: image.size[0], success });
  }
  return true;
}

export function showRegion(region, isImmediate = false) {
  pendingRegion = region;
  if (!viewer.node.clientWidth) return;
  resizeViewer();
  pendingRegion = null;
  const [x1, y1, x2, y2] = region;
  viewer.api.viewport.fitBounds(new OpenSeadragon.Rect(x1, y1, x2 - x1, y2 - y1), isImmediate);
}

export const showWholeImage = (isImmediate) => showRegion([0, 0, ...viewer.image.size], isImmediate);

// With some context, and without more space around the image than is needed.
export function showBox([x1, y1, x2, y2], isImmediate) {
  const [size, { clientWidth, clientHeight }] = [viewer.image.size, viewer.node];
  const getUnitToFit = (width, height) => Math.max(width / (clientWidth || 1), height / (clientHeight || 1));
  const maxZoom = isServed ? MAX_FINDING_ZOOM : MAX_FINDING_ZOOM * Math.min(1, PREVIEW_SIZE / Math.max(...size));
  const unit = Math.min(Math.max(1.35 * getUnitToFit(x2 - x1, y2 - y1), 1 / maxZoom), 1.08 * getUnitToFit(...size));
  const [[left, right], [top, bottom]] = [[x1 + x2, clientWidth], [y1 + y2, clientHeight]].map(
    ([sum, pixelCount], axis) => {
      const [radius, slack] = [(unit * (pixelCount || 1)) / 2, 40 * unit];
      const isWhole = 2 * radius >= size[axis] + 2 * slack;
      const center = isWhole
        ? size[axis] / 2
        : Math.min(Math.max(sum / 2, radius - slack), size[axis] - radius + slack);
      return [center - radius, center + radius];
    },
  );
  showRegion([left, top, right, bottom], isImmediate);
}

export function zoomBy(factor) {
  viewer.api.viewport.zoomBy(factor).applyConstraints();
}

// `offsets` are in screen pixels.
export function panBy(...offsets) {
  viewer.api.viewport.panBy(new OpenSeadragon.Point(...offsets.map((offset) => offset * getUnit())), true);
}

// Reading one pixel makes the server decode the original.
export function prefetchImages(images) {
  for (const image of images.filter(({ digest }) => !prefetchedDigests.has(digest))) {
    requestDetails(image);
    const urls = [getPreviewUrl(image), isServed && `${getRegionUrl(image, [0, 0, 1, 1], 1)}?${Date.now()}`];
    for (const src of urls.filter(Boolean)) Object.assign(new Image(), { src });
  }
  prefetchedDigests.clear();
  for (const { digest } of images) prefetchedDigests.add(digest);
}
