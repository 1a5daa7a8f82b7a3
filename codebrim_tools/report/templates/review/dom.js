// Rendering. Views describe their nodes, and the document is patched in place: a render never replaces the node that
// has the focus or is being clicked. Text only ever enters the page as text nodes and attribute values.

import { document, Node } from "./browser.js";

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "circle", "line", "text", "image", "title"]);
const descriptions = new WeakMap();
let renderPage = null;
let isRenderPending = false;

// Special attributes: `key` identifies a node, `ref` is called with it after each render, and `isOpaque` leaves its
// children to other code.
export function h(tag, attributes = {}, ...children) {
  return { tag, attributes, children: children.flat(Infinity) };
}

function patchAttributes(node, previous, next) {
  for (const name of Object.keys({ ...previous, ...next })) {
    const value = next[name];
    if (["key", "ref", "isOpaque", "value", "checked"].includes(name) || value === previous[name]) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (name.startsWith("aria-") && value != null) node.setAttribute(name, value);
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}

function patchElement(node, description) {
  const [previous, next] = [descriptions.get(node)?.attributes ?? {}, description.attributes];
  descriptions.set(node, description);
  patchAttributes(node, previous, next);
  if (!next.isOpaque) patchChildren(node, description.children);
  // What a user has typed stays until the described value changes.
  if ("value" in next && (next.value !== previous.value || (node.tagName === "SELECT" && next.onchange))) {
    if (node.tagName === "OPTION" || node.value !== String(next.value ?? "")) node.value = next.value ?? "";
  }
  if ("checked" in next) node.checked = next.checked;
}

export function patchChildren(parent, children) {
  let node = parent.firstChild;
  for (const child of children) {
    const previous = node && descriptions.get(node);
    const isReusable = child?.tag
      ? previous?.tag === child.tag && previous.attributes.key === child.attributes.key
      : node?.nodeType === Node.TEXT_NODE;
    if (!isReusable) {
      const created = !child?.tag
        ? document.createTextNode("")
        : SVG_TAGS.has(child.tag)
        ? document.createElementNS("http://www.w3.org/2000/svg", child.tag)
        : document.createElement(child.tag);
      if (node) node.replaceWith(created);
      else parent.append(created);
      node = created;
    }
    if (child?.tag) {
      patchElement(node, child);
      child.attributes.ref?.(node);
    } else {
      const text = child == null || child === false ? "" : String(child);
      if (node.data !== text) node.data = text;
    }
    node = node.nextSibling;
  }
  while (node && parent.lastChild !== node) parent.lastChild.remove();
  node?.remove();
}

export function setPageRenderer(renderer) {
  renderPage = renderer;
}

export function requestRender() {
  if (isRenderPending) return;
  isRenderPending = true;
  queueMicrotask(() => {
    isRenderPending = false;
    renderPage?.();
  });
}

export function downloadBlob(blob, fileName) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
}
