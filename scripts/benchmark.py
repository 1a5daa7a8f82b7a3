"""Time each feature through the command line and the Python API, small and large, with peak memory.

Inputs are generated. CLI times are of the entire process; API times exclude the import. Each is the median of
--repeats runs. Peers run in between, with the Python that --peers names. Needs Linux or macOS, and an idle machine.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from codebrim_tools.system.hardware import get_cpu_name

SCRIPTS = Path(__file__).resolve().parent
_TIMED_CALL = """
import sys, time
from codebrim_tools import api
data, out, run, model = sys.argv[1:]
api.{name}
start_time = time.perf_counter()
api.{call}
print(time.perf_counter() - start_time)
"""


@dataclass(frozen=True)
class Case:
    name: str
    data: str  # a KIND of benchmark_data.py
    counts: tuple[int, ...]
    command: str
    call: str
    peers: dict[str, str] = field(default_factory=dict)


def _build_scoring_case(protocol: str) -> Case:
    return Case(
        f"eval --detections, {protocol}",
        "scores",
        (500, 5000),
        f"eval {{data}}/ground_truth.json --detections {{data}}/detections.json --protocol {protocol}",
        f"evaluate(data + '/ground_truth.json', detections=data + '/detections.json', protocol='{protocol}')",
        {name: f"coco {name} {{data}} {protocol}" for name in ("hotcoco", "faster_coco_eval", "pycocotools")},
    )


def _build_csv_only_case(name: str, data: str, counts: tuple[int, ...]) -> Case:
    return Case(
        f"detect --no-verify --csv-only, {name}",
        data,
        counts,
        "detect {run} {data} --out {out} --no-verify --csv-only --tile 0",
        "detect(run, data, out, verify=False, csv_only=True, tile=0)",
        {"OpenCV 4 DNN": "opencv_dnn {run} {data} {out}", "Ultralytics": "ultralytics {yolo} {data} {out}"},
    )


CASES = [
    Case("--help", "synthetic", (30,), "--help", ""),
    Case(
        "convert --labels-only",
        "labels",
        (1500, 15000),
        "convert {data} {out} --labels-only",
        "convert(data, out, labels_only=True)",
        {name: name + " {data} {out}" for name in ("globox", "supervision")},
    ),
    Case(
        "convert --max-side 1024, 16 MP",
        "large",
        (10, 100),
        "convert {data} {out} --max-side 1024",
        "convert(data, out, max_side=1024)",
        {
            "OpenCV loop": "opencv {data} {out} 1",
            "OpenCV, a thread a core": f"opencv {{data}} {{out}} {os.cpu_count()}",
        },
    ),
    Case("convert, with splitting", "synthetic", (30, 300, 3000), "convert {data} {out}", "convert(data, out)"),
    Case("check", "synthetic", (30, 300, 3000), "check {data}", "check(data)"),
    _build_scoring_case("voc12"),
    _build_scoring_case("coco"),
    Case(
        "eval --detections --html",
        "scores",
        (500, 5000),
        "eval {data}/ground_truth.json --detections {data}/detections.json --html {out}/a.html",
        "write_report(api.evaluate(data + '/ground_truth.json', detections=data + '/detections.json'), "
        "html=out + '/a.html')",
    ),
    Case(
        "train --iterations 20",
        "synthetic",
        (30, 300),
        "train {data} --out {out} --iterations 20 --engine torch",
        "train(data, out, api.TrainOptions('torch', iterations=20))",
    ),
    Case("eval --model", "synthetic", (30, 300), "eval {data} --model {run}", "evaluate(data, model=run)"),
    Case("compare", "synthetic", (30, 300), "compare {run} {run} --data {data}", "compare([run, run], data=data)"),
    Case(
        "detect, with report",
        "survey",
        (1, 200, 2000),
        "detect {run} {data} --out {out}",
        "detect(run, data, out)",
        {"OpenCV 4 DNN": "opencv_dnn {run} {data} {out}"},
    ),
    _build_csv_only_case("640 px", "survey", (200, 2000)),
    _build_csv_only_case("16 MP", "large", (20, 200)),
    Case("detect, 16 MP in tiles", "large", (2, 20), "detect {run} {data} --out {out}", "detect(run, data, out)"),
    Case("enhance", "survey", (200, 2000), "enhance {data} --out {out}", "enhance(data, out)"),
    Case("export", "survey", (1,), "export {run} --out {out}/a.onnx", "export(run, out + '/a.onnx')"),
    Case(
        "classify train --epochs 1",
        "patches",
        (200, 2000),
        "classify train {data} --out {out} --epochs 1",
        "train_classifier(data, out, api.ClassifierOptions(epochs=1))",
    ),
    Case(
        "classify eval",
        "patches",
        (200, 2000),
        "classify eval {data} --model {model}",
        "evaluate_classifier(data, model)",
    ),
    Case("classify predict", "patches", (200, 2000), "classify predict {model} {data}", "predict(model, data)"),
    Case("explain", "patches", (20, 200), "explain {model} {data} --out {out}", "explain(model, data, out)"),
]


def measure_command(command: list[str], output_directory: Path, repeats: int, reports_time: bool = False) -> str:
    """Return the table cells `seconds | megabytes`."""
    seconds, peak_megabytes = [], 0.0
    for _ in range(repeats):
        shutil.rmtree(output_directory, ignore_errors=True)
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            start_time = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=stdout, stderr=stderr).pid, 0)
            elapsed = time.perf_counter() - start_time
            stdout.seek(0)
            stderr.seek(0)
            if status:
                sys.exit(f"{shlex.join(command)} failed:\n{stderr.read()}")
            seconds.append(float(stdout.read().split()[-1]) if reports_time else elapsed)
        peak_megabytes = max(peak_megabytes, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))
        if sum(seconds) > 5:  # long runs vary little
            break
    return f"{statistics.median(seconds):.2f} | {peak_megabytes:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose name holds one of these")
    parser.add_argument(
        "--peers", metavar="PYTHON", help="has globox, supervision, hotcoco, faster-coco-eval, pycocotools, OpenCV 4"
    )
    parser.add_argument("--run", help="a run with CODEBRIM's classes; default: one made by `codebrim demo`")
    parser.add_argument("--yolo", metavar="FILE", help="weights from peer_training.py, if the peers have Ultralytics")
    parser.add_argument("--work", default="runs/benchmark", help="where inputs are kept between calls")
    parser.add_argument("--count", type=int, help="one number of images, in place of each case's")
    parser.add_argument(
        "--data", type=Path, help="an input directory, in place of the generated ones; give its --count"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    work_directory, codebrim = Path(options.work).resolve(), [sys.executable, "-m", "codebrim_tools"]
    output_directory, model = work_directory / "out", work_directory / "classifier"
    run = Path(options.run or work_directory / "run")
    os.environ["CODEBRIM_CACHE"] = str(work_directory / "cache")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, as the peers do
    print(f"{get_cpu_name()}, {os.cpu_count()} cores\n")
    print("| Case | Images | Interface | Seconds | MB |\n| --- | ---: | --- | ---: | ---: |")
    for case in CASES:
        if options.only and not any(substring in case.name for substring in options.only):
            continue
        if "{run}" in case.command and not run.exists():
            subprocess.run([*codebrim, "demo", "--out", run], check=True, capture_output=True)
        for count in [options.count] if options.count else case.counts:
            data = options.data or work_directory / f"{case.data}-{count}"
            if not data.exists():  # in another process, since children inherit this one's peak memory
                subprocess.run([sys.executable, SCRIPTS / "benchmark_data.py", case.data, str(count), data], check=True)
            if "{model}" in case.command and not model.exists():
                command = [*codebrim, "classify", "train", str(data), "--out", str(model), "--epochs", "10"]
                subprocess.run(command, check=True, capture_output=True)
            commands = {"CLI": [*codebrim, *case.command.split()]}
            if case.call:
                script = _TIMED_CALL.format(name=case.call.partition("(")[0], call=case.call)
                commands["API"] = [sys.executable, "-c", script, "{data}", "{out}", "{run}", "{model}"]
            if options.peers:
                commands |= {
                    name: [options.peers, str(SCRIPTS / "peers.py"), *job.split()]
                    for name, job in case.peers.items()
                    if options.yolo or "{yolo}" not in job
                }
            placeholders = {"data": data, "out": output_directory, "run": run, "model": model, "yolo": options.yolo}
            for interface, command in commands.items():
                arguments = [argument.format(**placeholders) for argument in command]
                cells = measure_command(arguments, output_directory, options.repeats, interface == "API")
                print(f"| {case.name} | {count} | {interface} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
