"""`eval`: score a model, or any tool's detections, on a dataset."""

from pathlib import Path
from typing import Any

from codebrim_tools.commands.evaluation_result import EvaluationResult
from codebrim_tools.converters.alignment import align_results
from codebrim_tools.converters.read import ReadOptions, read_dataset
from codebrim_tools.converters.results import read_results
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.eval.protocols import get_protocol
from codebrim_tools.eval.scores import DEFAULT_THRESHOLD, score_detections
from codebrim_tools.eval.segmentation import SegmentationCounts
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.scoring import score_model
from codebrim_tools.inference.split_selection import read_split_digests, select_samples
from codebrim_tools.report import tables
from codebrim_tools.storage.files import PathLike, format_json, write_file
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.system.errors import CodebrimError, validate_threshold
from codebrim_tools.system.fork import run_in_background

RAW_LABEL_PROTOCOLS = ("coco", "darknet")  # they must equal tools that take labels as they are written
_CUT_SCORE = 0.09  # detections that all score more than this were probably cut at a threshold


def evaluate(
    data: PathLike,
    *,
    model: PathLike | None = None,
    detections: PathLike | None = None,
    split: str | None = None,
    protocol: str = "voc12",
    iou: float | None = None,
    first_id: int | None = None,
    read: ReadOptions | None = None,
    **inference_keywords: Any,
) -> EvaluationResult:
    """Score `model` or `detections` on a split of `data`: by default `test`, or every image if there are no splits.

    Images that `model` was trained or tuned on are left out, unless `split` is `all` or `train`, and counted in
    `Evaluation.excluded`.
    """
    if (model is None) == (detections is None):
        raise CodebrimError("give either --model or --detections")
    options = InferenceOptions(**inference_keywords)
    validate_threshold(options.threshold)
    definition, sanitize = get_protocol(protocol, iou), protocol not in RAW_LABEL_PROTOCOLS
    if model is not None:
        from codebrim_tools.inference.loading import load_model  # imports OpenCV and the runtime

        predictor = load_model(model, options, as_darknet=protocol == "darknet")
        dataset = read_dataset(data, read, sanitize_boxes=sanitize, names=predictor.classes)
        split_digests = read_split_digests(model)
        dataset, split = select_samples(dataset, split, [split_digests], data)
        result = score_model(predictor, str(model), dataset, split, definition, split_digests)
        return EvaluationResult.from_evaluation(result, Path(model))

    assert detections is not None
    if options.precision or options.recall or options.tile or options.enhance:
        raise CodebrimError("--precision, --recall, --tile and --enhance need --model")
    names = tuple(FileRef.from_path(Path(options.names)).read_class_names()) if options.names else None
    # Only YOLO text needs the data's classes; a large JSON or CSV file is parsed while the data is read.
    has_names = Path(detections).suffix.lower() in (".json", ".csv")
    is_large = has_names and Path(detections).is_file() and Path(detections).stat().st_size > 1 << 20
    with run_in_background(lambda: read_results(detections, ()), is_large) as get_results:
        dataset = read_dataset(data, read, require_images=False, sanitize_boxes=sanitize, names=names)
        scored, split = select_samples(dataset, split, [], data)
        results = get_results() if has_names else read_results(detections, names or dataset.classes)
    table = align_results(results, dataset, scored, detections, first_id)
    warnings = []
    if len(table) and (lowest := table.score.min()) > _CUT_SCORE:
        warnings += [f"No detection scores under {lowest:.2f}: if they were cut at a threshold, mAP is understated."]
    thresholds = [DEFAULT_THRESHOLD if options.threshold is None else options.threshold] * len(scored.classes)
    scores = score_detections(table, scored.build_ground_truth_table(), scored.classes, definition, thresholds)
    counts = SegmentationCounts()
    for index, sample in enumerate(scored.samples):
        if sample.annotations.has_cells:
            boxes = table.to_detections(index, len(scored.classes))
            counts += SegmentationCounts.from_image(sample.annotations, boxes, thresholds, scored.classes, sample.size)
    segmentation = counts.compute_scores()
    return EvaluationResult(str(detections), split, scored, scores, warnings=tuple(warnings), segmentation=segmentation)


def write_report(
    result: Evaluation,
    *,
    json: PathLike | None = None,
    html: PathLike | None = None,
    csv: PathLike | None = None,
    markdown: PathLike | None = None,
    latex: PathLike | None = None,
    predictions: PathLike | None = None,
    charts: PathLike | None = None,
) -> None:
    """Write an evaluation to each file that is named. `predictions` are COCO results; `charts` is a directory."""
    result = result if isinstance(result, EvaluationResult) else EvaluationResult.from_evaluation(result)
    if json:
        write_file(json, format_json(result.as_dict()))
    formats = (csv, tables.format_evaluation_csv), (markdown, tables.format_markdown), (latex, tables.format_latex)
    for path, render in formats:
        if path:
            write_file(path, render(result))
    if html:
        from codebrim_tools.report.pages import render_evaluation_page

        write_file(html, render_evaluation_page(result, result.build_charts(with_training=False)))
    if predictions:
        from codebrim_tools.report.coco_results import write_coco_results

        write_coco_results(result, predictions)
    if charts:
        from codebrim_tools.report.figures import write_charts

        write_charts(result.build_charts(), charts)
