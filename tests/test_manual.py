"""The manual's examples, page by page, as written. Only their data, networks and durations are made small."""

import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from builders import read_csv_rows, write_image, write_text

from codebrim_tools.cli.parser import build_parser
from codebrim_tools.modeling import recipes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_BACKBONE = "resnet18.tv_in1k"
SMALL_DETECTOR_FLAGS = ["--model", "small.cfg", "--batch", "8"]
# By command, relative to its output path.
OUTPUT_FILES = {
    "run": "model.weights verifier.safetensors metrics.json report.html",
    "train": "model.weights run.json",
    "verifier": "verifier.safetensors",
    "experiment": "table.csv table.md table.tex",
    "detect": "findings.csv report.html",
    "review": "review.json reviewed/classes.txt",
    "remove": "photos.csv",
    "enhance": "enhance.csv",
    "export": ".",
    "classify train": "report.html",
    "explain": "explain.json report.html",
}
SUBSTITUTIONS = {
    r"--minutes \d+": "--minutes 0.02",
    r"TrainOptions\(minutes=\d+": "TrainOptions(model='small.cfg', minutes=0.02",
    r"--iterations \d+": "--iterations 7",
    r"epochs = \d+\nseeds = \d+": 'iterations = 1\nmodel = "small.cfg"',
    r"--limit \d+": "--limit 10",
    r"840/0/212": "30/0/12",
    r" --gpus \S+": "",
    r"\bconcrete3\b": "DATA",
    r"\bozgenel-4k\b": "patches",
    r"torchrun --nproc-per-node 2 -m codebrim_tools": "codebrim",  # two processes have separate tests
}


@pytest.fixture
def substitutions(release_files, monkeypatch, darknet_double):
    """Fill the working directory with every input of the examples, and return the replacements for their text."""
    Path("dataset").rename("DATA")
    shutil.make_archive("CODEBRIM_original_images", "zip", "DATA")
    shutil.copytree("run", "runs/first")
    shutil.copytree("run", "runs/second")
    shutil.rmtree("survey")
    Path("images").rename("survey")
    shutil.copy("survey/p001.jpg", "survey/pier.jpg")
    write_text(Path("predictions.json"), "[]")
    for index in range(42):
        write_image(Path("masks", f"p{index:03d}.png"), pixels=np.eye(96, 128, dtype=np.uint8))
    for index in range(16):
        write_image(Path("patches", ("Positive", "Negative")[index % 2], f"{index}.jpg"), (100, 100), seed=index)
    verifier_recipe = recipes.get_verifier_recipe(SMALL_BACKBONE)  # `verified_run` trains the default, VGG16
    monkeypatch.setattr("codebrim_tools.commands.verifier.get_verifier_recipe", lambda _: verifier_recipe)
    monkeypatch.setattr("codebrim_tools.training.tuning.CALIBRATION_IMAGE_COUNT", 2)
    for name, recipe in recipes.RECIPES.items():
        recipe = replace(recipe, backbone=SMALL_BACKBONE, head="pooled", crop_size=32, stride=8, epochs=1)
        trainable_layers = recipe.trainable_layers and 1  # a ResNet has one top-level convolution
        monkeypatch.setitem(recipes.RECIPES, name, replace(recipe, trainable_layers=trainable_layers))
    return SUBSTITUTIONS | {"~/darknet/darknet": darknet_double}


def write_accepting_review(directory, file):
    """Write the report page's review file, with every finding accepted."""
    record = json.loads(Path(directory, "detect.json").read_text())
    decisions = {
        f"{image['digest']} {index}": {
            "image": image["name"],
            "digest": image["digest"],
            "status": "accepted",
            "time": 1,
        }
        | {"xyxy": box["xyxy"], "labels": list(box["labels"])}
        for image in record["photos"]
        for index, box in enumerate(image["boxes"])
    }
    checked = {image["digest"]: {"done": True, "time": 1} for image in record["photos"]}
    write_text(
        Path(file), json.dumps({"format": 1, "survey": record["id"], "decisions": decisions, "checked": checked})
    )


def list_expected_outputs(arguments):
    """The files that a command must write."""
    flags = vars(arguments)
    directory = flags.get("out") or flags.get("survey") or flags.get("run") or ""
    names = OUTPUT_FILES.get(" ".join(filter(None, (arguments.command, flags.get("action")))), "").split()
    if arguments.command == "convert":
        names = {"yolo": ["data.yaml", "train.txt"], "coco": ["annotations/instances_train.json"]}[arguments.to]
    reports = [flags[name] for name in ("json", "html", "csv") if flags.get(name)]
    return [Path(directory, name) for name in names] + [Path(report) for report in reports]


def run_example_command(run_cli, words):
    arguments = build_parser().parse_args(words)
    is_finished_run = arguments.command == "train" and arguments.resume
    if arguments.command in ("run", "train") and not arguments.resume:
        shutil.rmtree(arguments.out, ignore_errors=True)
        words += [] if arguments.weights else SMALL_DETECTOR_FLAGS
        words += [] if arguments.minutes else ["--iterations", "7"]
    if arguments.command == "verifier":
        words += ["--minutes", "0.01"]
    if arguments.command == "review":
        write_accepting_review(arguments.survey, arguments.file)
    outputs = list_expected_outputs(arguments)
    previous_times = {path: path.stat().st_mtime_ns for path in outputs if path.exists() and not is_finished_run}

    status, stdout, stderr = run_cli(*words)

    assert status == 0, f"{words}\n{stderr}"
    assert stdout
    for path in outputs:
        assert path.stat().st_size and path.stat().st_mtime_ns != previous_times.get(path), (words, path)
        assert path.suffix != ".json" or json.loads(path.read_text())
    if arguments.command == "detect":
        assert {row["image"] for row in read_csv_rows(Path(arguments.out), "photos.csv")} == set(os.listdir("survey"))
    if arguments.command in ("eval", "compare", "run", "train", "verifier"):
        assert "mAP" in stdout or "COCO" in stdout


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_examples_write_their_outputs(page, substitutions, run_cli):
    content, example_count = page.read_text(), 0
    for pattern, replacement in substitutions.items():
        content = re.sub(pattern, replacement, content)
    for language, block in re.findall(r"^```(sh|python|toml)\n(.*?)^```", content, re.MULTILINE | re.DOTALL):
        if language == "toml" and (name := re.match(r"# (\w+\.toml)\n", block)):
            write_text(Path(name[1]), block)
        if language == "python":
            exec(block, {"__name__": "__main__"})
            assert [name for name in re.findall(r'"([\w/]+\.\w+)"', block) if not Path(name).stat().st_size] == []
            example_count += 1
        for line in re.findall(r"^codebrim (.*)$", block, re.MULTILINE):
            run_example_command(run_cli, shlex.split(line, comments=True))
            example_count += 1
    assert example_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / target if target else page
        assert linked_page.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked_page.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_training_examples_have_a_main_guard(monkeypatch):
    blocks = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    training_examples = [block for block in blocks if re.search(r"api\.(run|train|demo)\(", block)]
    mock_api = Mock()
    monkeypatch.setattr("codebrim_tools.api", mock_api)
    for example in training_examples:
        exec(example, {"__name__": "__mp_main__"})
    assert training_examples
    assert mock_api.mock_calls == []
