"""Time training and detection on a GPU, beside CUDA darknet, the CPU and Ultralytics. It downloads nothing.

steps DATA           the built-in training loop alone, with its data loading; needs neither OpenVINO nor darknet
train DATA           `codebrim train` as a whole command on both engines, from random weights
detect RUN IMAGES    `codebrim detect --csv-only --no-verify` as a whole command on each device
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmark import SCRIPTS, measure_command

CODEBRIM = [sys.executable, "-m", "codebrim_tools"]
BATCH_SIZE = 16


def time_steps(options: argparse.Namespace, directory: Path) -> None:
    from codebrim_tools.backends.device import select_device
    from codebrim_tools.backends.distributed import ProcessGroup
    from codebrim_tools.converters.read import read_dataset
    from codebrim_tools.darknet_cfg.architectures import generate_cfg
    from codebrim_tools.darknet_cfg.graph import build_graph
    from codebrim_tools.darknet_cfg.initialization import create_random_weights
    from codebrim_tools.training.detector import trainer

    dataset, device = read_dataset(options.data), select_device(options.device)
    graph = build_graph(generate_cfg(options.model, len(dataset.classes), options.size))
    weights, iterations = create_random_weights(graph, 0), options.iterations
    config = trainer.DetectorTrainingConfig(graph, weights, frozenset(), BATCH_SIZE, 1e-3, iterations, None, 0)
    print(f"| {options.model} on {device}, to iteration | Seconds | ms per iteration |\n| ---: | ---: | ---: |")
    start_time = previous_time = time.perf_counter()
    with patch.object(trainer, "write_file"):  # the checkpoints would take gigabytes
        for checkpoint in trainer.iter_checkpoints(config, dataset.samples, directory, None, device, ProcessGroup()):
            now = time.perf_counter()
            milliseconds, previous_time = 1000 * (now - previous_time) / len(checkpoint.losses), now
            print(f"| {checkpoint.iteration} | {now - start_time:.1f} | {milliseconds:.1f} |", flush=True)


def time_commands(commands: dict[str, list[str]], output_directory: Path) -> None:
    print("| Command | Seconds | MB |\n| --- | ---: | ---: |")
    for name, command in commands.items():
        print(f"| {name} | {measure_command(command, output_directory, 3)} |", flush=True)


def time_training(options: argparse.Namespace, directory: Path) -> None:
    flags = f"--model {options.model} --size {options.size} --batch {BATCH_SIZE} --iterations {options.iterations}"
    command = [*CODEBRIM, "train", options.data, "--out", str(directory / "out"), "--weights", "none", *flags.split()]
    commands = {"built-in engine": [*command, "--engine", "torch", "--device", options.device]}
    if options.darknet:
        commands["darknet"] = [*command, "--engine", "darknet", "--darknet", options.darknet]
    time_commands(commands, directory / "out")


def time_detection(options: argparse.Namespace, directory: Path) -> None:
    output_directory = directory / "out"
    command = [*CODEBRIM, "detect", options.run, options.images, "--out", str(output_directory)]
    command += ["--csv-only", "--no-verify"]
    commands = {name: [*command, "--device", name] for name in options.devices.split(",")}
    if options.yolo:
        (directory / "images").symlink_to(Path(options.images).resolve())
        arguments = ["ultralytics", options.yolo, str(directory), str(output_directory)]
        commands["Ultralytics"] = [options.peers, str(SCRIPTS / "peers.py"), *arguments]
    time_commands(commands, output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_command = parser.add_subparsers(required=True).add_parser
    for name, handler in (("steps", time_steps), ("train", time_training)):
        command = add_command(name)
        command.set_defaults(handler=handler)
        command.add_argument("data")
        command.add_argument("--model", default="yolov4-tiny")
        command.add_argument("--size", type=int, default=320)
        command.add_argument("--iterations", type=int, default=1500)
        command.add_argument("--device", default="cuda")
    command.add_argument("--darknet", metavar="PATH", help="a CUDA build")
    command = add_command("detect")
    command.set_defaults(handler=time_detection)
    command.add_argument("run")
    command.add_argument("images")
    command.add_argument("--devices", default="cuda,cpu,auto")
    command.add_argument("--yolo", metavar="FILE", help="Ultralytics weights")
    command.add_argument("--peers", metavar="PYTHON", default=sys.executable, help="has Ultralytics")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        options.handler(options, Path(directory))


if __name__ == "__main__":
    main()
