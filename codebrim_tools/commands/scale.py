"""`scale` and `marker`: the scale of a survey's images."""

from collections.abc import Sequence
from pathlib import Path

from codebrim_tools.commands.survey_outputs import publish_tables
from codebrim_tools.measurement.markers import DEFAULT_MARKER_SIZE_MM, render_marker_sheet
from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.storage.spreadsheet import unescape_cell
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.opening import open_store
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.scales import ScaleOptions, build_scales, read_scale_table, select_images
from codebrim_tools.system.errors import CodebrimError


def set_scale(
    survey: PathLike,
    images: str | Sequence[str] = (),
    options: ScaleOptions | None = None,
    *,
    table: PathLike | None = None,
    clear: bool = False,
    author: str | None = None,
) -> Survey:
    """Set the scale of `images`, by default all, from one of `options`, `table` and `clear`.

    Each of `images` is a name in the `image` column of photos.csv, a directory in that column, or a video.
    """
    options = options or ScaleOptions()
    if bool(options.list_provided_names()) + bool(table) + clear > 1 or (table and images):
        raise CodebrimError(
            "--table and --clear exclude other sources of scale, and a table names its images; give one"
        )
    with open_store(Path(survey)) as store:
        selected = store.read_record().photos
        if images:
            selected = select_images(map(unescape_cell, [images] if isinstance(images, str) else images), selected)
        editor = SurveyEditor(store, author)
        if clear:
            editor.set_scales(dict.fromkeys(image.digest for image in selected))
        elif table:
            editor.set_scales(read_scale_table(Path(table), selected, store.directory))
        else:
            editor.set_scales(build_scales(options, selected, store.directory))
        return publish_tables(GeneratedFiles(store))


def write_marker_sheet(out: PathLike, *, size_mm: float = DEFAULT_MARKER_SIZE_MM) -> Path:
    """Write a one-page PDF with a scale marker whose black square is `size_mm` wide."""
    path, content = Path(out), render_marker_sheet(size_mm)
    if path.suffix.lower() != ".pdf" or (path.exists() and path.read_bytes() != content):
        raise CodebrimError(f"{path}: name a new file that ends in .pdf")
    write_file(path, content)
    return path
