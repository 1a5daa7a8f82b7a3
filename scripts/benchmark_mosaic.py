"""Run `detect starter` on a generated GeoTIFF; print its peak memory, and check the finding of one long crack.

The surface is one image, mirrored and repeated. The crack crosses several windows. Needs Linux.
"""

import argparse
import csv
import math
import os
import subprocess
import sys
import time
from pathlib import Path

_CRACK = (1200, 900), (6800, 3900)  # its ends, in pixels
_ORIGIN, _METERS_PER_PIXEL = (500_000, 5_000_000), 0.001
_BLOCK_SIZE = 512
# Images up to 250 megapixels are normally read whole, so a smaller test needs a lower threshold.
_DETECT_BY_WINDOW = """
import sys
from codebrim_tools.cli.main import main
from codebrim_tools.imaging import mosaic
mosaic.MAX_PIXELS = 0
sys.exit(main())
"""


def write_mosaic(path: Path, size: int, surface: str) -> None:
    """Blocks are JPEG-compressed, as in photogrammetry tools' exports."""
    import cv2
    import numpy as np
    import rasterio

    from codebrim_tools.imaging.image_io import read_image, resize_image
    from codebrim_tools.storage.sources import FileRef

    pixels = resize_image(read_image(FileRef.from_path(Path(surface))).pixels, (_BLOCK_SIZE // 2, _BLOCK_SIZE // 2))
    texture = np.pad(pixels, ((0, _BLOCK_SIZE // 2), (0, _BLOCK_SIZE // 2), (0, 0)), "symmetric")
    points = np.linspace(*_CRACK, 500) + np.random.default_rng(0).normal(0, 2.5, (500, 2))
    transform = rasterio.Affine(_METERS_PER_PIXEL, 0, _ORIGIN[0], 0, -_METERS_PER_PIXEL, _ORIGIN[1])
    options = {"tiled": True, "blockxsize": _BLOCK_SIZE, "blockysize": _BLOCK_SIZE, "compress": "jpeg"}
    with (
        rasterio.Env(GDAL_CACHEMAX=64),
        rasterio.open(path, "w", "GTiff", size, size, 3, "EPSG:32632", transform, "uint8", **options) as dataset,
    ):
        for _, window in dataset.block_windows(1):
            block, line = texture.copy(), np.rint(points - (window.col_off, window.row_off)).astype(np.int32)
            cv2.polylines(block, [line], False, (45, 42, 40), 3, cv2.LINE_AA)
            dataset.write(block[: window.height, : window.width].transpose(2, 0, 1), window=window)


def print_crack(findings_path: Path) -> None:
    """The model may leave gaps in the crack, so each value is expected from the finding's own box."""
    with findings_path.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    crack = max(rows, key=lambda row: float(row["length_mm"] or 0))
    x1, y1, x2, y2 = (float(crack[key]) for key in ("x1", "y1", "x2", "y2"))
    expected = {
        "map_x": _ORIGIN[0] + (x1 + x2) / 2 * _METERS_PER_PIXEL,
        "map_y": _ORIGIN[1] - (y1 + y2) / 2 * _METERS_PER_PIXEL,
        "length_mm": math.hypot(x2 - x1, y2 - y1) * _METERS_PER_PIXEL * 1000,  # plus 2% for its bends
    }
    print(f"{len(rows)} findings. The crack is drawn at {_CRACK}; the longest is found at {(x1, y1), (x2, y2)}.")
    for key, value in expected.items():
        print(f"{key}: {crack[key]}, expected {value:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("surface", help="an image of concrete without defects")
    parser.add_argument("work", type=Path, help="a new directory")
    parser.add_argument("--megapixels", type=float, default=1000, help="at least 50; default: 1000")
    parser.add_argument("--write-only", action="store_true", help="write the GeoTIFF, and stop")
    options = parser.parse_args()
    path, size = options.work / "mosaic.tif", math.ceil(math.sqrt(options.megapixels * 1e6))
    if options.write_only:
        options.work.mkdir(parents=True)
        return write_mosaic(path, size, options.surface)
    subprocess.run([sys.executable, *sys.argv, "--write-only"], check=True)  # children inherit this one's peak memory
    program = ["-m", "codebrim_tools"] if options.megapixels > 250 else ["-c", _DETECT_BY_WINDOW]
    command = [sys.executable, *program, "detect", "starter", str(path), "--out", str(options.work / "survey")]
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    seconds = f"{time.perf_counter() - start_time:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    print(f"{size}x{size} pixels: status {status}, {seconds}, peak {usage.ru_maxrss / 1024:.0f} MB")
    print_crack(options.work / "survey" / "findings.csv")


if __name__ == "__main__":
    main()
