"""Time the networks against darknet's CPU build and against plain PyTorch, in one run.

darknet's times are those it prints: "Predicted in" and the seconds of a training iteration, without image loading.
Ours run from a file to boxes, over many images, or over a full training step. YOLOv4's weights are random.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

from codebrim_tools import api
from codebrim_tools.backends.distributed import ProcessGroup
from codebrim_tools.backends.onnx_models import build_detector_onnx
from codebrim_tools.backends.quantization import measure_ranges
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import create_random_weights
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.darknet_cfg.schedule import set_schedule
from codebrim_tools.darknet_cfg.text import format_cfg
from codebrim_tools.darknet_cfg.weights import encode_weights
from codebrim_tools.imaging.crops import compute_crop_windows, extract_crops
from codebrim_tools.imaging.image_io import read_image, read_sample_image
from codebrim_tools.inference.decoding import prepare_network_input
from codebrim_tools.inference.detector import Detector
from codebrim_tools.inference.loading import create_detector_backend, load_model
from codebrim_tools.modeling.recipes import VGG16
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.system.hardware import get_cpu_name
from codebrim_tools.system.parallel import map_in_threads
from codebrim_tools.training.demo_dataset import draw_dataset
from codebrim_tools.training.detector import trainer
from codebrim_tools.training.detector.tensor_batch import collate_batch
from codebrim_tools.training.detector.transforms import DetectionBatches

Row = tuple[str, float, float]  # the work, and the peer's seconds and ours
INPUT_SIZE, BATCH_SIZE = 416, 16


def time_per_item(function: Callable[[Any], object], items: list, threads: bool = True) -> float:
    def time_pass(subset: list) -> float:
        start_time = time.perf_counter()
        list(map_in_threads(function, subset, "timing") if threads else map(function, subset))
        return (time.perf_counter() - start_time) / len(subset)

    time_pass(items[:2])
    return time_pass(items)


def write_network(name: str, directory: Path) -> Path:
    sections = generate_cfg(name, 5, INPUT_SIZE)
    set_schedule(sections, 3)
    sections[0].set_options(batch=BATCH_SIZE, subdivisions=1)
    (directory / f"{name}.cfg").write_text(format_cfg(sections))
    (directory / f"{name}.names").write_text((directory / "obj.names").read_text())
    (directory / f"{name}.weights").write_bytes(encode_weights(create_random_weights(build_graph(sections), 0)))
    return directory / f"{name}.weights"


def run_darknet(darknet: str, directory: Path, job: str, name: str, images: str = "") -> str:
    command = [darknet, "detector", job, "obj.data", f"{name}.cfg", f"{name}.weights", "-dont_show"]
    process = subprocess.run(command, cwd=directory, input=images, capture_output=True, text=True)
    return process.stdout + process.stderr


def time_inference(darknet: str, directory: Path, name: str) -> Iterator[Row]:
    model, paths = read_model(write_network(name, directory)), sorted(directory.glob("train/*.jpg"))[:20]
    output = run_darknet(darknet, directory, "test", name, "".join(f"{path}\n" for path in paths[:5]))
    peer_seconds = statistics.median(map(float, re.findall(r"Predicted in ([\d.]+) milli", output))) / 1000
    image = read_image(FileRef.from_path(paths[0]))
    network_input = prepare_network_input(image.pixels, image.size, model.graph, False)[None]
    ranges = measure_ranges(build_detector_onnx(model), [network_input])
    for precision, int8_ranges in (("float32", None), ("int8", ranges)):
        detector = Detector(model.graph, create_detector_backend(model, "cpu", int8_ranges))
        seconds = time_per_item(lambda path, detect=detector: detect(read_image(FileRef.from_path(path))), paths * 2)  # type: ignore[misc]
        yield f"{name} at {INPUT_SIZE}, an image, ours in {precision}", peer_seconds, seconds


def time_training(darknet: str, directory: Path) -> Iterator[Row]:
    model = read_model(write_network("yolov4-tiny", directory))
    output = run_darknet(darknet, directory, "train", "yolov4-tiny")
    peer_seconds = statistics.median(map(float, re.findall(r"rate, ([\d.]+) seconds", output)))
    job = trainer.DetectorTrainingConfig(model.graph, model.weights, frozenset(), BATCH_SIZE, 1e-3, 100, None, 0)
    engine = trainer.DetectorTrainer(job, torch.device("cpu"), ProcessGroup())
    batches = DetectionBatches(
        read_dataset(directory).select_split("train").samples, model.graph.size, False, BATCH_SIZE, 0
    )
    seconds = time_per_item(
        lambda n: engine.step(collate_batch(batches[n, model.graph.size, 1.0]), 1e-3, 1), [*range(6)], threads=False
    )
    yield f"yolov4-tiny at {INPUT_SIZE}, a training step of {BATCH_SIZE} images", peer_seconds, seconds


def time_verifier(run: str) -> Iterator[Row]:
    predictor = load_model(run)
    assert predictor.run and predictor.verifier_stage
    samples = predictor.run.read_dataset().select_split("val").samples[::8]
    images = [read_sample_image(sample, predictor.get_decode_size) for sample in samples]
    pairs = [(image, predictor.propose_boxes(image)) for image in images]
    verifier_stage, net = predictor.verifier_stage, timm.create_model(VGG16).eval()

    @torch.inference_mode()
    def run_plain_vgg(pair: tuple) -> object:
        image, detections = pair
        xyxy = detections.xyxy[detections.scores.max(1, initial=0) >= verifier_stage.verifier.min_score]
        crops = extract_crops(image, compute_crop_windows(xyxy, 1, 1), 224)
        return len(xyxy) and net(torch.from_numpy(crops).permute(0, 3, 1, 2) / 255)

    seconds = time_per_item(
        lambda pair: verifier_stage.fusion(pair[1], verifier_stage.verifier(*pair), pair[0].size), pairs
    )
    yield (
        "the verifier, an image; VGG16 at 224 on the same boxes",
        time_per_item(run_plain_vgg, pairs, threads=False),
        seconds,
    )


def time_plain_epoch(train: int, val: int) -> float:
    """Scheme c as it is usually written, with patches that are decoded already."""
    net = timm.create_model(VGG16, num_classes=4, drop_rate=0.5)
    net.features[:26].requires_grad_(False)  # type: ignore[index]
    optimizer = torch.optim.SGD([parameter for parameter in net.parameters() if parameter.requires_grad], 1e-3, 0.9)
    start_time = time.perf_counter()
    for batch in np.array_split(range(train), -(-train // 32)):
        optimizer.zero_grad()
        outputs = net(torch.rand(len(batch), 3, 224, 224))
        torch.nn.functional.cross_entropy(outputs, torch.zeros(len(batch), dtype=torch.long)).backward()
        optimizer.step()
    with torch.no_grad():
        for batch in np.array_split(range(val), -(-val // 32)):
            net.eval()(torch.rand(len(batch), 3, 224, 224))
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--darknet", metavar="PATH", help="a CPU build with AVX and OpenMP")
    parser.add_argument("--only", choices=("inference", "training"), help="of the comparisons with darknet")
    parser.add_argument("--run", help="a run with a verifier")
    parser.add_argument("--plain-epoch", nargs=2, type=int, metavar=("TRAIN", "VAL"), help="of this many patches")
    options = parser.parse_args()
    print(f"{get_cpu_name()}\n\n| Work | Peer, ms | Ours, ms | Ratio |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        jobs, directory = [time_verifier(options.run)] if options.run else [], Path(temporary_directory, "yolo")
        if options.darknet:
            darknet = str(Path(options.darknet).resolve())
            draw_dataset(Path(temporary_directory, "drawn"), 40)
            api.convert(Path(temporary_directory, "drawn"), directory)
            if options.only != "training":
                jobs += [time_inference(darknet, directory, name) for name in ("yolov4-tiny", "yolov4")]
            if options.only != "inference":
                jobs.append(time_training(darknet, directory))
        for name, peer_seconds, seconds in (row for job in jobs for row in job):
            print(
                f"| {name} | {1000 * peer_seconds:.0f} | {1000 * seconds:.1f} | {peer_seconds / seconds:.1f} |",
                flush=True,
            )
    if options.plain_epoch:
        print(f"\nOne epoch of scheme c in a plain loop: {time_plain_epoch(*options.plain_epoch):.1f} s")


if __name__ == "__main__":
    main()
