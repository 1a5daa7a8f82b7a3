import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import pytest
from builders import write_labelled_image, write_text

import codebrim_tools
from codebrim_tools import api
from codebrim_tools.cli.parser import build_parser


def test_light_commands_import_neither_torch_nor_pandas(tmp_path):
    write_labelled_image(tmp_path / "in")
    write_text(tmp_path / "d.json", "[]")
    script = """
import contextlib, sys
from codebrim_tools.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "numpy" not in sys.modules
for command in ("convert in out", "check in --html a.html", "eval in --detections d.json --html b.html"):
    assert main(command.split()) == 0
assert not {"torch", "pandas"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_importing_the_libraries_opens_no_connection():
    script = """
import sys
attempts = []
network_events = ("socket.connect", "socket.getaddrinfo", "urllib.Request")
sys.addaudithook(lambda event, _: attempts.append(event) if event in network_events else None)
import codebrim_tools.commands.run
assert "albumentations" in sys.modules and not attempts
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("arguments", [[], ["polish"], ["convert"], ["train", "x", "--out", "y", "--size", "big"]])
def test_usage_error_is_one_line(run_failing_command, arguments):
    assert "--help" in run_failing_command(*arguments)


def test_api_exports_exactly_the_documented_names():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    documented = set(re.findall(r"(?:\bapi\.|^\| `|\)`, `)(\w+)\(", page, re.MULTILINE))
    documented |= set(re.findall(r"\b(?:[A-Z][a-z]+Options|CodebrimError|Findings|TrainingEvent)\b", page))
    assert set(dir(api)) == documented
    assert [name for name in documented if getattr(api, name).__name__ != name] == []


def test_no_api_name_shadows_a_subpackage():
    """lazy_loader caches each name on the root package, where it would replace a subpackage of that name."""
    assert not set(dir(api)) & {module.name for module in pkgutil.iter_modules(codebrim_tools.__path__)}


@pytest.mark.parametrize(
    ("command_line", "function_name", "unpassed_arguments"),
    [
        ("demo", "demo", ""),
        ("run data --out out", "run", ""),
        ("train data --out out", "train", ""),
        ("experiment file --out out", "experiment", "resume"),
        ("verifier run", "train_verifier", ""),
        ("export run --out out", "export", ""),
        ("convert data out", "convert", ""),
        ("check data", "check", "json html"),
        ("eval data", "evaluate", "json html csv markdown latex predictions charts"),
        ("compare run", "compare", "json"),
        ("detect run images --out out", "detect", ""),
        ("review survey file", "review", "previous author port open_browser"),
        ("review survey", "serve_review", "file"),
        ("remove survey image", "remove_images", ""),
        ("enhance images --out out", "enhance", ""),
        ("classify train data --out out", "train_classifier", "action"),
        ("classify eval data --model model", "evaluate_classifier", "action json html charts"),
        ("classify predict model images", "predict", "action csv"),
        ("explain model images --out out", "explain", "method"),
    ],
)
def test_every_flag_reaches_the_api_function(monkeypatch, command_line, function_name, unpassed_arguments):
    arguments, original = build_parser().parse_args(command_line.split()), getattr(api, function_name)
    names = vars(arguments).keys() - {"command", "handler", *unpassed_arguments.split()}
    vars(arguments).update({name: f"<{name}>" for name in names})
    function = create_autospec(original, side_effect=InterruptedError)
    function.__signature__ = inspect.signature(original)
    monkeypatch.setitem(vars(api), function_name, function)
    with pytest.raises(InterruptedError):
        arguments.handler(arguments)
    assert [name for name in names if f"{name}='<{name}>'" not in repr(function.call_args)] == []
