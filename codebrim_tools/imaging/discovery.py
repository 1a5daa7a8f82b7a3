"""Finding and naming the images in files, directories and archives."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from codebrim_tools.imaging.file_types import VIDEO_SUFFIXES, describe_unsupported_file, list_videos
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.sources import FileRef, FileSource, escape_surrogates, open_source
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.logging import logger

# Each command's record file, and a pattern of the images that it generates beside it. Those are never inputs.
_SURVEY_IMAGES = (
    r"(updated/|backup/)?(annotated/.*|masks/[^/]+/.*\.png|pictures/[0-9a-f]{20}(-\d+-\w+)?(\.\d+)?\.jpg"
    r"|reviewed/images/.*-[0-9a-f]{12}(\.\d+)?\.jpg)"
)
_GENERATED_IMAGES = {"survey.sqlite": _SURVEY_IMAGES, "detect.json": _SURVEY_IMAGES, "explain.json": "maps/.*"}


def _exclude_generated_images(source: FileSource) -> FileSource:
    names = source.names
    for record, pattern in _GENERATED_IMAGES.items():
        for marker in source.list_by_suffix(record):
            generated = re.compile(f"{re.escape(marker.removesuffix(record))}({pattern})")
            names = [name for name in names if not generated.fullmatch(name)]
    return source.select_files(names)


def _list_inputs(source: FileSource, issues: IssueLog, includes_videos: bool) -> list[str]:
    """The images and videos of `source`. Every other file is a sidecar, or is logged in `issues` as unreadable."""
    source, unsupported_names = _exclude_generated_images(source), []
    for name in sorted(set(source.names).difference(source.image_names, source.list_by_suffix(*VIDEO_SUFFIXES))):
        if cause := describe_unsupported_file(FileRef(source, name)):
            unsupported_names.append(name)
            issues["unreadable"].append(f"{source.format_path(name)}: {cause}")
    videos = list_videos(source.names)
    if not (names := sorted(source.image_names + videos * includes_videos)):
        detail = f"; export {format_name_list(unsupported_names)} as JPEG" if unsupported_names else ""
        raise CodebrimError(f"{source.path}: holds no JPEG, PNG, TIFF, BMP, WebP or HEIC image{detail}")
    if videos and not includes_videos:
        logger.warning("%s: only `detect` reads videos; left out: %s", source.path, format_name_list(videos))
    return names


def find_images(paths: PathLike | Sequence[PathLike], issues: IssueLog, videos: bool = False) -> dict[str, FileRef]:
    """Map names to images. A name is relative to its entry of `paths`, or to a common parent if names collide."""
    files: dict[str, tuple[str, FileRef]] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        source, selected_name = open_source(path)
        names = [selected_name] if selected_name else _list_inputs(source, issues, videos)
        files |= {os.path.abspath(source.format_path(name)): (name, FileRef(source, name)) for name in names}
    name_counts = Counter(name for name, _ in files.values())
    colliding_roots = [os.path.abspath(file.source.path) for name, file in files.values() if name_counts[name] > 1]
    parent = os.path.commonpath(colliding_roots) if colliding_roots else None
    images = {}
    for absolute_path, (name, file) in files.items():
        if parent and Path(absolute_path).is_relative_to(parent):
            name = Path(absolute_path).relative_to(parent).as_posix()
        images[escape_surrogates(name)] = file
    return images


def sanitize_relative_path(name: str) -> str:
    """An image's name as a path below an output directory: a zip's member may be `../x`."""
    return "/".join(component for component in name.split("/") if component.strip("."))
