"""The self-contained pages of `eval`, `check` and `classify`."""

from itertools import pairwise
from typing import TYPE_CHECKING

from codebrim_tools.artifacts.classifier_directory import ClassifierRecord
from codebrim_tools.artifacts.run_directory import RunRecord
from codebrim_tools.converters.audit import Audit
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.report import classifier_tables, gallery, tables
from codebrim_tools.report.render import render_template
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES

if TYPE_CHECKING:
    from codebrim_tools.eval.classification import Classification
    from codebrim_tools.report.figures import Chart

# "A Method for Detecting Pathologies in Concrete Structures Using Deep Neural Networks", section 3.1.
PAPER_AP = dict(zip(CODEBRIM_CLASSES, (0.1180, 0.1922, 0.0562, 0.2724, 0.2444), strict=True))


def render_evaluation_page(result: Evaluation, charts: list["Chart"], record: RunRecord | None = None) -> str:
    """With a run's `record`, and its training charts among `charts`, the page shows its training too."""
    urls = {chart.name: chart.data_url for chart in charts}
    curves = [
        ([series.name for series in first.series if series.is_in_legend], first.data_url, second.data_url)
        for first, second in pairwise(charts)
        if first.name.startswith("precision-recall")
    ]
    false_positives, false_negatives = gallery.build_error_gallery(result)
    names = [*result.classes, "Nothing"]
    totals = result.confusion.sum(0) + result.confusion.sum(1)
    indices = [index for index in range(len(names)) if totals[index] or index == len(names) - 1]
    return render_template(
        "evaluation.html",
        result=result,
        record=record,
        caption=tables.format_caption(result),
        remarks=tables.list_remarks(result),
        table=tables.build_class_table(result, intervals=True),
        segmentation_tables=tables.build_segmentation_tables(result),
        curves=curves,
        loss_chart=urls.get("loss"),
        checkpoint_chart=urls.get("checkpoints"),
        confusion_rows=[(names[index], result.confusion[index, indices].tolist()) for index in indices],
        format_error_kind=gallery.format_error_kind,
        false_positives=false_positives,
        false_negatives=false_negatives,
        paper=PAPER_AP if set(result.classes) == set(PAPER_AP) else None,
    )


def render_audit_page(audit: Audit) -> str:
    galleries = gallery.build_audit_galleries(audit)
    return render_template("audit.html", source=audit.source, audit=audit.as_dict(), galleries=galleries)


def render_classifier_page(
    result: "Classification", charts: list["Chart"], record: ClassifierRecord | None = None
) -> str:
    """With its `record`, and its learning curves among `charts`, the page shows the classifier's training too."""
    scores, urls = result.as_dict(), {chart.name: chart.data_url for chart in charts}
    return render_template(
        "classifier.html",
        scores=scores,
        table=classifier_tables.build_class_table(scores),
        record=record,
        roc=urls.pop("roc", None),
        learning=list(urls.values()),
        errors=gallery.build_patch_gallery(result),
    )


def render_classifiers_page(records: list[ClassifierRecord]) -> str:
    table, means = classifier_tables.build_comparison_table(records), classifier_tables.format_fold_means(records)
    return render_template("classifiers.html", records=records, table=table, means=means)
