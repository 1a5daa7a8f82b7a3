"""Approximate centerlines of a mask, at a cost that depends on its pixel count and not on its bounds."""

from dataclasses import dataclass

import numpy as np

from codebrim_tools.structures.boxes import Array

_CELL_SIZE = 3
_LINK_RADIUS_PX = 9  # between the centroids of cells: it bridges gaps of about 6 pixels
_MIN_BRANCH_PX = 10
_BLOB_RADIUS_RATIO = 3.5  # of a half width to the smoothing, from which the centroid would make a path meander


@dataclass(frozen=True, slots=True)
class Branch:
    points: Array  # (N, 2), about one pixel apart
    half_widths: Array  # (N,), of the mask
    starts_at_junction: bool = False

    @property
    def mask_radius(self) -> float:
        return float(np.median(self.half_widths))


def list_mask_points(pixels: Array, origin: tuple[int, int] = (0, 0)) -> Array:
    """The centers (N, 2) of the nonzero `pixels`, whose top left corner is at `origin`."""
    rows, columns = np.divmod(np.flatnonzero(pixels), max(pixels.shape[1], 1))
    return np.stack([columns, rows], 1) + np.add(origin, 0.5)


def pool_points(points: Array, cell_size: float) -> tuple[Array, Array]:
    """The centroid (M, 2) and the count (M,) of the `points` in each occupied cell of a grid."""
    cells = (points / cell_size).astype(np.int64)
    _, indices, counts = np.unique(cells[:, 1] << 32 | cells[:, 0], return_inverse=True, return_counts=True)
    return np.stack([np.bincount(indices, values) / counts for values in points.T], 1), counts


def compute_arc_lengths(points: Array) -> Array:
    return np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])


def smooth_curve(points: Array, sigma: float) -> Array:
    """Resample `points` (N, 2) about one pixel apart, and smooth them without moving the two ends."""
    from scipy.ndimage import gaussian_filter1d

    arc_lengths = compute_arc_lengths(points)
    positions = np.linspace(0, arc_lengths[-1], max(round(arc_lengths[-1]), 1) + 1)
    points = np.stack([np.interp(positions, arc_lengths, values) for values in points.T], 1)
    margin = int(4 * sigma) + 1
    padded = np.pad(points, ((margin, margin), (0, 0)), "reflect", reflect_type="odd")
    return gaussian_filter1d(padded, sigma, axis=0)[margin:-margin]


def resample_values(values: Array, count: int) -> Array:
    return np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(values)), values)


def compute_tangents(points: Array) -> Array:
    differences = np.gradient(points, axis=0)
    return differences / np.maximum(np.linalg.norm(differences, axis=1, keepdims=True), 1e-9)


def compute_normals(points: Array) -> Array:
    return compute_tangents(points)[:, ::-1] * (-1, 1)


def _center_path(path: Array, nodes: Array, counts: Array) -> Branch:
    """Move `path` sideways to the local centroid of the `nodes` that belong to it, unless they form a blob there."""
    from scipy.ndimage import gaussian_filter1d
    from scipy.spatial import KDTree

    mask_radius = counts.sum() / max(compute_arc_lengths(path)[-1], 1) / 2
    sigma = max(3.0, 0.7 * mask_radius)
    for _ in range(3):
        path = smooth_curve(path, sigma)
        normals, nearest = compute_normals(path), KDTree(path).query(nodes)[1]
        offsets = ((nodes - path[nearest]) * normals[nearest]).sum(1)
        moments, masses = (
            gaussian_filter1d(np.bincount(nearest, weights, len(path)), sigma) for weights in (offsets * counts, counts)
        )
        half_widths = gaussian_filter1d(masses, 2 * sigma) / 2
        damping = np.clip(_BLOB_RADIUS_RATIO - half_widths / sigma, 0, 1)
        path = path + normals * (damping * moments / np.maximum(masses, 1e-6))[:, None]
    path = smooth_curve(path, sigma)
    return Branch(path, resample_values(half_widths, len(path)))


def _join_to_parent(points: Array, parent_points: Array, mask_radius: float) -> Array:
    """Replace the start of a branch, where its mask merges with the parent's, by a straight line to the parent."""
    from scipy.spatial import KDTree

    tree = KDTree(parent_points)
    clearance = 2 * mask_radius + 6
    remainder = points[(tree.query(points)[0] > clearance).argmax() :]
    if not 4 <= len(remainder) < len(points):
        return points
    direction = compute_tangents(remainder[:10][[-1, 0]])[0]
    candidates = remainder[0] + np.arange(1, 3 * clearance)[:, None] * direction
    return smooth_curve(np.concatenate([candidates[[tree.query(candidates)[0].argmin()]], remainder]), 1)


def _find_paths(graph: object, nodes: Array, pixel_count: int) -> list[Array]:
    """The longest geodesic of a connected `graph`, then a path to each node that is still far from all paths."""
    from scipy.sparse.csgraph import dijkstra

    covered = [int(dijkstra(graph, indices=0).argmax())]
    paths: list[Array] = []
    covered_length = 0.0
    while True:
        distances, predecessors, _ = dijkstra(graph, indices=covered, min_only=True, return_predecessors=True)
        indices = [int(distances.argmax())]
        length = distances[indices[0]]
        if paths and length < _MIN_BRANCH_PX + 1.5 * pixel_count / (covered_length + length):
            return paths
        while predecessors[indices[-1]] >= 0:
            indices.append(predecessors[indices[-1]])
        paths.append(nodes[indices[::-1]])
        covered += indices
        covered_length += length


def trace_centerlines(mask_points: Array) -> list[list[Branch]]:
    """The branches of each connected component of `mask_points` (N, 2). A component within one cell has none."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    if not len(mask_points):
        return []
    nodes, counts = pool_points(mask_points, _CELL_SIZE)
    first, second = KDTree(nodes).query_pairs(_LINK_RADIUS_PX, output_type="ndarray").T
    graph = csr_array((np.linalg.norm(nodes[first] - nodes[second], axis=1), (first, second)), (len(nodes),) * 2)
    graph = graph + graph.T
    labels = connected_components(graph, directed=False)[1]
    components: list[list[Branch]] = []
    for members in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        if len(members) < 2:
            continue
        member_nodes, member_counts = nodes[members], counts[members]
        paths = _find_paths(graph[members][:, members], member_nodes, member_counts.sum())
        path_indices = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
        owners = path_indices[KDTree(np.concatenate(paths)).query(member_nodes)[1]]
        components.append([])
        for index, path in enumerate(paths):
            branch = _center_path(path, member_nodes[owners == index], member_counts[owners == index])
            if index:
                parent_points = np.concatenate([parent.points for parent in components[-1]])
                points = _join_to_parent(branch.points, parent_points, components[-1][0].mask_radius)
                branch = Branch(points, resample_values(branch.half_widths, len(points)), starts_at_junction=True)
            components[-1].append(branch)
    return components
