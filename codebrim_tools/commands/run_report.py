"""A run's report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.artifacts.segmenter_model import SegmenterFile
from codebrim_tools.commands.evaluate import write_report
from codebrim_tools.commands.evaluation_result import EvaluationResult
from codebrim_tools.eval.protocols import PROTOCOLS
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.scoring import score_model
from codebrim_tools.inference.split_selection import read_split_digests
from codebrim_tools.report.figures import write_charts
from codebrim_tools.report.pages import render_evaluation_page
from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.training.datasets import merge_datasets

_VAL_NOTICE = "The data has no test split, so these are val figures, which flatter the model."
_DEMO_NOTICE = "These images were drawn by the demo. Their figures say nothing about real concrete."
_SEGMENTER_NOTICE = "These figures are without the segmenter. `codebrim run --resume` scores the whole model."


def write_run_report(
    path: PathLike,
    device: str | None = None,
    verify: bool = True,
    datasets: Mapping[str, Dataset] | None = None,
    split: str = "test",
) -> EvaluationResult:
    """Score the run on `split` (on `val` if it has none), and write its report, metrics, predictions and charts.

    `datasets` are the original images with the run's splits. Without them, the run's reduced copies are scored, and
    the segmenter, which needs the full resolution and the masks, is not run.
    """
    run = RunDirectory(Path(path))
    record = run.read_record() if run.exists() else None
    dataset = replace(merge_datasets(datasets), issues=IssueLog()) if datasets else run.read_dataset()
    notices = [] if dataset.select_split(split).samples else [_VAL_NOTICE]
    split = "val" if notices else split
    expects_test = split == "test" or notices
    if duplicates := record.data.duplicates.get("test", []) if expects_test and record and record.data else []:
        trained_digests = run.read_digests("train")
        for image_digest in duplicates:
            dataset.issues["trained_on" if image_digest in trained_digests else "tuned_on"].append(image_digest)
    predictor = load_model(run.path, InferenceOptions(device=device, verify=verify, segment=bool(datasets)))
    name, split_digests = run.path.resolve().name, read_split_digests(run.path)
    result = score_model(predictor, name, dataset.select_split(split), split, PROTOCOLS["voc12"], split_digests)
    notices += [_DEMO_NOTICE] if dataset.samples[0].name.startswith("images/drawn_") else []
    notices = notices or list(result.warnings)
    if duplicates:
        notices.append(f"{len(duplicates)} test images duplicate train or val images, and are left out.")
    if not datasets and SegmenterFile.find(run.path):
        notices.append(_SEGMENTER_NOTICE)
    result = EvaluationResult.from_evaluation(replace(result, warnings=tuple(notices)), run.path)
    write_report(result, json=run.path / "metrics.json", predictions=run.path / "predictions.json")
    write_charts(charts := result.build_charts(), run.path / "charts", with_pdf=False)
    write_file(run.path / "report.html", render_evaluation_page(result, charts, record))
    return result
