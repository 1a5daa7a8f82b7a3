// The entry point, both of the served application and of report.html.

import { document } from "./browser.js";
import { compareSurveys, renderChangesView } from "./changes_view.js";
import { notices, renderDialog, renderEmptyState } from "./controls.js";
import { h, patchChildren, requestRender, setPageRenderer } from "./dom.js";
import { saveDraft } from "./drafts.js";
import { renderElementsView } from "./elements_view.js";
import { renderGridView } from "./grid_view.js";
import { renderBanner, renderHeader } from "./header.js";
import { renderImagesView } from "./images_view.js";
import { installKeyboard } from "./keyboard.js";
import { renderMapView } from "./map_view.js";
import { renderMergesView } from "./merges_view.js";
import { position, readFragment, restorePosition, savePosition } from "./navigation.js";
import { outbox, readStoredBatch, readStoredBatches } from "./outbox.js";
import { layers } from "./overlay.js";
import { clearPrintout, layOutPrintout } from "./printout.js";
import { renderReportView } from "./report_view.js";
import { renderReviewView } from "./review_view.js";
import { fetchJson, startPolling } from "./server.js";
import { updateSummary } from "./summary.js";
import { embeddedData, isServed, loadIndex, survey } from "./survey.js";
import { installTools } from "./tools.js";

const VIEWS = new Map([
  ["review", { title: "Review", render: renderReviewView }],
  ["grid", { title: "Grid", render: renderGridView }],
  ["images", { title: "Images", render: renderImagesView }],
  ["map", { title: "Map", render: renderMapView }],
  ["merges", { title: "Merges", render: renderMergesView, needsServer: true }],
  ["changes", { title: "Changes", render: renderChangesView, onOpen: compareSurveys, needsServer: true }],
  ["elements", { title: "Elements", render: renderElementsView, needsServer: true }],
  ["report", { title: "Report", render: renderReportView, onOpen: updateSummary }],
].filter(([, { needsServer }]) => isServed || !needsServer));
const root = document.getElementById("application");
let shownView = null;

function renderApplication() {
  if (!VIEWS.has(position.view)) position.view = "review";
  const [view, { toast }] = [VIEWS.get(position.view), notices];
  if (view !== shownView) view.onOpen?.();
  shownView = view;
  document.title = [survey.heading.structure, isServed ? "Review" : "Inspection report"].filter(Boolean).join(" · ");
  patchChildren(root, [
    renderHeader(VIEWS),
    renderBanner(),
    h("main", { key: position.view, class: layers.contrast && "contrast" }, view.render()),
    h("div", { role: "status" }, toast && h("p", { class: `toast${toast.isError ? " failure" : ""}` }, toast.text)),
    renderDialog(),
  ]);
}

function saveBeforeLeaving() {
  saveDraft();
  savePosition();
}

function installListeners() {
  addEventListener("popstate", () => readFragment(location.hash));
  addEventListener("storage", ({ key, newValue }) => {
    if (newValue) readStoredBatch(key);
    requestRender();
  });
  addEventListener("pagehide", saveBeforeLeaving);
  document.addEventListener("visibilitychange", saveBeforeLeaving);
  addEventListener("beforeunload", (event) => {
    document.activeElement.blur();
    saveBeforeLeaving();
    if (isServed ? outbox.batches.size : outbox.unstoredKeys.size) event.preventDefault();
  });
  addEventListener("beforeprint", layOutPrintout);
  addEventListener("afterprint", clearPrintout);
}

try {
  loadIndex(embeddedData?.index ?? await fetchJson("index"));
  readStoredBatches();
  installTools();
  installKeyboard();
  installListeners();
  setPageRenderer(renderApplication);
  restorePosition();
  if (isServed) startPolling();
} catch (error) {
  patchChildren(root, [renderEmptyState("The survey could not be opened", error.message)]);
  throw error;
}
