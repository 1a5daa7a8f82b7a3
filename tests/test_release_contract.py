"""The flags, signatures and result attributes that release f1eaa75 documents. Later releases may only add to them."""

import contextlib
import inspect
import json
import re
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from codebrim_tools import api
from codebrim_tools.cli.main import main

READ_FLAGS = "--from codebrim --from voc --from yolo --from coco --classes Crack,Spall=Spallation --negatives"
MODEL_FILE_FLAGS = "--no-verify --cfg a.cfg --names a.names"
TARGET_FLAGS = "--precision 0.9 --recall 0.8"
INFERENCE_FLAGS = (
    f"--threshold 0.5 --tile 480 --enhance --no-enhance --no-int8 --device cpu {TARGET_FLAGS} {MODEL_FILE_FLAGS}"
)
TRAIN_FLAGS = (
    "--engine auto --engine darknet --engine torch --darknet darknet --model yolov4-tiny --size 416 --iterations 10 "
    "--minutes 1.5 --weights none --batch 8 --lr 0.001 --seed 1 --split 70/10/20 --gpus 0,1 --keep-checkpoints "
    f"--resume --device cpu {READ_FLAGS}"
)
# Each command's required arguments, none of which exists, and its optional flags with a valid value.
COMMAND_FLAGS = {
    "run data --out out": f"{TRAIN_FLAGS} --verifier-minutes 1.5 --no-verify --extra patches {TARGET_FLAGS}",
    "train data --out out": TRAIN_FLAGS,
    "convert data out": (
        "--to yolo --to voc --to coco --split 70/10/20 --folds 5 --seed 1 --max-side 1600 --tiles 512 --labels-only "
        f"{READ_FLAGS}"
    ),
    "check data": f"--model model --json a.json --html a.html --device cpu {READ_FLAGS}",
    "verifier model": f"--model cnn --minutes 1.5 --extra patches --device cpu {TARGET_FLAGS}",
    "eval data": (
        "--model model --detections a.json --split test --protocol voc12 --protocol voc07 --protocol darknet "
        "--protocol coco --iou 0.5 --first-id 0 --first-id 1 --json a.json --html a.html --csv a.csv --markdown a.md "
        f"--latex a.tex {INFERENCE_FLAGS} {READ_FLAGS}"
    ),
    "compare model model2": (
        f"--data data --split test --protocol coco --json a.json --no-verify --device cpu {READ_FLAGS}"
    ),
    "detect model images images2 --out out": (
        "--csv-only --explain --every 0.5 --mm-per-pixel 0.2 --structure Bridge --date today --inspector Name "
        f"{INFERENCE_FLAGS}"
    ),
    "review survey a.json": "",
    "enhance images images2 --out out": "",
    "export model --out a.onnx": MODEL_FILE_FLAGS,
    "classify train data --out out": (
        "--recipe a,b,c --model resnet18 --size 64 --epochs 2 --minutes 1.5 --batch 8 --lr 0.001 --views 4 --folds 5 "
        f"--split 70/10/20 --limit 100 --seed 1 --resume --device cpu {READ_FLAGS}"
    ),
    "classify eval data --model model": (
        f"--split test --limit 100 --json a.json --html a.html --device cpu {READ_FLAGS}"
    ),
    "classify predict model images images2": "--csv a.csv --device cpu",
    "explain model images images2 --out out": (
        "--method layered,gradcam,gradcam++ --label Crack --threshold 0.5 --split test --masks masks "
        "--mask-bits Crack=1 --tune --device cpu"
    ),
}

# Keyword parameters are compared by default value, and those before `*` by position too.
SIGNATURES = {
    "ClassifierOptions": lambda recipe=None, model=None, size=None, epochs=None, minutes=None, batch=None, lr=None, views=None, folds=None, split=None, limit=None, seed=None: None,  # noqa: E501
    "ReadOptions": lambda format=None, classes=None, negatives=False: None,
    "TrainOptions": lambda engine=None, model=None, size=None, iterations=None, minutes=None, weights=None, batch=None, lr=None, seed=None, split=None, gpus=None, darknet=None, device=None, keep_checkpoints=False: None,  # noqa: E501
    "check": lambda data, *, model=None, device=None, read=None: None,
    "compare": lambda runs, *, data=None, split=None, protocol="voc12", verify=True, device=None, read=None: None,
    "convert": lambda data, out, *, to="yolo", split=None, folds=None, seed=0, max_side=None, tiles=None, labels_only=False, read=None: None,  # noqa: E501
    "demo": lambda out=None, *, photos=300, minutes=1.5: None,
    "detect": lambda model, photos, out, *, csv_only=False, explain=False, every=2.0, mm_per_pixel=None, structure=None, date=None, inspector=None: None,  # noqa: E501
    "enhance": lambda photos, out: None,
    "evaluate": lambda data, *, model=None, detections=None, split=None, protocol="voc12", iou=None, first_id=None, read=None: None,  # noqa: E501
    "evaluate_classifier": lambda data, model, *, split=None, limit=None, device=None, read=None: None,
    "explain": lambda model, photos, out, *, methods=("layered", "gradcam", "gradcam++"), label=None, threshold=None, split=None, masks=None, mask_bits=None, tune=False, device=None: None,  # noqa: E501
    "export": lambda model, out, *, verify=True, cfg=None, names=None: None,
    "load": lambda model: None,
    "predict": lambda model, photos, *, device=None: None,
    "review": lambda survey, file: None,
    "run": lambda data, out, options=None, *, verify=True, verifier_minutes=None, extra=(), precision=None, recall=None, resume=False, read=None: None,  # noqa: E501
    "train": lambda data, out, options=None, *, resume=False, read=None: None,
    "train_classifier": lambda data, out, options=None, *, resume=False, device=None, read=None: None,
    "train_verifier": lambda run, *, model="vgg16", minutes=5.0, extra=(), precision=None, recall=None, device=None: None,  # noqa: E501
    "write_report": lambda result, *, json=None, html=None, csv=None, markdown=None, latex=None: None,
}  # fmt: skip
INFERENCE_KEYWORDS = {
    **dict.fromkeys(("threshold", "precision", "recall", "enhance", "tile", "cfg", "names")),
    "verify": True,
    "int8": False,
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture_output(capsys, command_line):
    with contextlib.suppress(SystemExit):
        main(command_line.split())
    return capsys.readouterr().out


def assert_has_attributes(result, names):
    assert [name for name in names.split() if not hasattr(result, name)] == []


@pytest.mark.parametrize("command", [*COMMAND_FLAGS, "demo --out out --photos 10 --minutes 1"])
def test_help_lists_every_released_flag(capsys, command):
    name = re.match(r"(classify )?\w+", command)[0]
    expected = re.findall(r"--[\w-]+", f"{command} {COMMAND_FLAGS.get(command, '')}")
    help_text = capture_output(capsys, f"{name} --help")
    assert name in help_text
    assert set(expected) <= set(re.findall(r"--[\w-]+", help_text))


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_every_released_flag_is_parsed(capsys, command):
    """Only a usage error refers to --help; a command line that parses fails later, on its missing input."""
    for flag in ["", "--unknown-flag", *re.findall(r"--\S+(?: [^-\s]\S*)?", COMMAND_FLAGS[command])]:
        assert main(f"{command} {flag}".split()) == 2
        error = capsys.readouterr().err
        assert ("--help" in error) == (flag == "--unknown-flag"), error


def test_version_flag_prints_the_version(capsys):
    assert re.fullmatch(r"codebrim-tools \d\S+\n", capture_output(capsys, "--version"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_every_released_call(name):
    expected = inspect.signature(SIGNATURES[name]).parameters
    actual = inspect.signature(getattr(api, name)).parameters
    for index, parameter in enumerate(expected.values()):
        assert actual[parameter.name].kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD)
        if parameter.default is not parameter.empty:
            assert actual[parameter.name].default == parameter.default
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            assert list(actual)[index] == parameter.name
    inspect.signature(getattr(api, name)).bind(
        *(None for parameter in expected.values() if parameter.default is parameter.empty)
    )


def test_user_error_raises_codebrim_error():
    with pytest.raises(api.CodebrimError, match="missing_dataset"):
        api.check("missing_dataset")


def test_convert_and_check_results(release_files):
    conversion = api.convert("dataset", "yolo", read=api.ReadOptions("codebrim", None, False))
    assert conversion.photos == {"train": 28, "val": 7, "test": 7}
    assert set(conversion.labels["Crack"]) == {"train", "val", "test"}
    assert_has_attributes(conversion, "notes")
    audit = api.check("dataset")
    assert (audit.errors, audit.suspects) == (0, None)
    assert isinstance(audit.as_dict(), dict)


def test_run_result(release_files):
    result = api.run("dataset", "run", api.TrainOptions(device="cpu"), resume=True)
    assert result.training.path == Path("run")
    assert_has_attributes(result.training.record, "format state settings classes versions history")
    assert_has_attributes(result.training.record.history[0], "iteration loss map ap thresholds")
    assert 0 < result.evaluation.map <= 1
    assert result.report.samefile("run/report.html")


def test_train_verifier_result_type():
    """Reads the return annotation, since a call would train a network."""
    result_type = inspect.signature(api.train_verifier, eval_str=True).return_annotation
    assert {"map_alone", "map_verified"} <= {*dir(result_type), *result_type.__annotations__}


def test_evaluate_result_and_report(release_files):
    evaluation = api.evaluate("dataset", model="run", **INFERENCE_KEYWORDS)
    assert_has_attributes(evaluation, "map classes alone intervals")
    assert np.isnan(evaluation.classes["Efflorescence"].ap)
    api.write_report(evaluation, json="metrics.json", latex="table.tex")
    metrics = json.loads(Path("metrics.json").read_text())
    expected_keys = (
        "protocol iou split photos source verified map map_interval classes detector_alone by_size map_lost confusion "
        "false_alarms_at_equal_recall truths_changed_by_verifier calibration calibration_error ignored_truths "
        "unreadable warnings"
    )
    assert set(expected_keys.split()) <= metrics.keys() & evaluation.as_dict().keys()
    class_keys = "ap ap_interval truths threshold precision recall f1 true_positives false_positives inspected"
    assert set(class_keys.split()) <= metrics["classes"]["Crack"].keys()
    assert metrics["classes"]["Efflorescence"]["ap"] is None


def test_compare_result(release_files):
    shutil.copytree("run", "run_copy")
    (comparison,) = api.compare(["run", "run_copy"], device="cpu")
    for difference in (comparison.map, comparison.classes["Crack"]):
        assert attrgetter("difference", "verdict")(difference) == (0, "noise")
        assert tuple(difference.interval) == (0, 0)


def test_detect_and_review_results(release_files):
    survey = api.detect("run", "images", "new_survey", **INFERENCE_KEYWORDS)
    assert_has_attributes(survey, "findings rejected photos retake unreadable")
    columns = (
        "image finding label score x1 y1 x2 y2 detector_score verifier_score aashto_code status condition_state note"
    )
    assert set(columns.split()) <= set(survey.table().columns)
    assert len(survey.table()) == len(survey.findings) > 0
    result = api.review("survey", "saved_review.json")
    assert result.survey.photos == survey.photos
    assert result.dataset.samefile("survey/reviewed")
    assert_has_attributes(result, "unfinished")


def test_enhance_result(release_files):
    image = api.enhance("images", "enhanced").photos["p001.jpg"]
    assert Path("enhanced", image.file).is_file()
    assert_has_attributes(image, "faults corrections")


def test_export_result(release_files):
    assert [path.name for path in api.export("run", "a.onnx")] == ["a.onnx", "a.verifier.onnx"]


def test_classifier_results(release_files):
    (record,) = api.train_classifier("dataset", "classifier", resume=True, device="cpu").records
    assert_has_attributes(record, "format history scores photos")
    evaluation = api.evaluate_classifier("dataset", "classifier", device="cpu")
    assert_has_attributes(evaluation, "accuracy classes probabilities")
    expected_keys = "accuracy exact_match rmse precision recall f1 auc classes confusion"
    assert set(expected_keys.split()) <= evaluation.as_dict().keys()
    assert_has_attributes(api.predict("classifier", "images", device="cpu"), "photos labels probabilities classes")
    assert_has_attributes(api.explain("classifier", "images/p001.jpg", "maps", device="cpu"), "maps scores")


def test_loaded_model_and_findings(release_files):
    model, path = api.load("run", **INFERENCE_KEYWORDS), Path("images/p001.jpg")
    findings = model(str(path))
    assert isinstance(findings, api.Findings)
    assert (findings.size, findings.xyxy.shape) == ((128, 96), (len(findings), 4))
    for scores in (findings.scores, findings.detector_scores, findings.verifier_scores):
        assert scores.shape == (len(findings.labels), len(findings.classes))
    assert findings[:1].labels == findings.labels[:1] != []
    with Image.open(path) as image:
        for other_findings in (model(image), model(np.asarray(image)), *model.many([path])):
            assert other_findings.labels == findings.labels
