import json
import shutil
from pathlib import Path

import pytest
from builders import read_csv_rows, write_image, write_text

from codebrim_tools import api
from codebrim_tools.artifacts.experiment_directory import Trial, get_variant_directory
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.commands.experiment_tasks import DetectorTask
from codebrim_tools.report.experiment_tables import ExperimentTable
from codebrim_tools.training.classifier.plan import build_recipes
from codebrim_tools.training.experiment_file import read_experiment
from codebrim_tools.training.options import validate_train_options

SHIPPED_FILES = sorted((Path(__file__).parents[3] / "scripts/experiments").glob("*.toml"))
STUDY = 'data = "dataset"\nseeds = 3\niterations = 5\n[variants.base]\n[variants.slow]\nlr = 0.25\nepochs = 2\n'


@pytest.fixture
def trained_repeats(release_files, monkeypatch):
    """Replace the trainings by a double. Lists each call's directory and options."""
    calls = []

    def train_repeat(self, variant, directory, seed, fold):
        calls.append((directory.relative_to("out/runs").as_posix(), variant.options))
        directory.mkdir(parents=True, exist_ok=True)
        if variant.options.lr == 99:
            raise api.CodebrimError("the loss became NaN")
        score = 0.5 + 0.1 * seed - (variant.options.lr or 0) * (1 + 0.1 * seed)
        return [Trial(variant.name, directory.name, "test", str(variant.options.size), score, {"AP Crack": score})]

    monkeypatch.setattr(DetectorTask, "train_repeat", train_repeat)
    monkeypatch.setattr("codebrim_tools.commands.experiment.write_charts", lambda *_: None)
    return calls


def build_command(content):
    return "experiment", write_text(Path("study.toml"), content), "--out", "out"


def test_table_has_means_and_paired_differences(trained_repeats, run_cli):
    status, stdout, _ = run_cli(*build_command(STUDY))
    base, slow = read_csv_rows(Path("out"), "table.csv")
    assert status == 0
    assert [float(base[key]) for key in ("run_count", "mean", "std")] == pytest.approx([3, 0.6, 0.1])
    assert (base["p_value"], float(slow["difference"])) == ("", pytest.approx(-0.275))
    assert "60.0 ± 10.0" in stdout and "| slow | 3 | 32.5 ± 7.5 | -27.5 |" in Path("out/table.md").read_text()
    assert [(options.iterations, options.epochs) for _, options in trained_repeats[:2]] == [(5, None), (None, 2)]


def test_resuming_trains_only_added_seeds_and_variants(trained_repeats, run_cli):
    run_cli(*build_command(STUDY.replace("seeds = 3", "seeds = 2")))
    trained_repeats.clear()
    run_cli(*build_command(STUDY.replace("seeds = 3", "seeds = [1, 7]") + "[variants.new]\n"))
    assert [name for name, _ in trained_repeats] == ["new/seed-1", "base/seed-7", "slow/seed-7", "new/seed-7"]
    assert {row["repeat"] for row in read_csv_rows(Path("out"), "runs.csv")} == {"seed-1", "seed-7"}


def test_resuming_refuses_changed_options_and_data(trained_repeats, run_cli, run_failing_command):
    run_cli(*build_command(STUDY))
    changed_command = build_command(STUDY.replace("lr = 0.25\n", ""))
    assert "'slow' has changed (lr)" in run_failing_command(*changed_command)
    shutil.rmtree("out/runs/slow")
    assert run_cli(*changed_command)[0] == 0
    assert float(read_csv_rows(Path("out"), "table.csv")[1]["difference"]) == 0
    write_image(next(Path("dataset").rglob("*.jpg")), (128, 96))
    assert "images, labels or splits have changed" in run_failing_command(*changed_command)


@pytest.mark.parametrize(("option", "cause"), [("lr = 99", "became NaN"), ("size = 64", "cannot be paired")])
def test_failed_runs_are_left_out_with_status_1(trained_repeats, run_cli, option, cause):
    status, _, stderr = run_cli(*build_command(STUDY.replace("lr = 0.25", option)))
    assert status == 1 and cause in stderr
    assert [row["run_count"] for row in read_csv_rows(Path("out"), "table.csv")] == ["3", "0"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("iteratons = 3", "unknown key `iteratons`; did you mean `iterations`?"),
        ("[variants.a]\nweight-decay = 0", "variant 'a': unknown key `weight-decay`; did you mean `weight_decay`?"),
        ("[variant.a]", "did you mean `variants`?"),
        ('size = "big"', "`size`: expected `int`, got `str`"),
        ("[variants.a]\nmosaic = 2", "variant 'a': --mosaic 2.0: must be between 0 and 1"),
        ('[variants.a]\nsplit = "8/1/1"', "`split` is the same for all variants"),
        ("[variants]\nlr = 1", "write each variant as a table"),
        ('baseline = "b"\n[variants.a]', "the baseline 'b' is no variant"),
        ("seeds = [1, 1]", "has a value twice"),
        ("seeds = 2\nfolds = 2", "exclude each other"),
        ('task = "classifier"\nrecipe = "a,b"', "its own variant"),
        ('weights = "missing"', "no such run or file"),
        ("lr = 0,1", "not valid TOML"),
    ],
)
def test_invalid_file_is_refused_before_any_output(tmp_path, monkeypatch, run_failing_command, content, expected):
    monkeypatch.chdir(tmp_path)
    assert expected in run_failing_command(*build_command(content), "--data", "dataset")
    assert not Path("out").exists()


def test_variant_names_stay_text(tmp_path):
    names = ["=1+1", "[a] & b_c | 50% --x", "../A", "../a"]
    trials = [Trial(name, "seed-0", "test", "", 0.5, {"AP <b>": 0.5}) for name in names]
    ExperimentTable("mAP", dict.fromkeys(names), names[1], trials).write_files(tmp_path)
    assert (
        read_csv_rows(tmp_path, "table.csv")[0]["variant"]
        == read_csv_rows(tmp_path, "runs.csv")[0]["variant"]
        == "'=1+1"
    )
    assert r"| \[a\] \& b\_c \| 50% --x |" in (tmp_path / "table.md").read_text()
    assert "\n" + r"{[}a] \& b\_c $|$ 50\% -{}-x &" in (tmp_path / "table.tex").read_text()
    directories = {get_variant_directory(tmp_path, name) for name in names}
    assert len(directories) == 4 and {path.parent for path in directories} == {tmp_path / "runs"}


def test_detector_folds_partition_the_images_and_resume(release_files, monkeypatch):
    monkeypatch.setattr("codebrim_tools.training.detector.orchestration.tune_run", lambda *_: None)
    study = write_text(Path("study.toml"), 'data = "dataset"\nmodel = "small.cfg"\niterations = 2\nfolds = 2\n')

    def interrupt_training(event):
        if event.step == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        api.experiment(study, "out", callback=interrupt_training)
    steps = []
    result = api.experiment(study, "out", callback=lambda event: steps.append((event.path.name, event.step)))

    assert sorted(set(steps)) == [("fold-1", 2), ("fold-2", 1), ("fold-2", 2)]
    runs = [RunDirectory(Path("out/runs/default", fold)) for fold in ("fold-1", "fold-2")]
    first, second = (run.read_digests("test") for run in runs)
    assert (len(first), len(second), first & second) == (21, 21, set())
    scores = [json.loads((run.path / "metrics.json").read_text())["map"] for run in runs]
    assert result.to_pandas(runs=True).score.tolist() == scores


def test_classifier_folds_and_their_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(20):
        write_image(Path("patches", ("Positive", "Negative")[index % 2], f"{index}.jpg"), (40, 40), seed=index)
    content = 'task = "classifier"\ndata = "patches"\nfolds = 2\nsize = 32\nepochs = 1\noptimizer = "sgd"\n'
    result = api.experiment(write_text(Path("study.toml"), content), "out")
    repeated = api.train_classifier("patches", "again", config="out/runs/default/config.toml")

    assert result.to_pandas(runs=True).score.tolist() == repeated.to_pandas().accuracy.tolist()
    assert (
        len({Path(root, "fold-2/classifier.safetensors").read_bytes() for root in ("again", "out/runs/default")}) == 1
    )


@pytest.mark.parametrize("path", SHIPPED_FILES, ids=lambda path: path.stem)
def test_shipped_files_are_valid(path):
    experiment = read_experiment(path)
    for variant in experiment.variants:
        assert (validate_train_options if experiment.task == "detector" else build_recipes)(variant.options)
    assert len(experiment.variants) > 1
