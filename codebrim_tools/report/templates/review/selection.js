// Multiple selection in a grid of cards.

import { document, getStyle } from "./browser.js";
import { h, requestRender } from "./dom.js";

class CardSelection {
  ids = new Set();
  handleKey = null; // of the cards that were rendered last; it returns whether it has used the key
  #anchorId = null;

  // `getId` gives the permanent id of an item.
  constructor(getId) {
    this.getId = getId;
  }

  filterItems(items) {
    return this.ids.size ? items.filter((item) => this.ids.has(this.getId(item))) : [];
  }

  replaceItems(items) {
    this.ids = new Set(items.map(this.getId));
    requestRender();
  }

  // With `isRange`, selects all of `items` from the one that was toggled last.
  toggleItem(item, items, isRange) {
    const [anchorIndex, index] = [
      items.findIndex((other) => this.getId(other) === this.#anchorId),
      items.indexOf(item),
    ];
    if (isRange && anchorIndex >= 0) {
      const range = items.slice(Math.min(anchorIndex, index), Math.max(anchorIndex, index) + 1);
      for (const other of range) this.ids.add(this.getId(other));
    } else if (!this.ids.delete(this.getId(item))) this.ids.add(this.getId(item));
    this.#anchorId = this.getId(item);
    requestRender();
  }

  // The list box of one page of `items`. `current` has the keyboard's cursor, which `onMove` moves.
  renderCards(label, items, pageItems, { current, onMove, onOpen, renderContent }) {
    const renderCard = (item, index) => {
      const onclick = ({ shiftKey }) => {
        this.toggleItem(item, items, shiftKey);
        onMove(item);
      };
      const ref = (node) => {
        const isRevealed = node.parentNode.revealedId === this.getId(item);
        if (item !== current || isRevealed) return;
        node.parentNode.revealedId = this.getId(item);
        queueMicrotask(() => node.scrollIntoView({ block: "nearest" }));
      };
      const attributes = { id: `card-${index}`, role: "option", "aria-selected": this.ids.has(this.getId(item)), ref };
      return h("div", {
        class: `card${item === current ? " current" : ""}`,
        onclick,
        ondblclick: () => onOpen(item),
        ...attributes,
      }, renderContent(item));
    };
    const currentIndex = pageItems.indexOf(current);
    const aria = {
      role: "listbox",
      "aria-label": label,
      "aria-multiselectable": true,
      "aria-activedescendant": currentIndex < 0 ? null : `card-${currentIndex}`,
    };
    this.handleKey = (event) => {
      const columnCount = getStyle(document.querySelector(".cards")).gridTemplateColumns.split(" ").length;
      const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
      const index = items.indexOf(current);
      if (offset) {
        document.querySelector(".cards").focus({ preventScroll: true });
        const target = items[index < 0 ? 0 : Math.min(Math.max(index + offset, 0), items.length - 1)];
        if (event.shiftKey && index >= 0) {
          this.#anchorId = this.getId(current);
          this.toggleItem(target, items, true);
        }
        onMove(target);
      } else if (event.key === " " && index >= 0) this.toggleItem(current, items, event.shiftKey);
      else if (event.key === "Enter" && index >= 0) onOpen(current);
      else if (event.key === "Escape") this.replaceItems([]);
      else if (event.key === "a" && (event.ctrlKey || event.metaKey)) this.replaceItems(pageItems);
      else return false;
      return true;
    };
    return h("div", { class: "cards", tabindex: 0, ...aria }, pageItems.map(renderCard));
  }
}

export const findingSelection = new CardSelection(({ image, key }) => `${image.name} ${key}`);
export const imageSelection = new CardSelection(({ name }) => name);
