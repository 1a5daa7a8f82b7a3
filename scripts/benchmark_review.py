"""The latencies of docs/review.md: python scripts/benchmark_review.py PHOTO [--images N] [--findings N].

PHOTO is a JPEG of about 16 megapixels, such as one of sdnet/val. Every image of the survey is that file under another
digest, so each is read and decoded anew. The server runs in its own process, and the browser is Chromium.
"""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from msgspec.structs import replace
from playwright.sync_api import Page, sync_playwright

from codebrim_tools import api
from codebrim_tools.measurement.cracks import track_crack_finding
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.masks import BitmapMask
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.masks import build_stored_mask
from codebrim_tools.survey.measurements import encode_tracks
from codebrim_tools.survey.opening import open_store
from codebrim_tools.survey.reading import read_survey
from codebrim_tools.survey.records import DetectedBox, LabelScores, StoredMask
from codebrim_tools.survey.sources import read_original
from codebrim_tools.survey.store import SurveyImage

STEP_COUNT = 60
JUMP_COUNT = 6
READABLE_IMAGE_COUNT = 40  # those that the measurement opens; the others have a preview and no original
PAUSE_SECONDS = 0.4  # between decisions: nine times the pace of 500 in half an hour
# Resolves to the milliseconds from a key press until the next frame after `condition` holds.
TIME_KEY = """async ([key, condition]) => {
    const viewer = OpenSeadragon.getViewer(document.querySelector(".canvas"));
    const isLoaded = (index) => {
        const { world } = viewer, item = world.getItemAt(index);
        return world.getItemCount() === 2 && item.getFullyLoaded() && !item.needsDraw();
    };
    const isStill = () => viewer.viewport.getZoom() === viewer.viewport.getZoom(true);
    const waitForFrame = () => new Promise(requestAnimationFrame);
    const start = performance.now();
    if (key) document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    await waitForFrame();
    await waitForFrame();
    while (!(condition === "sharp" ? isStill() && isLoaded(1) : viewer.world.getItemAt(0)?.getFullyLoaded())) {
        await waitForFrame();
    }
    return performance.now() - (key ? start : 0);
}"""


def build_mask(pixels: np.ndarray, rng: np.random.Generator) -> StoredMask:
    """A random walk of about 500 pixels, with its tracks."""
    size, canvas = pixels.shape[1::-1], np.zeros(pixels.shape[:2], np.uint8)
    points = rng.uniform(0.2, 0.7, 2) * size + rng.normal((8, 4), 5, (50, 2)).cumsum(0)
    bitmap = BitmapMask.from_array(cv2.polylines(canvas, [points.astype(np.int32)], False, 1, 7))
    return build_stored_mask(bitmap, size, encode_tracks(track_crack_finding(pixels, bitmap)))


def build_survey(root: Path, photo: Path, image_count: int, finding_count: int) -> Path:
    (root / "photos").mkdir()
    shutil.copy(photo, root / "photos/0.jpg")
    survey = api.detect("none", root / "photos", root / "survey")
    assert survey
    template = survey.record.photos[0]
    rng, content, pixels = np.random.default_rng(0), photo.read_bytes(), read_original(template, root / "survey").pixels
    masks = [build_mask(pixels, rng) for _ in range(finding_count // image_count)]
    with open_store(root / "survey") as store, store.transaction():
        files, preview = GeneratedFiles(store), root / f"survey/pictures/{template.preview}"
        images, preview_content = [store.list_images()[0]._replace(is_removed=True)], preview.read_bytes()
        for index in range(1, image_count + 1):
            name, boxes = f"{index}.jpg", []
            digest = hashlib.sha256(name.encode()).hexdigest()[: len(template.digest)]
            if index <= READABLE_IMAGE_COUNT:  # a decoder ignores bytes after a JPEG's end
                (root / "photos" / name).write_bytes(unique_content := content + name.encode())
                digest = compute_digest(unique_content)
            os.link(preview, preview.with_name(name))
            files.register(f"pictures/{name}", preview_content)
            for mask_index, mask in enumerate(masks):
                store.save_masks({(mask_id := f"{index} {mask_index}"): mask})
                boxes.append(DetectedBox(mask.bitmap.xyxy, {"Crack": LabelScores(0.5, 0.5, None)}, mask=mask_id))
            fields = {"name": name, "digest": digest, "preview": name, "source": (template.source[0], name)}
            images.append(SurveyImage(None, replace(template, boxes=boxes, findings=[], **fields)))
        store.save_images(images)
        read_survey(store)  # caches the measurements, as `detect` does
    return root / "survey"


def measure_page(page: Page, url: str) -> dict[str, list[float]]:
    times = defaultdict(list)
    for _ in range(3):
        page.goto("about:blank")
        page.goto(url)
        page.locator(".canvas").wait_for()
        times["open, to the first finding on its image"].append(page.evaluate(TIME_KEY, [None, "shown"]))
    for _ in range(STEP_COUNT):
        time.sleep(PAUSE_SECONDS)
        times["accept, to the next finding on its image"].append(page.evaluate(TIME_KEY, ["a", "shown"]))
    for _ in range(JUMP_COUNT):
        time.sleep(PAUSE_SECONDS)
        times["next image, to a sharp zoom"].append(page.evaluate(TIME_KEY, ["]", "sharp"]))
        page.evaluate(TIME_KEY, ["f", "sharp"])
        page.evaluate(TIME_KEY, ["ArrowRight", "shown"])
        page.evaluate(TIME_KEY, ["f", "sharp"])
        times["whole image, to a sharp zoom"].append(page.evaluate(TIME_KEY, ["ArrowRight", "sharp"]))
    for index in range(JUMP_COUNT):  # these are too far apart to be prefetched
        page.evaluate(f"location.hash = 'image={READABLE_IMAGE_COUNT - 3 * index}.jpg'")
        times["an image that is not decoded yet, to a sharp zoom"].append(
            page.evaluate(TIME_KEY, ["ArrowRight", "sharp"])
        )
        time.sleep(PAUSE_SECONDS)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--findings", type=int, default=10_000)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name, sync_playwright() as playwright:
        directory = build_survey(Path(name), arguments.photo, arguments.images, arguments.findings)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page, start_time = browser.new_page(viewport={"width": 1440, "height": 900}), time.perf_counter()
        command = [sys.executable, "-m", "codebrim_tools", "review", str(directory), "--no-browser"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().split()[-1] if process.stdout else ""
                times = {"the command, to its address": [1000 * (time.perf_counter() - start_time)]}
                times |= measure_page(page, url)
            finally:
                process.kill()
    for title, values in times.items():
        print(f"{title}: median {statistics.median(values):.0f} ms, maximum {max(values):.0f} ms, of {len(values)}")


if __name__ == "__main__":
    main()
