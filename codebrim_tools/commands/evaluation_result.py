"""An `Evaluation` with the views that need the report layer. pandas and matplotlib are imported on first use."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.summary import format_summary

if TYPE_CHECKING:
    import pandas

    from codebrim_tools.report.figures import Chart, ChartFigure


def build_run_charts(path: Path) -> list["Chart"]:
    """The training charts of the run at `path`; none if it is no detector's run."""
    from codebrim_tools.report.charts import build_training_charts

    run = RunDirectory(path)
    return build_training_charts(run.read_record(), run.read_losses()) if run.exists() else []


def plot_available_charts(charts: list["Chart"], source: object) -> "ChartFigure":
    from codebrim_tools.report.figures import plot_charts

    if not charts:
        raise CodebrimError(f"{source}: has no curves to plot, as with a segmenter alone or cell data")
    return plot_charts(charts)


@dataclass(frozen=True)
class EvaluationResult(Evaluation):
    model_path: Path | None = None

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, model_path: Path | None = None) -> "EvaluationResult":
        values = {entry.name: getattr(evaluation, entry.name) for entry in fields(Evaluation)}
        return cls(**values, model_path=model_path)

    def __repr__(self) -> str:
        context = {"source": self.source, "split": self.split, "protocol": self.protocol.name}
        return format_summary(self, **context, images=len(self.dataset.samples), map=self.map)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each class: its box scores, or for cell data its cell scores."""
        import pandas

        scores = self.classes if self.has_boxes else self.segmentation.cells
        frame = pandas.DataFrame([asdict(score) for score in scores.values()], pandas.Index(scores, name="class"))
        return (
            frame.assign(ap_alone=[score.ap for score in self.alone.classes.values()])
            if self.alone and self.has_boxes
            else frame
        )

    def build_charts(self, with_training: bool = True) -> list["Chart"]:
        from codebrim_tools.report.charts import build_curve_charts

        training_charts = build_run_charts(self.model_path) if self.model_path and with_training else []
        return [*training_charts, *build_curve_charts(self)]

    def plot(self) -> "ChartFigure":
        """The PR and F1 curves."""
        return plot_available_charts(self.build_charts(with_training=False), self.source)
