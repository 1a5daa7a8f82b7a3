"""Length, orientation and width of cracks."""

from dataclasses import dataclass, field

import numpy as np

from codebrim_tools.measurement.centerlines import Branch, compute_tangents, list_mask_points, trace_centerlines
from codebrim_tools.measurement.crack_evidence import select_branches
from codebrim_tools.measurement.crack_tracks import Track, filter_median, track_crack
from codebrim_tools.measurement.dark_paths import find_max_sum_interval
from codebrim_tools.measurement.homography import compute_jacobians
from codebrim_tools.measurement.pits import find_pits
from codebrim_tools.measurement.profiles import WidthModel
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.masks import Mask
from codebrim_tools.system.errors import CodebrimError

_MAX_WIDTH_WINDOW_PX = 15  # the maximum is that of the running median over this length, which ignores pits
_RETRACING_TOLERANCE_PX = 3
_TIP_UNCERTAINTY_PX = 2.0
_RELATIVE_LENGTH_UNCERTAINTY = 0.02


@dataclass(frozen=True, slots=True)
class CrackMeasurement:
    """Uncertainties are standard uncertainties. The millimeter fields are None without a scale that is valid here."""

    length_px: float  # summed over all branches
    median_width_px: float
    max_width_px: float
    length_uncertainty_px: float
    width_uncertainty_px: float  # of the median
    max_width_uncertainty_px: float
    max_width_position: tuple[float, float]  # x, y in the image
    orientation_degrees: float  # in the image, counterclockwise from horizontal, in [0, 180)
    centerlines: tuple[Array, ...] = field(compare=False, repr=False)  # (N, 2) for each branch
    length_mm: float | None = None
    median_width_mm: float | None = None
    max_width_mm: float | None = None
    length_uncertainty_mm: float | None = None
    width_uncertainty_mm: float | None = None
    max_width_uncertainty_mm: float | None = None


def _summarize_sizes(tracks: list[Track], scale: Scale | None) -> tuple[dict[str, float], Array]:
    """The size fields of `CrackMeasurement`, in pixels if `scale` is None, and the widest point."""
    points = np.concatenate([track.points for track in tracks])
    tangents = np.concatenate([compute_tangents(track.points) for track in tracks])
    matrix = scale.matrix if scale else np.eye(3)
    jacobians = compute_jacobians(matrix, points)
    length_factors = np.linalg.norm(np.einsum("nij,nj->ni", jacobians, tangents), axis=1)
    width_factors = np.abs(np.linalg.det(jacobians)) / np.maximum(length_factors, 1e-12)  # exact under shear too
    curves = [scale.to_millimeters(track.points) if scale else track.points for track in tracks]
    length = sum(np.linalg.norm(np.diff(curve, axis=0), axis=1).sum() for curve in curves)
    track_widths = [filter_median(track.widths, _MAX_WIDTH_WINDOW_PX) for track in tracks]
    widths = np.concatenate(track_widths) * width_factors
    uncertainties = np.concatenate([track.width_uncertainties for track in tracks]) * width_factors
    widest = np.where(find_pits(track_widths), -1, widths).argmax()
    scale_uncertainty = scale.get_relative_uncertainty(points.mean(0)) if scale else 0.0
    tip_uncertainty = _TIP_UNCERTAINTY_PX * np.sqrt(2 * len(tracks)) * length_factors.mean()
    sizes = {
        "length": length,
        "median_width": np.median(widths),
        "max_width": widths[widest],
        "length_uncertainty": np.hypot(
            tip_uncertainty, length * np.hypot(_RELATIVE_LENGTH_UNCERTAINTY, scale_uncertainty)
        ),
        "width_uncertainty": np.hypot(np.median(uncertainties), np.median(widths) * scale_uncertainty),
        "max_width_uncertainty": np.hypot(uncertainties[widest], widths[widest] * scale_uncertainty),
    }
    return {f"{name}_{'mm' if scale else 'px'}": float(value) for name, value in sizes.items()}, points[widest]


def summarize_tracks(tracks: list[Track], scale: Scale | None) -> CrackMeasurement:
    centerlines = tuple(track.points for track in tracks)
    sizes, widest_point = _summarize_sizes(tracks, None)
    if scale and scale.is_valid_at(np.concatenate(centerlines)):
        surface_sizes, widest_point = _summarize_sizes(tracks, scale)
        sizes |= surface_sizes
    (variance_x, covariance), (_, variance_y) = np.cov(np.concatenate(centerlines).T)
    return CrackMeasurement(
        max_width_position=(float(widest_point[0]), float(widest_point[1])),
        orientation_degrees=round(float(np.degrees(np.arctan2(-2 * covariance, variance_x - variance_y))) / 2, 2) % 180,
        centerlines=centerlines,
        **sizes,
    )


def _remove_retraced_parts(track: Track, others: list[Track]) -> Track | None:
    """`track` without the ends that run along `others`, as when two branches of a wide mask follow one line."""
    from scipy.spatial import KDTree

    distances = KDTree(np.concatenate([other.points for other in others])).query(track.points)[0]
    tolerance = np.median(track.widths) / 2 + _RETRACING_TOLERANCE_PX
    interval = find_max_sum_interval(np.where(distances > tolerance, 1, -1))
    if interval.stop - interval.start < tolerance:
        return None
    rows = slice(max(interval.start - round(2 * tolerance), 0), interval.stop + round(2 * tolerance))
    return Track(track.points[rows], track.widths[rows], track.width_uncertainties[rows])


def track_branches(image: Array, branches: list[Branch]) -> list[Track]:
    """The tracks of one crack, from the `branches` of its mask."""
    tracks: list[Track] = []
    for branch in select_branches(image, branches):
        track = track_crack(image, branch, WidthModel())
        tracks += filter(None, [_remove_retraced_parts(track, tracks) if tracks else track])
    return tracks


def measure_cracks(image: Array, mask: Array, scale: Scale | None = None) -> list[CrackMeasurement]:
    """Measure each connected crack of `mask`, bool (H, W), in the RGB uint8 `image` (H, W, 3). The longest is first.

    The mask only locates the cracks: it may be wider or narrower than they are, off-center, and have small gaps.
    """
    image, mask = np.ascontiguousarray(image), np.asarray(mask)
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise CodebrimError(f"image is {image.dtype} with shape {image.shape}; give RGB uint8 with shape (H, W, 3)")
    if mask.shape != image.shape[:2]:
        raise CodebrimError(f"mask has shape {mask.shape}; give one with the image's shape, {image.shape[:2]}")
    components = trace_centerlines(list_mask_points(mask))
    measurements = [summarize_tracks(track_branches(image, branches), scale) for branches in components]
    return sorted(measurements, key=lambda measurement: -measurement.length_px)


def track_crack_finding(image: Array, mask: Mask) -> list[Track]:
    """The branches of all parts of one finding's `mask`, in the full-size `image`; none if it is too small to trace."""
    bitmap = mask.rasterize()
    components = trace_centerlines(list_mask_points(bitmap.to_array(), bitmap.xyxy[:2]))
    return track_branches(image, [branch for branches in components for branch in branches])


def measure_crack_finding(image: Array, mask: Mask, scale: Scale | None = None) -> CrackMeasurement | None:
    """All parts of one finding's `mask` as one crack. None if it is too small to trace."""
    return summarize_tracks(tracks, scale) if (tracks := track_crack_finding(image, mask)) else None
