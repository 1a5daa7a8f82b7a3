"""The figures of docs/measurement.md: python scripts/benchmark_measurement.py DATA [SECTION ...].

DATA holds crack-widths/profiles.csv and sdnet/val/*.jpg.
"""

import argparse
import csv
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import shapely

from codebrim_tools.measurement.areas import measure_area
from codebrim_tools.measurement.box_tracing import trace_box_crack, trace_polyline_crack
from codebrim_tools.measurement.changes import compare_findings
from codebrim_tools.measurement.cracks import measure_crack_finding, measure_cracks, summarize_tracks
from codebrim_tools.measurement.features import ImageFeatures, extract_features
from codebrim_tools.measurement.markers import detect_marker_scale
from codebrim_tools.measurement.merges import propose_merges
from codebrim_tools.measurement.profiles import OFFSETS, WidthModel, estimate_contrasts, integrate_darkness
from codebrim_tools.measurement.registration import register_images, register_surveys
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.masks import BitmapMask, PolygonMask

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import measurement_scenes as scenes

WIDTHS_PX = (0.3, 0.5, 1, 1.5, 2, 3, 5, 10, 25, 50)


def measure_cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def score_real_widths(data_directory: Path) -> None:
    """Leave one site out: the constants that score a site are chosen on the other sites."""
    with (data_directory / "crack-widths/profiles.csv").open() as file:
        rows = list(csv.DictReader(file))
    profiles = np.array([row["intensities"].split()[-len(OFFSETS) :] for row in rows], float)
    sites = np.array([row["site"] for row in rows])
    widths, scales = (np.array([row[key] for row in rows], float) for key in ("width_mm", "mm_per_pixel"))
    errors_by_model = {}
    for contrast, inflation in product((0.76, 0.82, 0.88, 0.94, 1.0), (2.0, 4.0)):
        model = WidthModel(prior_contrast=contrast, noise_inflation=inflation)
        contrasts = estimate_contrasts(profiles, model)[0]
        for margin in (1.5, 2.5, 3.5):
            model = replace(model, margin=margin)
            errors_by_model[model] = np.abs(integrate_darkness(profiles, model) / contrasts * scales - widths)
    errors = np.zeros(len(rows))
    for site in np.unique(sites):
        is_scored = sites == site
        losses = {model: values[~is_scored].mean() for model, values in errors_by_model.items()}
        model = min(losses, key=losses.__getitem__)
        errors[is_scored] = errors_by_model[model][is_scored]
        print(f"{site}: {is_scored.sum()} profiles, MAE {errors[is_scored].mean():.4f} mm with {model}")
    print(f"held-out MAE {errors.mean():.4f} mm; default constants {errors_by_model[WidthModel()].mean():.4f} mm")


def score_rendered_defects(data_directory: Path, repeat_count: int = 6) -> None:
    """One surface unit is 1 mm, and one pixel at the image's center."""
    size = (900, 700)
    for contrasts in ((0.8, 0.95), (0.6, 0.8)):
        rng = np.random.default_rng(1)
        length_errors, area_errors, extent_errors, passed_widths, covered_widths = [], [], [], Counter[float](), 0
        for width, _ in product(WIDTHS_PX, range(repeat_count)):
            camera = scenes.create_camera(size, 30, rng.uniform(0, 7))
            curve = scenes.create_curve(rng, (130, 0), 320)
            gray = 160 * (1 - rng.uniform(*contrasts) * scenes.render_crack(size, camera, curve, width))
            scenes.render_marker(gray, camera, (-220, 0), 150)
            image = scenes.degrade_image(rng, gray, rng.uniform(0.5, 1.5), rng.uniform(1, 5))
            scale = detect_marker_scale(image, 150)
            points = scenes.project_points(camera, curve) + rng.uniform(-1.5, 1.5, 2)
            crack = measure_cracks(image, scenes.draw_mask(size, points, int(rng.integers(4, 13)), 2), scale)[0]
            assert crack.length_mm and crack.median_width_mm and crack.width_uncertainty_mm
            length_errors.append(crack.length_mm / 320 - 1)
            mm_per_pixel, width_error = crack.median_width_mm / crack.median_width_px, crack.median_width_mm - width
            passed_widths[width] += abs(width_error) <= max(0.2 * mm_per_pixel, 0.1 * width)
            covered_widths += abs(width_error) <= 2 * crack.width_uncertainty_mm
            outline = scenes.create_outline(rng, (130, 0), rng.uniform(20, 100))
            mask = BitmapMask.from_array(scenes.fill_outline(size, scenes.project_points(camera, outline)))
            spall = measure_area(mask.xyxy, mask, scale)
            assert spall.area_mm2 and spall.extent_mm
            area_errors.append(spall.area_mm2 / cv2.contourArea(outline.astype(np.float32)) - 1)
            extent_errors.append(spall.extent_mm / np.linalg.norm(outline[:, None] - outline, axis=2).max() - 1)
        print(f"interior contrast {contrasts}: {len(length_errors)} scenes")
        for name, errors in (("length", length_errors), ("area", area_errors), ("extent", extent_errors)):
            print(f"  {name}: {np.sum(np.abs(errors) <= 0.03)} within 3%, largest error {np.abs(errors).max():.1%}")
        print(f"  width: {passed_widths.total()} within tolerance {dict(passed_widths)}")
        print(f"  width: {covered_widths} within two uncertainties")


def score_drawn_cracks(data_directory: Path, repeat_count: int = 6) -> None:
    """Boxes are up to 30 pixels too large. Polylines have a vertex for each 40 pixels, up to 4 pixels off."""
    rng, size = np.random.default_rng(1), (420, 420)
    errors: dict[str, list[tuple[float, float]]] = {"box": [], "polyline": [], "polygon": []}
    for width, _ in product(WIDTHS_PX[:-1], range(repeat_count)):
        curve = scenes.create_curve(rng, (210, 210), 320)
        gray = 160 * (1 - rng.uniform(0.8, 0.95) * scenes.render_crack(size, np.eye(3), curve, width))
        image = scenes.degrade_image(rng, gray, rng.uniform(0.5, 1.5), rng.uniform(1, 5))
        margins = width / 2 + rng.uniform(0, 30, (2, 2))
        box_track = trace_box_crack(image, [*curve.min(0) - margins[0], *curve.max(0) + margins[1]])
        vertices = curve[::160] + rng.uniform(-4, 4, (9, 2)) / np.sqrt(2)
        outline = shapely.LineString(vertices).buffer(width / 2 + rng.uniform(8, 25), join_style="bevel", quad_segs=1)
        cracks = {
            name: summarize_tracks([track], None) if track else None
            for name, track in (("box", box_track), ("polyline", trace_polyline_crack(image, vertices)))
        }
        cracks["polygon"] = measure_crack_finding(image, PolygonMask([shapely.get_coordinates(outline)]))
        for name, crack in cracks.items():
            length, median_width = (crack.length_px, crack.median_width_px) if crack else (0, 0)
            errors[name].append((length / 320 - 1, (median_width - width) / max(0.2, 0.1 * width)))
    for name, rows in errors.items():
        length_errors, width_errors = np.abs(rows).T
        print(f"{name}: of {len(rows)}, {(length_errors <= 0.03).sum()} lengths within 3%, ", end="")
        print(f"largest error {length_errors.max():.1%}; {(width_errors <= 1).sum()} widths within tolerance")


def read_surfaces(data_directory: Path) -> list[Array]:
    """Each sdnet validation photo at half size."""
    paths = sorted((data_directory / "sdnet/val").glob("*.jpg"))
    return [np.asarray(cv2.imread(str(path), cv2.IMREAD_REDUCED_GRAYSCALE_2)) for path in paths]


def score_views(data_directory: Path) -> None:
    """Six views of each photo, all in one shuffled survey; then a second survey of each photo with two changes."""
    for seed in (1, 2, 3):
        score_random_views(data_directory, np.random.default_rng(seed))


def score_random_views(data_directory: Path, rng: np.random.Generator) -> None:
    centers = np.array(list(product((800, 1150, 1500), (750, 1050))))
    all_features: list[ImageFeatures] = []
    all_observations, exact_count, statuses = [], 0, Counter[str]()
    surfaces = read_surfaces(data_directory)
    order = rng.permutation(len(surfaces) * len(centers)).tolist()
    for index, surface in enumerate(surfaces):
        defects = scenes.create_defects(rng, surface.shape[::-1])
        cracks = [i for i, (label, _) in enumerate(defects) if label == "Crack"]
        grown, added = sorted(cracks, key=lambda i: np.linalg.norm(defects[i][1].mean(0) - (1150, 900)))[:2]
        previous_defects = list(defects)
        previous_defects[grown] = "Crack", defects[grown][1][: len(defects[grown][1]) * 2 // 3]
        del previous_defects[added]
        previous_features, previous = scenes.photograph_surface(rng, surface, previous_defects, centers)
        features, current = scenes.photograph_surface(rng, surface, defects, centers + rng.uniform(-60, 60, (6, 2)))
        changes = compare_findings(previous, current, register_surveys(previous_features, features))
        statuses.update(change.status for change in changes)
        reported = [
            (change.status, None if change.current_id is None else current[change.current_id].defect_id)
            for change in changes
            if change.status not in ("unchanged", "not_photographed")
        ]
        exact_count += Counter(reported) == Counter([("grown", grown), ("new", added)])
        all_observations += [
            replace(
                observation,
                id=1000 * index + observation.id,
                defect_id=1000 * index + observation.defect_id,
                image_index=order[len(all_features) + observation.image_index],
            )
            for observation in current
        ]
        all_features += features
    print(f"comparisons that name exactly the two changes: {exact_count} of {len(surfaces)}; {dict(statuses)}")
    all_features = [all_features[index] for index in np.argsort(order)]
    registrations = register_images(all_features)
    for name, observations in (
        ("masks", all_observations),
        ("boxes", [replace(o, mask=None) for o in all_observations]),
    ):
        counts = scenes.count_merged_pairs(observations, propose_merges(observations, registrations))
        print("{}: {} duplicate pairs, {} merged, {} wrong merges".format(name, *counts))


def measure_cpu_times(data_directory: Path) -> None:
    rng = np.random.default_rng(0)
    image = np.asarray(cv2.imread(str(min((data_directory / "sdnet/val").glob("*.jpg")))))
    size = image.shape[1], image.shape[0]
    for length in (500, 4000):
        curve = scenes.create_curve(rng, np.divide(size, 2), length, 0.6)
        cv2.polylines(image, [curve.astype(np.int32)], False, (40, 40, 40), 1)
        mask = BitmapMask.from_array(scenes.draw_mask(size, curve))
        seconds = min(measure_cpu_seconds(measure_crack_finding, image, mask) for _ in range(3))
        print(f"crack of {length} pixels: {1000 * seconds:.0f} ms")
    for function in (detect_marker_scale, extract_features):
        print(f"{function.__name__}: {1000 * min(measure_cpu_seconds(function, image) for _ in range(3)):.0f} ms")


def measure_registration_times(data_directory: Path) -> None:
    """Frames that overlap by half, in random order, so that the index of descriptors must find every pair."""
    rng, frames = np.random.default_rng(0), list[ImageFeatures]()
    for _ in range(32):
        strip = scenes.create_texture(rng, (128 * 26, 192)).clip(0, 255).astype(np.uint8)
        frames += [extract_features(strip[:, x : x + 256]) for x in range(0, 128 * 25, 128)]
    register_images(frames[:2])  # imports are not timed
    for count in (50, 200, 800):
        start = time.process_time()
        overlap_count = len(register_images([frames[index] for index in rng.permutation(count)]))
        milliseconds = 1000 * (time.process_time() - start) / count
        print(f"{count} frames: {overlap_count} of {count // 25 * 24} overlaps, {milliseconds:.1f} ms for each frame")


SECTIONS: dict[str, Callable[[Path], None]] = {
    "widths": score_real_widths,
    "rendered": score_rendered_defects,
    "drawn": score_drawn_cracks,
    "views": score_views,
    "times": measure_cpu_times,
    "registration": measure_registration_times,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments.data_directory)
