"""The time and memory of `report` on a large survey. `create DIR` renders one, and `run DIR` reports on a copy."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pytest

from codebrim_tools import api

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import measurement_scenes as scenes
from predictor_double import SPALL_COLOR, install_predictor_double


def create_strip_survey(directory: Path, image_count: int) -> None:
    """`directory`/findings: 480x360 frames that overlap by half, each with three cracks and two spalls."""
    rng, photos = np.random.default_rng(0), directory / "photos/deck"
    noise = rng.standard_normal((360, 240 * (image_count + 1)), np.float32)
    strip = np.dstack([np.clip(180 + 60 * cv2.GaussianBlur(noise, (0, 0), 3), 150, 210).astype(np.uint8)] * 3)
    for left in range(0, strip.shape[1], 240):
        for y in (70, 180)[: 1 + left // 240 % 2]:
            curve = scenes.create_curve(rng, (left + 120, y), rng.uniform(100, 200), 0)
            cv2.polylines(strip, [curve.astype(np.int32)], False, (20, 20, 20), 2)
        cv2.fillPoly(strip, [scenes.create_outline(rng, (left + 120, 300), 35).astype(np.int32)], SPALL_COLOR)
    photos.mkdir(parents=True)
    for index in range(image_count):
        cv2.imwrite(str(photos / f"{index:04d}.jpg"), strip[:, 240 * index : 240 * index + 480, ::-1])
    (directory / "elements.csv").write_text("number,name,material,quantity,unit\n12,Deck,reinforced concrete,1e5,m2\n")
    with pytest.MonkeyPatch.context() as patch:
        install_predictor_double(patch)
        api.detect("starter", photos.parent, directory / "findings", mm_per_pixel=1)


def measure_report_command(directory: Path) -> None:
    """The first `report` registers the images, and the second finds the registrations stored."""
    command = "-m codebrim_tools report findings --elements elements.csv --pdf report.pdf --xlsx report.xlsx"
    counts = [len((directory / f"findings/{name}.csv").read_text().splitlines()) - 1 for name in ("photos", "findings")]
    print("{} images, {} findings".format(*counts))
    with TemporaryDirectory() as copy:
        shutil.copytree(directory, copy, dirs_exist_ok=True)
        for name in ("first", "second"):
            start = time.perf_counter()
            with subprocess.Popen([sys.executable, *command.split()], cwd=copy, stdout=subprocess.DEVNULL) as child:
                _, status, usage = os.wait4(child.pid, 0)
            assert status == 0
            seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
            print(f"{name} report: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {usage.ru_maxrss * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("create", "run"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("--image-count", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.action == "create":
        create_strip_survey(arguments.directory, arguments.image_count)
    else:
        measure_report_command(arguments.directory)
