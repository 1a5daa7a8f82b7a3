// The browser's globals that the linter does not know. It can then report every other undefined name.

export const { document, history, Image, Node, Path2D, ResizeObserver } = globalThis;
export const getStyle = (node) => globalThis.getComputedStyle(node);
