// Boxes, polygons and lines, in pixels of the image. A geometry is {xyxy, shape}, whose `shape` is null for a box.

const LINE_MARGIN = 8; // between a drawn line and its box, since the crack may run beside the line

export const measureDistance = (first, second) => Math.hypot(first[0] - second[0], first[1] - second[1]);
export const measureArea = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);

export function clampPoint(point, size) {
  return point.map((value, axis) => Math.round(10 * Math.min(Math.max(value, 0), size[axis % 2])) / 10);
}

// `kind` is box, polygon or line. Null if the points enclose nothing.
export function buildGeometry(kind, points, size) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [x1, y1, x2, y2] = [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
  const extent = (kind === "line" ? Math.max : Math.min)(x2 - x1, y2 - y1);
  if (!(extent >= 1) || points.length < (kind === "polygon" ? 3 : 2)) return null;
  const margin = kind === "line" ? LINE_MARGIN : 0;
  const xyxy = clampPoint([x1 - margin, y1 - margin, x2 + margin, y2 + margin], size);
  return { xyxy, shape: kind === "box" ? null : { kind, points } };
}

// The geometry with the box `xyxy`. A shape is stretched with it.
export function resizeGeometry({ xyxy: previous, shape }, xyxy) {
  const stretchValue = (value, axis) => {
    const fraction = (value - previous[axis]) / (previous[axis + 2] - previous[axis]);
    return Math.min(xyxy[axis] + fraction * (xyxy[axis + 2] - xyxy[axis]), xyxy[axis + 2]);
  };
  return { xyxy, shape: shape && { ...shape, points: shape.points.map((point) => point.map(stretchValue)) } };
}

// Each handle has its `point`, and `moveTo`, which gives the geometry with the handle at another point, or null.
// A handle between two vertices inserts one, and `remove` gives the geometry without a vertex.
export function listHandles({ xyxy, shape }, size) {
  if (!shape) {
    return [[0, 1], [2, 1], [2, 3], [0, 3], [0, null], [2, null], [null, 1], [null, 3]].map((edges) => ({
      point: edges.map((edge, axis) => (edge === null ? (xyxy[axis] + xyxy[axis + 2]) / 2 : xyxy[edge])),
      moveTo: (point) => {
        const moved = xyxy.map((value, edge) => (edges.includes(edge) ? point[edge % 2] : value));
        return buildGeometry("box", [moved.slice(0, 2), moved.slice(2)], size);
      },
    }));
  }
  const { kind, points } = shape;
  const splicePoints = (...parameters) => buildGeometry(kind, points.toSpliced(...parameters), size);
  const vertices = points.map((point, index) => ({
    point,
    moveTo: (target) => splicePoints(index, 1, target),
    remove: () => splicePoints(index, 1),
  }));
  const midpoints = points.slice(0, kind === "line" ? -1 : undefined).map((point, index) => ({
    point: point.map((value, axis) => (value + points[(index + 1) % points.length][axis]) / 2),
    moveTo: (target) => splicePoints(index + 1, 0, target),
    isMidpoint: true,
  }));
  return [...vertices, ...midpoints];
}
