"""`review`: apply saved decisions to a survey, and export the reviewed images as a dataset."""

from pathlib import Path

from codebrim_tools.commands.survey_outputs import ReviewResult, publish_review
from codebrim_tools.storage.files import PathLike
from codebrim_tools.survey.edits import import_review
from codebrim_tools.survey.opening import open_store


def review(survey: PathLike, file: PathLike) -> ReviewResult:
    """Add the decisions in `file`, as the report page saved it, to the survey in the directory `survey`."""
    with open_store(Path(survey)) as store:
        import_review(store, Path(file))
        return publish_review(store)
