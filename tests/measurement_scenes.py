"""Rendered defects of known size, and overlapping views of a surface, for tests and for the measurement benchmark."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import cv2
import numpy as np
from scipy.spatial import KDTree

from codebrim_tools.measurement.correspondence import Observation
from codebrim_tools.measurement.features import extract_features
from codebrim_tools.structures.masks import BitmapMask


def project_points(matrix, points):
    return cv2.perspectiveTransform(np.asarray(points, float)[None], matrix)[0]


def create_curve(rng, center, length, angle=None):
    """A meandering line of exactly `length`, as points at most 0.25 apart."""
    positions = np.linspace(0, length, int(4 * length) + 1)
    angles = rng.uniform(0, np.pi) if angle is None else angle
    for amplitude, period in ((0.3, 300), (0.2, 90)):
        angles = angles + amplitude * np.sin(2 * np.pi * positions / period + rng.uniform(0, 7))
    points = np.cumsum(np.stack([np.cos(angles), np.sin(angles)], 1), 0) * positions[1]
    return points - points.mean(0) + center


def create_camera(size, tilt_degrees, azimuth):
    """The homography of a pinhole camera. The surface's origin maps to the image's center, at one pixel per unit."""
    focal_length = max(size)
    rotation = cv2.Rodrigues(np.radians(tilt_degrees) * np.array([np.cos(azimuth), np.sin(azimuth), 0]))[0]
    intrinsics = np.array([[focal_length, 0, size[0] / 2], [0, focal_length, size[1] / 2], [0, 0, 1]])
    return intrinsics @ np.column_stack([rotation[:, :2], [0, 0, focal_length]])


def render_coverage(size, camera, outline, contains, supersampling=6):
    """The fraction (H, W) of each pixel near the polyline `outline` whose surface points satisfy `contains`."""
    points, radius = outline
    region = np.zeros(size[::-1], np.uint8)
    cv2.polylines(region, [project_points(camera, points).astype(np.int32)], False, 1, int(2 * radius) + 6)
    rows, columns = np.nonzero(region)
    count = supersampling**2  # a rank-1 lattice resolves thin lines at any angle
    offsets = np.stack([(np.arange(count) + 0.5) / count, (np.arange(count) * 0.618034 + 0.5) % 1], 1)
    samples = (np.stack([columns, rows], 1)[:, None] + offsets).reshape(-1, 2)
    coverage = np.zeros(size[::-1], np.float32)
    coverage[rows, columns] = contains(project_points(np.linalg.inv(camera), samples)).reshape(-1, count).mean(1)
    return coverage


def render_crack(size, camera, curve, width):
    """The coverage (H, W) of a band with flat ends around `curve`. `width` is a number, or one for each point."""
    step = 4
    tangents = np.gradient(curve, axis=0)
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    tree, widths = KDTree(curve[::step]), np.broadcast_to(width, len(curve))

    def contains(points):
        nearest = tree.query(points)[1] * step
        offsets, directions = points - curve[nearest], tangents[nearest]
        across = offsets[:, 0] * directions[:, 1] - offsets[:, 1] * directions[:, 0]
        return (np.abs(across) < widths[nearest] / 2) & (np.abs((offsets * directions).sum(1)) < 0.6)

    return render_coverage(size, camera, (curve, 0.7 * widths.max()), contains, 6 if widths.min() < 6 else 2)


def render_marker(image, camera, center, marker_size):
    """Draw a marker with a white margin onto the gray `image`."""
    modules = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50).generateImageMarker(0, 6)
    sheet = np.where(np.pad(modules, 1, constant_values=255), 235, 25).astype(np.float32)
    module_size = marker_size / 6
    to_surface = np.array([[module_size, 0, center[0]], [0, module_size, center[1]], [0, 0, 1]])
    to_image = camera @ to_surface @ np.array([[1, 0, -4], [0, 1, -4], [0, 0, 1]])
    corners = project_points(to_image, [[0, 0], [8, 0], [8, 8], [0, 8]])
    (left, top), (right, bottom) = np.maximum(corners.min(0), 0).astype(int), corners.max(0).astype(int) + 1
    window = image[top:bottom, left:right]
    enlarged = cv2.resize(window, None, fx=4, fy=4, interpolation=cv2.INTER_NEAREST)
    to_window = np.array([[4, 0, -4 * left - 0.5], [0, 4, -4 * top - 0.5], [0, 0, 1]])
    matrix = to_window @ to_image @ np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    cv2.warpPerspective(sheet, matrix, enlarged.shape[::-1], enlarged, cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)
    window[:] = cv2.resize(enlarged, window.shape[::-1], interpolation=cv2.INTER_AREA)


def degrade_image(rng, gray, blur=1.0, noise=3.0):
    gray = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), blur)
    gray += noise * rng.standard_normal(gray.shape, np.float32)
    return cv2.cvtColor(np.clip(gray + 0.5, 0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)


def draw_mask(size, points, thickness=7, gap_count=0):
    """A mask like a model's along `points`, with gaps of 4 pixels."""
    mask = np.zeros(size[::-1], np.uint8)
    cv2.polylines(mask, [np.rint(16 * (points[::4] - 0.5)).astype(np.int32)], False, 1, thickness - 1, shift=4)
    for index in np.linspace(0, len(points), gap_count + 2).astype(int)[1:-1]:
        normal = (points[index + 4] - points[index - 4])[::-1] * (-1, 1)
        ends = points[index] + np.outer([-1, 1], normal / np.linalg.norm(normal) * thickness)
        cv2.line(mask, *ends.astype(int).tolist(), 0, 3)
    return mask.astype(bool)


def create_outline(rng, center, radius):
    """An irregular closed polygon."""
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    radii = radius * (1 + sum(0.3 / order * np.sin(order * angles + rng.uniform(0, 7)) for order in (2, 3, 5)))
    return center + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)


def fill_outline(size, points):
    """The pixels whose centers are inside the polygon `points`."""
    from skimage.draw import polygon2mask

    return polygon2mask(size[::-1], points[:, ::-1] - 0.5)


def create_texture(rng, size):
    """A gray surface with detail at several scales."""
    layers = (rng.standard_normal((size[1] // step, size[0] // step), np.float32) for step in (3, 8, 24))
    return 150 + 8 * sum(cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers)


def create_defects(rng, size, spacing=260):
    """(label, points) of cracks and spalls on a jittered grid."""
    defects = []
    for y in range(spacing // 2, size[1], spacing):
        for x in range(spacing // 2, size[0], spacing):
            center = np.array([x, y]) + rng.uniform(-0.15, 0.15, 2) * spacing
            if rng.random() < 0.7:
                defects.append(("Crack", create_curve(rng, center, rng.uniform(0.4, 0.9) * spacing)))
            else:
                defects.append(("Spallation", create_outline(rng, center, rng.uniform(0.08, 0.2) * spacing)))
    return defects


def photograph_surface(rng, surface, defects, centers, size=(800, 600), use_masks=True):
    """Warped views of the gray `surface` around `centers`: their features, and one observation per visible defect.

    Each observation's `defect_id` is its index in `defects`. Masks are up to 2 pixels off-center.
    """
    surface = surface.astype(np.float32)
    for label, points in defects:
        if label == "Crack":
            cv2.polylines(surface, [points.astype(np.int32)], False, 70, 1)
        else:
            cv2.fillPoly(surface, [points.astype(np.int32)], 100)
    features, observations = [], []
    for image_index, center in enumerate(centers):
        similarity = cv2.getRotationMatrix2D((0, 0), rng.uniform(-25, 25), rng.uniform(0.85, 1.2))
        similarity[:, 2] = -similarity[:, :2] @ center
        camera = create_camera(size, rng.uniform(0, 25), rng.uniform(0, 7)) @ np.vstack([similarity, [0, 0, 1]])
        view = cv2.warpPerspective(surface, camera, size, borderValue=128) * rng.uniform(0.75, 1.15)
        features.append(extract_features(degrade_image(rng, view, rng.uniform(0.5, 1.2), 2)))
        for defect_id, (label, points) in enumerate(defects):
            projected = project_points(camera, points) + rng.uniform(-2, 2, 2)
            if ((projected > 0) & (projected < size)).all(1).mean() < 0.25:
                continue
            if label == "Crack":
                pixels = draw_mask(size, projected, int(rng.integers(4, 13)))
            else:
                pixels = cv2.fillPoly(np.zeros(size[::-1], np.uint8), [projected.astype(np.int32)], 1)
            mask = BitmapMask.from_array(pixels)
            observation = Observation(len(observations), image_index, label, mask.xyxy, mask, defect_id)
            observations.append(observation if use_masks else replace(observation, mask=None))
    return features, observations


def count_merged_pairs(observations, proposals):
    """The number of pairs of observations that are duplicates, that are merged correctly, and merged incorrectly."""
    defect_ids = {observation.id: observation.defect_id for observation in observations}
    duplicate_count = sum(count * (count - 1) // 2 for count in Counter(defect_ids.values()).values())
    results = [defect_ids[a] == defect_ids[b] for proposal in proposals for a, b in combinations(proposal.ids, 2)]
    return duplicate_count, sum(results), len(results) - sum(results)
