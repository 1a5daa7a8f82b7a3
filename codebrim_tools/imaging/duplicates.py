"""Near-duplicate images: copies, mirrored and rotated copies, and overlapping views of one scene.

Cheap descriptors propose a few candidates for each image. A pair counts if their thumbnails agree, or if enough
keypoints, spread over the image, match under one transform.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from codebrim_tools.imaging.image_io import shrink_image
from codebrim_tools.imaging.neighbors import list_buckets, select_best_neighbors
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.parallel import map_in_threads

SIGNATURE_SIZE = 1024  # decode images at this size, so that every command finds the same groups
_FEATURE_SIZE = 320
_THUMBNAIL_SIZE = 16
_MIN_THUMBNAIL_CORRELATION = 0.95
_MIN_MATCH_COUNT = 15
_MIN_COVERAGE = 0.1  # of the image area; a common time stamp or logo covers less

Keypoints = tuple[Array, Array]  # positions (N, 2) and ORB descriptors (N, 32)


@dataclass(frozen=True, slots=True)
class Signature:
    thumbnail: Array  # (16, 16), high-pass filtered, with unit norm
    histogram: Array  # of colors, with unit norm; invariant to rotation
    keypoints: Keypoints
    mirrored: Keypoints
    area: int


def _normalize_vector(values: Array) -> Array:
    return (values / max(float(np.linalg.norm(values)), 1e-3)).astype(np.float32)


def compute_signature(pixels: Array) -> Signature:
    import cv2

    small = shrink_image(pixels, _FEATURE_SIZE)
    gray = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
    thumbnail = cv2.resize(gray.astype(np.float32), (_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    mask = (gray > 8).astype(np.uint8)  # rotated copies have black corners
    ycrcb = cv2.cvtColor(small, cv2.COLOR_RGB2YCrCb)
    histogram = np.sqrt(cv2.calcHist([ycrcb], [0, 1, 2], mask, [10, 5, 5], [0, 256, 108, 148, 108, 148]).ravel())
    orb = cv2.ORB.create(200, 1.3, 4, edgeThreshold=16, fastThreshold=7)

    def detect_keypoints(image: Array) -> Keypoints:
        points, descriptors = orb.detectAndCompute(image, None) if min(image.shape) > 40 else ((), None)
        positions = np.array([point.pt for point in points], np.float16)
        return positions, np.zeros((0, 32)) if descriptors is None else descriptors

    detail = thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 1.5, borderType=cv2.BORDER_REFLECT)
    keypoints, mirrored = map(detect_keypoints, (gray, gray[:, ::-1]))
    return Signature(_normalize_vector(detail), _normalize_vector(histogram), keypoints, mirrored, gray.size)


def _match_keypoints(a: Keypoints, b: Keypoints, area: int) -> bool:
    import cv2

    if min(len(a[0]), len(b[0])) < _MIN_MATCH_COUNT:
        return False
    distance, nearest = cv2.batchDistance(a[1], b[1], cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2)
    matches = np.flatnonzero((distance[:, 0] < 0.85 * distance[:, 1]) & (distance[:, 0] < 64))
    matches = matches[np.unique(nearest[matches, 0], return_index=True)[1]]
    if len(matches) < _MIN_MATCH_COUNT:
        return False
    source, target = a[0][matches].astype(np.float32), b[0][nearest[matches, 0]].astype(np.float32)
    _, inlier_mask = cv2.estimateAffinePartial2D(source, target, ransacReprojThreshold=5, maxIters=300)
    inliers = source[inlier_mask.ravel() > 0]
    return len(inliers) >= _MIN_MATCH_COUNT and cv2.contourArea(cv2.convexHull(inliers)) > _MIN_COVERAGE * area


def _is_same_scene(a: Signature, b: Signature) -> bool:
    return _match_keypoints(a.keypoints, b.keypoints, a.area) or _match_keypoints(a.keypoints, b.mirrored, a.area)


def _iterate_blocks(descriptors: Array, bucket_size: int) -> Iterator[tuple[Array, Array]]:
    """The indices of some images, and of the images that they are compared with."""
    for bucket in list_buckets(descriptors, bucket_size):
        for start in range(0, len(bucket), 256):
            yield bucket[start : start + 256], bucket


def _compute_invariant_descriptors(thumbnails: Array) -> Array:
    """Magnitudes of the cosine transform, which mirroring and rotation by 90 degrees do not change."""
    frequencies = np.arange(_THUMBNAIL_SIZE)
    basis = np.cos(np.pi * np.outer(frequencies, frequencies + 0.5) / _THUMBNAIL_SIZE).astype(np.float32)
    magnitudes = np.abs(basis @ thumbnails @ basis.T)
    transposed, (rows, columns) = magnitudes.transpose(0, 2, 1), np.triu_indices(_THUMBNAIL_SIZE)
    return np.hstack([combine(magnitudes, transposed)[:, rows, columns] for combine in (np.minimum, np.maximum)])


def _correlate_thumbnails(block: Array, others: Array) -> Array:
    """(len(block), len(others)): the highest correlation under mirroring and rotation."""
    flat, correlation = others.reshape(len(others), -1), np.full((len(block), len(others)), -1, np.float32)
    for variant in (block, block[:, ::-1]):
        for rotation_count in range(4):
            rotated = np.rot90(variant, rotation_count, (1, 2)).reshape(len(block), -1)
            np.maximum(correlation, rotated @ flat.T, out=correlation)
    return correlation


def _propose_pairs(signatures: list[Signature]) -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
    """The pairs whose thumbnails agree, and the pairs to confirm by keypoints."""
    count = len(signatures)
    thumbnails = np.stack([signature.thumbnail for signature in signatures])
    histograms = np.stack([signature.histogram for signature in signatures])
    first_identical = np.arange(count)

    def compare_thumbnails() -> Iterator[tuple[Array, Array, Array]]:
        for rows, columns in _iterate_blocks(_compute_invariant_descriptors(thumbnails), 256):
            correlation = _correlate_thumbnails(thumbnails[rows], thumbnails[columns])
            identical_columns = np.where(correlation > _MIN_THUMBNAIL_CORRELATION, columns, count)
            first_identical[rows] = np.minimum(first_identical[rows], identical_columns.min(1))
            yield rows, columns, correlation

    histogram_blocks = (
        (rows, columns, histograms[rows] @ histograms[columns].T) for rows, columns in _iterate_blocks(histograms, 512)
    )
    candidates = {(index, index + step) for step in (1, 2) for index in range(count - step)}
    candidates |= select_best_neighbors(compare_thumbnails(), 3) | select_best_neighbors(histogram_blocks, 6)
    return set(zip(first_identical.tolist(), range(count), strict=True)), candidates


def find_duplicate_pairs(signatures: list[Signature]) -> list[tuple[int, int]]:
    """Return index pairs. `signatures` must be sorted by file name: adjacent files often show one scene."""
    identical_pairs, candidates = _propose_pairs(signatures)
    pairs = sorted(pair for pair in candidates - identical_pairs if pair[0] != pair[1])

    def confirm_pairs(start: int) -> list[tuple[int, int]]:
        return [(a, b) for a, b in pairs[start : start + 100] if _is_same_scene(signatures[a], signatures[b])]

    confirmed = map_in_threads(confirm_pairs, range(0, len(pairs), 100), "finding duplicates")
    return [(a, b) for a, b in identical_pairs if a != b] + [pair for chunk in confirmed for pair in chunk]


def label_connected_components(count: int, pairs: list[tuple[int, int]]) -> Array:
    """A component index for each of `count` items, from 0, in order of first appearance."""
    parent = list(range(count))  # union-find: importing scipy.sparse.csgraph would double `convert`'s start-up time

    def find_root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for a, b in pairs:
        low, high = sorted((find_root(a), find_root(b)))
        parent[high] = low
    return np.unique([find_root(item) for item in range(count)], return_inverse=True)[1]
