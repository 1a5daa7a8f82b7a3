"""Filling an empty store from detect.json (format 2), review.json (format 1) and .progress.jsonl."""

from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from codebrim_tools.storage.files import decode_json, read_record
from codebrim_tools.survey import datasets
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.pictures import render_annotated_images
from codebrim_tools.survey.records import SURVEY_FORMAT, Failure, ImageResult, Review, SurveyRecord
from codebrim_tools.survey.regions import RegionReader
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.shapes import store_shape_masks
from codebrim_tools.survey.sources import encode_path
from codebrim_tools.survey.store import SurveyImage, SurveyStore
from codebrim_tools.system.errors import UnreadableImageError

RECORD_FILE = "detect.json"
REVIEW_FILE = "review.json"
JOURNAL_FILE = ".progress.jsonl"


def _read_journal(path: Path) -> list[ImageResult]:
    results = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(msgspec.DecodeError):  # a kill may have truncated the line
            results.append(decode_json(line, ImageResult))
    return results


def _parse_failures(record: SurveyRecord) -> list[Failure]:
    """`record.unreadable` has no paths, so each file is assumed to be in the first image's input directory."""
    root = record.photos[0].source[0] if record.photos else ""
    entries = (entry.partition(": ") for entry in record.unreadable)
    return [Failure(name, (root, encode_path(name)), cause) for name, _, cause in entries]


def _register_existing_image(files: GeneratedFiles, path: str) -> None:
    """Without a reference, an image that decodes counts as intact. The placeholder makes any other one damaged."""
    files.register(path, (files.directory / path).read_bytes() if files.is_decodable(path) else b"\xff")


def _register_reviewed_files(files: GeneratedFiles, survey: Survey) -> None:
    """reviewed/ may also hold images that are no longer in `survey`. Unless marked complete, those go to backup/."""
    record, review, length = survey.record, survey.review, datasets.DIGEST_LENGTH
    images_by_digest = {image.digest[:length]: image for image in record.photos}
    unchecked_digests = {decision.digest[:length] for decision in review.decisions.values()}
    unchecked_digests -= {digest[:length] for digest, checked in review.checked.items() if checked.done}
    for file in sorted((files.directory / datasets.REVIEWED_DIRECTORY / "images").glob("*.jpg")):
        image_path, label_path = datasets.get_reviewed_paths(file.stem)
        files.register(datasets.CLASSES_PATH, datasets.format_classes(record.classes))
        if image := images_by_digest.get(file.stem[-length:]):
            accepted = [item for item in survey.items[image.name] if item.status == "accepted"]
            files.register(label_path, datasets.format_labels(image, accepted, record.classes))
            try:
                files.register(image_path, datasets.read_original_as_jpeg(image, files.directory))
            except UnreadableImageError:
                _register_existing_image(files, image_path)
        elif file.stem[-length:] in unchecked_digests:
            for path in (image_path, label_path):
                if (files.directory / path).exists():
                    files.move_to_backup(path)


def _register_coco_file(files: GeneratedFiles, path: str, expected_content: str | bytes) -> None:
    """A survey without a database has a coco.json without the key `segmentation`."""
    expected = decode_json(expected_content)
    for annotation in expected["annotations"]:
        del annotation["segmentation"]
    with suppress(OSError, msgspec.DecodeError):
        if decode_json(content := (files.directory / path).read_bytes()) == expected:
            files.register(path, content)


def _register_existing_files(store: SurveyStore, results: list[ImageResult]) -> None:
    """Register the content that each derived file is expected to have, so that only real edits count as edits."""
    files, survey = GeneratedFiles(store), Survey(store.read_record(), store.read_review())
    for name in (RECORD_FILE, REVIEW_FILE):  # their content is in the store now
        if (store.directory / name).exists():
            files.register(name, (store.directory / name).read_bytes())
    for name in {name for result in results for name in result.list_pictures()}:
        _register_existing_image(files, f"pictures/{name}")
    if not survey.record.csv_only:
        images = survey.record.photos
        with_preview = [image for image in images if files.is_usable(f"pictures/{image.preview}")]
        annotated_images = render_annotated_images(files, survey, with_preview)
        for path, content in chain(datasets.generate_prelabels(survey, images), annotated_images):
            files.register(path, content)
            if path == "prelabels/coco.json":
                _register_coco_file(files, path, content)
    _register_reviewed_files(files, survey)


def import_json_files(store: SurveyStore) -> None:
    """Findings without a stored number get the numbers that findings.csv had for these files."""
    record = read_record(store.directory / RECORD_FILE, SurveyRecord, SURVEY_FORMAT)
    store.set_setting("id", record.id)
    store.set_setting("csv_only", record.csv_only)
    store.set_setting("last_finding_number", record.last_finding_number)
    store.add_classes(record.classes)
    for model_id, card in record.models.items():
        store.save_model(card, model_id)
    model_id = store.save_model(record.model)
    if (store.directory / REVIEW_FILE).exists():
        store.apply_review(read_record(store.directory / REVIEW_FILE, Review))
    images = [
        replace(image, model_id=image.model_id or model_id, mm_per_pixel=image.mm_per_pixel or record.mm_per_pixel)
        for image in record.photos
    ]
    store.save_images([SurveyImage(None, image) for image in images])
    store.replace_failures(record.failures or _parse_failures(record))
    results = [*record.photos, *_read_journal(store.directory / JOURNAL_FILE)]
    for result in results:
        # An empty result may stem from non-finite outputs, and a corrected image from an unwarranted color correction.
        if result.boxes and not result.corrections:
            store.cache_result(replace(result, findings=[]))
    store_shape_masks(store, RegionReader(store.directory))
    _register_existing_files(store, results)
