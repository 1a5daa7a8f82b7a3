// Every image, with its progress and its element.

import { formatCount, paginate, renderButton, renderEmptyState, renderInput, renderSelect } from "./controls.js";
import { setChecked } from "./decisions.js";
import { h } from "./dom.js";
import { listImageWarnings, renderElementSelect, summarizeImage } from "./image_controls.js";
import { getCurrentImage, navigate, openImage, position } from "./navigation.js";
import { getPreviewUrl, renderPicture } from "./pictures.js";
import { imageSelection } from "./selection.js";
import { isChecked, isServed, survey } from "./survey.js";

const IMAGE_PAGE_SIZE = 60;
const IMAGE_FILTERS = new Map([
  ["all", ["All images", () => true]],
  ["incomplete", ["Not marked complete", (image) => !isChecked(image)]],
  ["clean", ["Without findings", (image) => !image.failure && summarizeImage(image).status === "clean"]],
  ["retake", ["To take again", (image) => image.qualityIssues.length > 0]],
  ["unfamiliar", ["Unfamiliar to the model", (image) => image.isUnfamiliar]],
  ["unscaled", ["Without a scale", (image) => !image.scale]],
  ["unassigned", ["Without an element", (image) => !survey.imageElements.has(image.name)]],
]);

function renderImageCard(image) {
  const element = survey.imageElements.get(image.name);
  return [
    h("div", { class: "crop wide" }, renderPicture(getPreviewUrl(image), { class: "whole", loading: "lazy" })),
    element && h("span", { class: "badge" }, element),
    h("b", { class: "full", title: image.name }, image.name),
    h("small", {}, summarizeImage(image).text),
    listImageWarnings(image).map((text) => h("small", { class: "caution" }, text)),
  ];
}

export function renderImagesView() {
  const [, matches] = IMAGE_FILTERS.get(position.images) ?? IMAGE_FILTERS.get("all");
  const images = survey.images.filter((image) =>
    matches(image) && image.name.toLowerCase().includes(position.search.toLowerCase())
  );
  const [current, selected] = [getCurrentImage(), imageSelection.filterItems(images)];
  const onMove = (image) => navigate({ image: image.name, finding: "" });
  const pageIndex = Math.floor(Math.max(images.indexOf(current), 0) / IMAGE_PAGE_SIZE);
  const { pageItems, pager } = paginate(
    images,
    IMAGE_PAGE_SIZE,
    pageIndex,
    (index) => onMove(images[index * IMAGE_PAGE_SIZE]),
  );
  const targets = selected.length ? selected : images.filter((image) => image === current);
  const isComplete = targets.length > 0 && targets.every(isChecked);
  const options = { current, onMove, onOpen: openImage, renderContent: renderImageCard };
  return [
    h(
      "div",
      { class: "bar", role: "group", "aria-label": "Filters" },
      renderSelect(
        "Show",
        position.images,
        [...IMAGE_FILTERS].map(([name, [text]]) => [name, text]),
        (name) => navigate({ images: name }),
      ),
      renderInput("Image name", {
        type: "search",
        value: position.search,
        oninput: ({ target }) => navigate({ search: target.value }),
      }),
      h("output", {}, formatCount(images.length, "image")),
    ),
    h(
      "div",
      { class: "page" },
      images.length
        ? imageSelection.renderCards("Images", images, pageItems, options)
        : renderEmptyState("No image passes the filters", ""),
      pager,
    ),
    h(
      "div",
      { class: "bar actions", role: "group", "aria-label": "Selection" },
      h("output", {}, `${targets.length} selected`),
      renderButton(
        selected.length ? "Select none" : "Select all",
        () => imageSelection.replaceItems(selected.length ? [] : images),
      ),
      renderButton("Open", () => openImage(current), { disabled: !current }),
      renderButton("Nothing is missed", () => setChecked(targets, !isComplete), {
        icon: "accept",
        "aria-pressed": isComplete,
        disabled: !targets.length,
      }),
      renderElementSelect(targets) ??
        (isServed && renderButton("Add elements to assign", () => navigate({ view: "elements" }), { class: "link" })),
    ),
  ];
}
