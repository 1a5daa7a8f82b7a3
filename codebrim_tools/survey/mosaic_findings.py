"""The findings of an orthomosaic, from overlapping windows.

Each window owns a core, and the cores partition the mosaic. Pieces of two windows that agree where the windows overlap
are one finding. It takes each piece's mask and crack tracks inside that piece's core, so nothing is counted twice.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from codebrim_tools.imaging.draw import trace_outline
from codebrim_tools.imaging.duplicates import label_connected_components
from codebrim_tools.imaging.image_io import wrap_array
from codebrim_tools.imaging.mosaic import Mosaic, Window
from codebrim_tools.inference.box_index import BoxIndex
from codebrim_tools.inference.findings import Findings
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.measurement.crack_tracks import Track
from codebrim_tools.measurement.cracks import track_crack_finding
from codebrim_tools.structures.boxes import Array, Size, compute_intersection
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.masks import BitmapMask, unite_masks
from codebrim_tools.survey.masks import build_box_mask
from codebrim_tools.survey.measurements import clip_tracks, encode_tracks
from codebrim_tools.survey.records import StoredMask
from codebrim_tools.system.logging import create_progress_bar

WINDOW_SIZE = 3072
WINDOW_OVERLAP = 512  # at least
_MIN_AGREEMENT = 0.5  # of the smaller piece, inside both windows; the masks of a crack need only intersect
_OUTLINE_TOLERANCE_PX = 1.5


class _Piece(NamedTuple):
    """One window's view of a finding, in pixels of the mosaic."""

    window: Window
    core: Window
    xyxy: Array
    scores: Array  # (3, C): final, detector, verifier
    is_dropped: bool
    bitmap: BitmapMask  # the filled box unless `has_mask`
    has_mask: bool
    is_crack: bool  # with a mask
    tracks: list[Track]  # inside the core


class MosaicFindings(NamedTuple):
    findings: Findings
    masks: list[StoredMask | None]  # for each row


def _list_windows(size: Size) -> list[tuple[Window, Window]]:
    """Each window with its core."""
    axes = []
    for length in size:
        max_start = max(length - WINDOW_SIZE, 0)
        starts = np.linspace(0, max_start, -(-max_start // (WINDOW_SIZE - WINDOW_OVERLAP)) + 1).astype(int).tolist()
        bounds = [0, *((a + b + WINDOW_SIZE) // 2 for a, b in itertools.pairwise(starts)), length]
        axes.append([(start, min(start + WINDOW_SIZE, length), *bounds[i : i + 2]) for i, start in enumerate(starts)])
    return [((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3])) for y in axes[1] for x in axes[0]]


def _list_pieces(findings: Findings, is_dropped: bool, pixels: Array, window: Window, core: Window) -> Iterator[_Piece]:
    origin = np.tile(window[:2], 2)
    for row, labels in enumerate(findings.labels):
        mask = None if findings.masks is None else findings.masks[row]
        has_mask = bool(mask and mask.xyxy[0] < mask.xyxy[2])
        bitmap = mask if mask and has_mask else build_box_mask(findings.xyxy[row])
        is_crack = has_mask and any(map(is_thin_class, labels))
        tracks = track_crack_finding(pixels, bitmap) if is_crack else []
        tracks = list(clip_tracks((replace(track, points=track.points + window[:2]) for track in tracks), core))
        scores = np.stack([findings.scores[row], findings.detector_scores[row], findings.verifier_scores[row]])
        bitmap = replace(bitmap, xyxy=tuple((bitmap.xyxy + origin).tolist()))
        yield _Piece(window, core, findings.xyxy[row] + origin, scores, is_dropped, bitmap, has_mask, is_crack, tracks)


def _is_same_finding(a: _Piece, b: _Piece) -> bool:
    if a.window == b.window or a.is_dropped != b.is_dropped or not (a.scores[0] * b.scores[0]).any():
        return False
    if not compute_intersection(np.array(a.bitmap.xyxy), np.array(b.bitmap.xyxy)) > 0:
        return False
    first, second = a.bitmap.clip(b.window), b.bitmap.clip(a.window)
    first_area, second_area, union_area = (
        np.count_nonzero(mask.to_array()) for mask in (first, second, unite_masks([first, second]))
    )
    min_intersection = 0 if a.is_crack and b.is_crack else _MIN_AGREEMENT * min(first_area, second_area)
    return bool(first_area + second_area - union_area > min_intersection)


def _group_pieces(pieces: list[_Piece]) -> list[list[_Piece]]:
    xyxy = np.reshape([piece.bitmap.xyxy for piece in pieces], (-1, 4))
    index, groups = BoxIndex(xyxy), defaultdict(list)
    candidates = ((a, b) for a in range(len(pieces)) for b in index.find_candidates(xyxy[a]).tolist() if a < b)
    pairs = [(a, b) for a, b in candidates if _is_same_finding(pieces[a], pieces[b])]
    for piece, group_index in zip(pieces, label_connected_components(len(pieces), pairs), strict=True):
        groups[group_index].append(piece)
    return list(groups.values())


def _merge_pieces(pieces: list[_Piece]) -> tuple[Array, Array, StoredMask | None] | None:
    """The box, scores and mask of one finding; None if it lies only in cores whose windows did not find it."""
    owned = [(piece, part) for piece in pieces if (part := piece.bitmap.clip(piece.core)).xyxy[0] < part.xyxy[2]]
    if not owned:
        return None
    scores = np.stack([piece.scores for piece, _ in owned])
    scores = np.take_along_axis(scores, scores[:, :1].argmax(0, keepdims=True), 0)[0]  # each class's best piece
    corners = np.reshape([piece.xyxy for piece, _ in owned], (-1, 2))
    xyxy = np.concatenate([corners.min(0), corners.max(0)])
    if not all(piece.has_mask for piece, _ in owned):
        return xyxy, scores, None
    outline = [contour for _, part in owned for contour in trace_outline(part, _OUTLINE_TOLERANCE_PX)]
    tracks = [track for piece, _ in owned for track in piece.tracks]
    bitmap = unite_masks([part for _, part in owned])
    return xyxy, scores, StoredMask(bitmap, outline, encode_tracks(tracks) if tracks else b"")


def predict_mosaic_findings(predictor: Predictor, mosaic: Mosaic) -> tuple[MosaicFindings, MosaicFindings]:
    """The listed findings, and those that the verifier rejected. The mosaic is unfamiliar if most windows are."""
    pieces: list[_Piece] = []
    windows, unfamiliar_flags = _list_windows(mosaic.size), []
    with create_progress_bar("inspecting windows", len(windows)) as progress_bar:
        for window, core in windows:
            pixels = mosaic.read_window(window).pixels
            if (pixels[1:] != pixels[:-1]).any() or (pixels[0] != pixels[0, 0]).any():  # not one color
                listed, dropped = predictor.predict_findings(wrap_array(pixels, predictor.get_decode_size, mosaic.name))
                pieces += _list_pieces(listed, False, pixels, window, core)
                pieces += _list_pieces(dropped, True, pixels, window, core)
                unfamiliar_flags.append(listed.is_unfamiliar)
            progress_bar.update()
    groups, is_unfamiliar = _group_pieces(pieces), 2 * sum(map(bool, unfamiliar_flags)) > len(unfamiliar_flags)

    def build_findings(is_dropped: bool) -> MosaicFindings:
        rows = list(filter(None, (_merge_pieces(group) for group in groups if group[0].is_dropped == is_dropped)))
        rows.sort(key=lambda row: -row[1][0].max())
        xyxy = np.reshape([row[0] for row in rows], (-1, 4))
        final, detector, verifier = np.reshape([row[1] for row in rows], (-1, 3, len(predictor.classes))).swapaxes(0, 1)
        findings = Findings(predictor.classes, mosaic.size, xyxy, final, detector, verifier, None, is_unfamiliar)
        return MosaicFindings(findings, [row[2] for row in rows])

    return build_findings(False), build_findings(True)
