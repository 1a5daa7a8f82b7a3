"""A survey as labelled data: prelabels/ for labelling tools, and reviewed/ for training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from codebrim_tools.converters import yolo
from codebrim_tools.converters.prelabels import generate_prelabel_files
from codebrim_tools.imaging.discovery import sanitize_relative_path
from codebrim_tools.imaging.image_io import ImageFile, encode_jpeg
from codebrim_tools.imaging.video import read_frame
from codebrim_tools.storage.sources import get_image_stem
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import build_mask_column
from codebrim_tools.survey.generated_files import FileContents, FileState, GeneratedFiles
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.records import ImageResult
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.sources import open_original
from codebrim_tools.system.parallel import map_readable_images

REVIEWED_DIRECTORY = "reviewed"
CLASSES_PATH = f"{REVIEWED_DIRECTORY}/classes.txt"
DIGEST_LENGTH = 12  # of the image digest that ends each file stem in reviewed/


def _build_sample(image: ImageResult, items: list[ReviewItem], classes: Sequence[str]) -> Sample:
    listed = [item for item in items if item.listed]
    labels = np.reshape([[name in item.labels for name in classes] for item in listed], (-1, len(classes)))
    annotations = Annotations.from_boxes([item.xyxy for item in listed], labels)
    return Sample(sanitize_relative_path(image.name), None, image.size, annotations)


def _build_masked_sample(survey: Survey, image: ImageResult) -> Sample:
    """A finding has its mask if that describes each of its labels. An orthomosaic's are too large to encode."""
    items = survey.list_listed_items(image)
    sample = _build_sample(image, items, survey.record.classes)
    if image.is_mosaic:
        return sample
    label_masks = ([survey.get_mask(image, item, label) for label in item.labels] for item in items)
    masks = build_mask_column(masks[0].bitmap if masks[0] and all(masks) else None for masks in label_masks)
    return replace(sample, annotations=replace(sample.annotations, masks=masks))


def format_labels(image: ImageResult, items: list[ReviewItem], classes: Sequence[str]) -> str:
    return yolo.format_label_text(_build_sample(image, items, classes))


def format_classes(classes: Sequence[str]) -> str:
    return "".join(f"{name}\n" for name in classes)


def generate_prelabels(survey: Survey, images: Sequence[ImageResult]) -> FileContents:
    """The files of prelabels/ for `images`. Video frames are omitted."""
    samples = [_build_masked_sample(survey, image) for image in images if image.seconds is None]
    return ((f"prelabels/{path}", content) for path, content in generate_prelabel_files(samples, survey.record.classes))


def get_reviewed_paths(stem: str) -> tuple[str, str]:
    return f"{REVIEWED_DIRECTORY}/images/{stem}.jpg", f"{REVIEWED_DIRECTORY}/labels/{stem}.txt"


def read_original_as_jpeg(image: ImageResult, directory: Path) -> bytes:
    file = open_original(image, directory)
    if image.seconds is not None:
        return encode_jpeg(read_frame(file, image.seconds))
    return ImageFile(file, image.size).as_jpeg(None)


def select_training_images(survey: Survey) -> tuple[list[ImageResult], list[str]]:
    """The images that are marked complete and have no open finding, and the names of partly reviewed images."""
    complete, unfinished = {}, []
    for image in survey.record.photos:
        statuses, is_checked = {item.status for item in survey.items[image.name]}, survey.is_checked(image)
        if is_checked and "open" not in statuses:
            complete[image.digest] = image
        elif is_checked or statuses & {"accepted", "rejected", "split"}:
            unfinished.append(image.name)
    return list(complete.values()), unfinished


def write_reviewed_dataset(files: GeneratedFiles, survey: Survey, images: list[ImageResult], issues: IssueLog) -> int:
    """Update reviewed/ to hold `images`, and return how many it holds. A usable copy needs no original."""
    stems = [PurePosixPath(path).stem for path in files.list_paths(f"{REVIEWED_DIRECTORY}/images/")]
    stems_by_digest = {stem[-DIGEST_LENGTH:]: stem for stem in stems}
    classes, current_paths, exported_names = survey.record.classes, set(), []

    def get_paths(image: ImageResult) -> tuple[str, str]:
        suffix = image.digest[:DIGEST_LENGTH]
        return get_reviewed_paths(stems_by_digest.get(suffix, f"{get_image_stem(image.name)[:60]}-{suffix}"))

    def read_if_needed(image: ImageResult) -> bytes | None:
        image_path = get_paths(image)[0]
        is_present = image.digest[:DIGEST_LENGTH] in stems_by_digest and files.is_usable(image_path)
        return None if is_present else read_original_as_jpeg(image, files.directory)

    def generate_files() -> FileContents:
        for image, jpeg in map_readable_images(read_if_needed, images, "copying images", issues):
            image_path, label_path = get_paths(image)
            current_paths.add(image_path)
            exported_names.append(image.name)
            if jpeg:
                yield image_path, jpeg
            yield label_path, format_labels(image, survey.items[image.name], classes)

    current_paths.update(files.write_files(generate_files()))
    for stem in stems:  # an edited image or label file is useless without the other
        if FileState.EDITED in map(files.get_state, get_reviewed_paths(stem)):
            current_paths.update(get_reviewed_paths(stem))
    if current_paths:
        current_paths |= files.write_files([(CLASSES_PATH, format_classes(classes))])
    files.delete_stale_files((f"{REVIEWED_DIRECTORY}/",), current_paths)
    return len(exported_names)
