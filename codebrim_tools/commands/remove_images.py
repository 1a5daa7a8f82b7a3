"""`remove`: take images out of a survey."""

from collections.abc import Sequence
from pathlib import Path

from codebrim_tools.commands.survey_outputs import ReviewResult, publish_review
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.spreadsheet import unescape_cell
from codebrim_tools.survey.edits import remove_selected_images
from codebrim_tools.survey.opening import open_store


def remove_images(survey: PathLike, images: str | Sequence[str]) -> ReviewResult:
    """Remove `images` from every output of the survey in the directory `survey`.

    Each is a name in the `image` column of photos.csv, a directory in that column, or a video. Finding numbers and
    decisions stay in the store, and apply again if `detect` adds the image back. No original is deleted.
    """
    with open_store(Path(survey)) as store:
        remove_selected_images(store, map(unescape_cell, [images] if isinstance(images, str) else images))
        return publish_review(store)
