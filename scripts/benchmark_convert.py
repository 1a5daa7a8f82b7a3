"""Time `convert` beside globox, supervision and Datumaro, on each format that they share with it.

Times are of whole processes, the least of --repeats runs. By default the peers write no images, so `convert` gets
--labels-only; in the cases that end in `+images`, every tool writes them. Needs Linux or macOS.
"""

import argparse
import compileall
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import codebrim_tools

SCRIPTS = Path(__file__).resolve().parent
PEERS = ("globox", "supervision", "datumaro")
# SOURCE:TARGET, and the peers that have both formats. Datumaro's LabelMe is another format, in XML.
CASES = {
    **dict.fromkeys(("voc:yolo", "voc:coco", "yolo:coco", "yolo:voc", "coco:yolo", "coco:voc"), PEERS),
    "cvat:yolo": ("globox", "datumaro"),
    "labelme:yolo": ("globox", "supervision"),
    "coco-seg:yolo-seg": ("supervision",),
    "yolo-seg:coco": ("supervision",),
    "coco-seg:masks": ("datumaro",),
    "voc-seg:coco": ("datumaro",),
    "voc:yolo+images": ("supervision", "datumaro"),
}


def measure_command(command: list[object], work_directory: Path, repeats: int) -> tuple[float, float]:
    """Wall-clock seconds, and CPU seconds with those of child processes. Each run gets a new directory as OUT."""
    results: list[tuple[float, float]] = []
    while len(results) < repeats and sum(seconds for seconds, _ in results) < 5:  # long runs vary little
        output_directory = f"{tempfile.mkdtemp(dir=work_directory)}/out"
        arguments = [output_directory if argument == "OUT" else str(argument) for argument in command]
        with tempfile.TemporaryFile("w+") as log:
            start_time = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=log, stderr=log).pid, 0)
            results.append((time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime))
            if status:
                log.seek(0)
                sys.exit(f"{shlex.join(arguments)} failed:\n{log.read()}")
    return min(seconds for seconds, _ in results), min(seconds for _, seconds in results)


def measure_case(case: str, count: int, options: argparse.Namespace) -> list[str]:
    """The cells of one row."""
    formats, _, images = case.partition("+")
    source, target = formats.split(":")
    data, outputs = options.work / f"{source}-{count}", options.work / "outputs"
    outputs.mkdir(parents=True, exist_ok=True)
    if not data.exists():
        subprocess.run([sys.executable, SCRIPTS / "benchmark_convert_data.py", source, str(count), data], check=True)
    command = [sys.executable, "-m", "codebrim_tools", "convert", data, "OUT", "--to", target]
    times = {"convert": measure_command(command + ["--labels-only"] * (not images), outputs, options.repeats)}
    for peer in (peer for peer in CASES[case] if options.peers and peer in options.tools):
        command = [options.peers, SCRIPTS / "peer_converters.py", peer, source, target, data, "OUT", images]
        times[peer] = measure_command(command, outputs, options.repeats)
    if peer_times := [times[peer] for peer in PEERS if peer in times]:
        wall_seconds, cpu_seconds = map(min, zip(*peer_times, strict=True))
        times["ratio"] = wall_seconds / times["convert"][0], cpu_seconds / times["convert"][1]
    columns = ("convert", *PEERS, "ratio")
    return [case, str(count), *("{:.2f} ({:.2f})".format(*times[name]) if name in times else "" for name in columns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--peers", metavar="PYTHON", help="has globox, supervision and Datumaro")
    parser.add_argument("--tools", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--counts", nargs="+", type=int, default=[1500, 15000])
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark/convert"), help="where inputs are kept")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for directory in (package := Path(codebrim_tools.__path__[0]), *filter(Path.is_symlink, package.iterdir())):
        compileall.compile_dir(directory, quiet=1)  # as pip does for an installed package, and did for the peers
    print(f"| Seconds (CPU) | Images | convert | {' | '.join(PEERS)} | Fastest peer / convert |")
    print("| --- |" + " ---: |" * 6)
    for case in options.cases:
        for count in options.counts:
            print(f"| {' | '.join(measure_case(case, count, options))} |", flush=True)
    shutil.rmtree(options.work / "outputs")  # only now: ext4 creates files slowly after many were deleted


if __name__ == "__main__":
    main()
