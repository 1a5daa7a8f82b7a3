// The controls that the views share.

import { h, requestRender } from "./dom.js";

const ICON_PATHS = {
  accept: "M4 12.5l5 5L20 6.5",
  reject: "M6 6l12 12M18 6L6 18",
  previous: "M15 5l-7 7 7 7",
  next: "M9 5l7 7-7 7",
  undo: "M9 14L4 9l5-5M4 9h10a6 6 0 010 12h-3",
  redo: "M15 14l5-5-5-5M20 9H10a6 6 0 000 12h3",
  help: "M12 2.5a9.5 9.5 0 100 19 9.5 9.5 0 000-19zM9.3 9.5a2.7 2.7 0 115 1.4c-.8 1-2.3 1.2-2.3 2.8M12 17v.1",
  adjust: "M12 3v18M3 12h18M9 6l3-3 3 3M9 18l3 3 3-3M6 9l-3 3 3 3M18 9l3 3-3 3",
  box: "M4 5h16v14H4z",
  polygon: "M12 3l9 7-4 10H6L3 9z",
  line: "M3 20l5-7 4 2 3-8 6-3",
  distance: "M3 16L16 3l5 5L8 21zM7 12l2 2M10 9l2 2M13 6l2 2",
  rectangle: "M7 5l12 2 2 12H3zM7 5v.1",
  cut: "M4 6h6M4 6v12h6M20 6h-3M20 6v12h-6M15 2L10 22",
  boxes: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5",
  masks: "M11 4c5-2 10 3 9 8s-4 9-9 8-4-4-6-6 1-8 6-10z",
  overlay: "M2 12s4-7 10-7 10 7 10 7-4 7-10 7S2 12 2 12zM12 9a3 3 0 100 6 3 3 0 000-6z",
  contrast: "M12 3a9 9 0 100 18 9 9 0 000-18zM12 3v18M12 8l6-2M12 13l8-3M12 18l8-4",
  fit: "M14 4h6v6M20 4l-6 6M10 20H4v-6M4 20l6-6",
  zoomIn: "M12 5v14M5 12h14",
  zoomOut: "M5 12h14",
  filter: "M3 5h18l-7 8v6l-4 2v-8z",
  download: "M12 3v12M7 10l5 5 5-5M4 20h16",
  conflict: "M12 3l10 18H2zM12 10v5M12 18v.1",
};
const TOAST_DURATION_MS = 6000;
export const notices = { toast: null, dialog: null };

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatQuantity = (value) => value?.toLocaleString("en", { maximumFractionDigits: 3 }) ?? "";

export function renderIcon(name) {
  return h("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: ICON_PATHS[name] }));
}

export function renderButton(text, onclick, { icon, shortcut, ...attributes } = {}) {
  const hint = shortcut && h("kbd", { "aria-hidden": true }, shortcut);
  return h("button", { type: "button", onclick, ...attributes }, icon && renderIcon(icon), text, hint);
}

export function renderIconButton(icon, label, onclick, { shortcut, ...attributes } = {}) {
  const title = shortcut ? `${label} (${shortcut})` : label;
  return renderButton("", onclick, { icon, class: "icon-button", "aria-label": label, title, ...attributes });
}

// `options` are [value, text] pairs. Without `onSelect`, it is a field of a form.
export function renderSelect(label, value, options, onSelect, attributes = {}) {
  const onchange = onSelect && (({ target }) => onSelect(target.value));
  const nodes = options.map(([optionValue, text]) => h("option", { value: optionValue }, text));
  const select = h("select", { value, onchange, "aria-label": label, ...attributes }, nodes);
  return h("label", { class: "field" }, h("span", {}, label), select);
}

export function renderInput(label, attributes, tag = "input") {
  return h("label", { class: "field" }, h("span", {}, label), h(tag, { autocomplete: "off", ...attributes }));
}

export function renderCheckbox(label, attributes) {
  return h("label", { class: "check" }, h("input", { type: "checkbox", ...attributes }), label);
}

export function renderEmptyState(title, text, ...actions) {
  return h("div", { class: "empty" }, h("h2", {}, title), h("p", {}, text), h("div", { class: "row" }, actions));
}

export function renderTable(label, headings, rows) {
  const renderRow = ([name, ...cells]) =>
    h("tr", {}, h("th", { scope: "row" }, name), cells.map((cell) => h("td", {}, cell)));
  const head = h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading))));
  const table = h("table", {}, head, h("tbody", {}, rows.map(renderRow)));
  return h("div", { class: "scroll", role: "region", "aria-label": label, tabindex: 0 }, table);
}

// The page of `items` that has the index `pageIndex`, or the last one, and its navigation.
export function paginate(items, pageSize, pageIndex, onSelect) {
  const pageCount = Math.max(1, Math.ceil(items.length / pageSize));
  const index = Math.min(pageIndex, pageCount - 1);
  const pager = pageCount > 1 && h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    renderIconButton("previous", "Previous page", () => onSelect(index - 1), { disabled: index === 0 }),
    `Page ${index + 1} of ${pageCount}`,
    renderIconButton("next", "Next page", () => onSelect(index + 1), { disabled: index === pageCount - 1 }),
  );
  return { pageItems: items.slice(index * pageSize, (index + 1) * pageSize), pager };
}

export function showToast(text, isError = false) {
  const toast = notices.toast = { text, isError };
  setTimeout(() => {
    if (notices.toast === toast) notices.toast = null;
    requestRender();
  }, TOAST_DURATION_MS * (isError ? 2 : 1));
  requestRender();
}

// `actions` are [text, handler] pairs, the default first. A handler gets the form's values; if it throws, the dialog
// stays open and shows the message.
export function showDialog(title, content, actions = []) {
  notices.dialog = { title, content, actions, error: "" };
  requestRender();
}

export function renderDialog() {
  const { dialog } = notices;
  if (!dialog) return null;
  const onclose = () => {
    if (notices.dialog === dialog) notices.dialog = null;
    requestRender();
  };
  const closeDialog = (node) => {
    node.closest("dialog").close();
    onclose();
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      await dialog.actions[event.submitter?.value ?? 0][1](Object.fromEntries(new FormData(event.target)));
      closeDialog(event.target);
    } catch (error) {
      dialog.error = error.message;
      requestRender();
    }
  };
  const buttons = dialog.actions.map(([text], value) => h("button", { value, class: value ? null : "primary" }, text));
  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "dialog-title" }, dialog.title),
    dialog.content,
    h("p", { class: "error", role: "alert" }, dialog.error),
    h(
      "div",
      { class: "row" },
      buttons,
      renderButton(buttons.length ? "Cancel" : "Close", (event) => closeDialog(event.target)),
    ),
  );
  const ref = (node) => {
    if (!dialog.isShown) node.showModal();
    dialog.isShown = true;
  };
  return h("dialog", { key: dialog, "aria-labelledby": "dialog-title", onclose, ref }, form);
}
