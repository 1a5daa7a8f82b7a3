"""One image or video frame of a survey: its result, and its pictures for the report."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import msgspec
import numpy as np

from codebrim_tools import __version__
from codebrim_tools.imaging.exif import ImageMetadata, read_metadata
from codebrim_tools.imaging.image_io import get_image_size, read_image, read_image_bytes, wrap_array
from codebrim_tools.imaging.mosaic import open_mosaic, read_georeference, read_mosaic_tags
from codebrim_tools.imaging.quality import list_quality_issues, measure_image_quality
from codebrim_tools.imaging.video import is_video, list_frame_times, read_frame
from codebrim_tools.inference.findings import Findings
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.measurement.cracks import track_crack_finding
from codebrim_tools.measurement.metadata_scale import read_embedded_scale, read_tiff_scale
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.storage.files import compute_digest, compute_file_digest
from codebrim_tools.storage.sources import FileRef, escape_surrogates
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.survey.masks import Masks, build_stored_mask, compute_mask_id
from codebrim_tools.survey.measurements import encode_tracks
from codebrim_tools.survey.mosaic_findings import WINDOW_SIZE, predict_mosaic_findings
from codebrim_tools.survey.pictures import CROP_SOURCE_SIZE, PREVIEW_SIZE, HeatmapFunction, Pictures, render_pictures
from codebrim_tools.survey.records import DetectedBox, Failure, ImageResult, LabelScores, StoredMask
from codebrim_tools.survey.sources import compute_frame_digest, encode_source
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError
from codebrim_tools.system.logging import logger

_mosaic_lock = Lock()  # one orthomosaic at a time, which bounds the memory


class JobResult(NamedTuple):
    result: ImageResult | Failure
    pictures: Pictures | None = None  # None for a failure or a cached result
    masks: Masks | None = None


class SurveyInput(NamedTuple):
    name: str
    file: FileRef
    seconds: float | None = None  # of a video frame
    digest: str | None = None  # of a video frame


def _make_failure(name: str, file: FileRef, directory: Path, message: str, digest: str | None = None) -> Failure:
    """The cause omits the path of `file`, since reports are sent to third parties."""
    cause = escape_surrogates(message.removeprefix(f"{file}: "))
    return Failure(name, encode_source(file, directory), cause, digest)


def list_survey_inputs(
    files: dict[str, FileRef], every: float, directory: Path
) -> tuple[list[SurveyInput], list[Failure]]:
    """Each image, a frame for `every` seconds of each video, and the videos that cannot be opened."""
    inputs, failures = [], []
    for name, file in files.items():
        if not is_video(file):
            inputs.append(SurveyInput(name, file))
            continue
        try:
            times, digest = list_frame_times(file, every), compute_file_digest(Path(str(file)))
        except UnreadableImageError as error:
            failures.append(_make_failure(name, file, directory, str(error)))
            continue
        for time in times:
            inputs.append(SurveyInput(f"{name}@{time:08.3f}s", file, time, compute_frame_digest(digest, time)))
    return inputs, failures


def list_skipped_files(issues: IssueLog, files: dict[str, FileRef], directory: Path) -> Iterator[Failure]:
    """The files that `find_images` reported in `issues` instead of returning them in `files`."""
    sources = {file.source.format_path(""): file.source for file in files.values()}
    for message in issues["unreadable"]:
        path = message.rpartition(": ")[0]
        prefix = max(filter(path.startswith, sources), key=len)
        name = path.removeprefix(prefix)
        yield _make_failure(escape_surrogates(name), FileRef(sources[prefix], name), directory, message)


def _build_masks(findings: Findings, original_pixels: Array) -> Iterator[StoredMask | None]:
    """For each row. Cracks are traced in `original_pixels`."""
    for row, labels in enumerate(findings.labels):
        if findings.masks is not None and (bitmap := findings.masks[row]) and bitmap.xyxy[0] < bitmap.xyxy[2]:
            tracks = track_crack_finding(original_pixels, bitmap) if any(map(is_thin_class, labels)) else []
            yield build_stored_mask(bitmap, findings.size, encode_tracks(tracks) if tracks else b"")
        else:
            yield None


def _convert_findings(
    findings: Findings, masks: Iterable[StoredMask | None], dropped: bool
) -> Iterator[tuple[DetectedBox, StoredMask | None]]:
    """The labels of each box are in order of descending final score."""
    for row, ((x1, y1, x2, y2), mask) in enumerate(zip(findings.xyxy.round(2).tolist(), masks, strict=True)):
        labels, stages = {}, (findings.scores[row], findings.detector_scores[row], findings.verifier_scores[row])
        for index in np.argsort(-stages[0])[: np.count_nonzero(stages[0])]:
            final, detector, verifier = (round(float(scores[index]), 6) for scores in stages)
            labels[findings.classes[index]] = LabelScores(final, detector, None if np.isnan(verifier) else verifier)
        yield DetectedBox((x1, y1, x2, y2), labels, dropped, mask=compute_mask_id(mask) if mask else None), mask


def _read_scale_or_warn(name: str, read_scale: Callable[[], Scale | None]) -> Scale | None:
    try:
        return read_scale()
    except CodebrimError as error:
        logger.warning("%s: its metadata gives no scale: %s", name, error)
        return None


@dataclass(frozen=True)
class ImageJob:
    predictor: Predictor
    output_directory: Path
    renders_pictures: bool
    render_heatmap: HeatmapFunction | None
    cached_results: Mapping[str, ImageResult] = field(default_factory=dict)  # by `ImageResult.key`

    @cached_property
    def settings(self) -> str:
        """Everything but the image that a result depends on. It is part of `ImageResult.key`."""
        predictor = self.predictor
        thresholds = predictor.thresholds, predictor.detector_thresholds
        model = predictor.identity, predictor.classes, predictor.not_inspected, *thresholds
        preprocessing = predictor.corrections, predictor.tile, predictor.trained_size
        return repr((__version__, model, *preprocessing, self.renders_pictures, bool(self.render_heatmap)))

    def __call__(self, item: SurveyInput) -> JobResult:
        digest = item.digest
        try:
            if tags := read_mosaic_tags(item.file):
                digest = compute_file_digest(Path(str(item.file)))
                return self._inspect_mosaic(item, tags, digest)
            data = read_image_bytes(item.file) if item.seconds is None else b""
            digest = digest or compute_digest(data)
            return self._inspect_input(item, data, digest)
        except UnreadableImageError as error:
            return JobResult(_make_failure(item.name, item.file, self.output_directory, str(error), digest))

    def _compute_key(self, digest: str) -> str:
        return compute_digest(f"{self.settings} {digest}".encode())[:20]

    def _inspect_mosaic(self, item: SurveyInput, tags: dict, digest: str) -> JobResult:
        key, source = self._compute_key(digest), encode_source(item.file, self.output_directory)
        if cached := self.cached_results.get(key):
            return JobResult(msgspec.structs.replace(cached, name=item.name, source=source))
        with _mosaic_lock, open_mosaic(item.file) as mosaic:
            overview = mosaic.read_window(None, PREVIEW_SIZE)
            quality = measure_image_quality(overview.pixels)
            listed, dropped = predict_mosaic_findings(self.predictor, mosaic)
            pairs = [*_convert_findings(*listed, False), *_convert_findings(*dropped, True)]
            result = ImageResult(
                name=item.name,
                key=key,
                digest=digest,
                source=source,
                seconds=None,
                size=mosaic.size,
                taken=None,
                position=None,
                quality=quality,
                quality_issues=list_quality_issues(quality),
                corrections=[],
                tile=self.predictor.get_tile_size((min(mosaic.size[0], WINDOW_SIZE), min(mosaic.size[1], WINDOW_SIZE))),
                preview=None,
                boxes=[box for box, _ in pairs],
                embedded_scale=_read_scale_or_warn(item.name, partial(read_tiff_scale, tags)),
                georeference=mosaic.georeference,
                is_mosaic=True,
                is_unfamiliar=listed.findings.is_unfamiliar,
            )
            masks, classes = {box.mask: mask for box, mask in pairs if box.mask and mask}, self.predictor.classes
            if not self.renders_pictures:
                return JobResult(result, {}, masks)
            return JobResult(*render_pictures(result, overview, mosaic, classes, masks, self.render_heatmap), masks)

    def _inspect_input(self, item: SurveyInput, data: bytes, digest: str) -> JobResult:
        key = self._compute_key(digest)
        predictor, source = self.predictor, encode_source(item.file, self.output_directory)
        if (cached := self.cached_results.get(key)) and cached.tile == predictor.get_tile_size(cached.size):
            return JobResult(msgspec.structs.replace(cached, name=item.name, source=source))
        if item.seconds is None:
            image = read_image(item.file, predictor.get_decode_size, data)
        else:
            image = wrap_array(read_frame(item.file, item.seconds), predictor.get_decode_size, str(item.file))
        metadata = read_metadata(data) if data else ImageMetadata()
        may_have_scale = metadata.has_xmp or metadata.is_georeferenced
        pixels = image.pixels  # a correction would change the width of a crack
        image, quality, corrections = predictor.measure_and_enhance(image)
        listed, dropped = predictor.predict_findings(image)
        pairs = [*_convert_findings(listed, _build_masks(listed, pixels), False)]
        pairs += _convert_findings(dropped, _build_masks(dropped, pixels), True)
        result = ImageResult(
            name=item.name,
            key=key,
            digest=digest,
            source=source,
            seconds=item.seconds,
            size=image.size,
            taken=metadata.taken,
            position=metadata.position,
            quality=quality,
            quality_issues=list_quality_issues(quality),
            corrections=corrections,
            tile=predictor.get_tile_size(image.size),
            preview=None,
            boxes=[box for box, _ in pairs],
            embedded_scale=_read_scale_or_warn(item.name, partial(read_embedded_scale, data))
            if may_have_scale
            else None,
            georeference=read_georeference(data) if metadata.is_georeferenced else None,
            is_unfamiliar=bool(listed.is_unfamiliar),
        )
        masks = {box.mask: mask for box, mask in pairs if box.mask and mask}
        if not self.renders_pictures:
            return JobResult(result, {}, masks)
        is_downscaled = max(get_image_size(image.pixels)) < min(CROP_SOURCE_SIZE, max(image.size))
        needs_detail = data and result.boxes and is_downscaled and max(image.size) > PREVIEW_SIZE and not corrections
        crop_source = read_image(item.file, CROP_SOURCE_SIZE, data) if needs_detail else image
        result, pictures = render_pictures(result, image, crop_source, predictor.classes, masks, self.render_heatmap)
        return JobResult(result, pictures, masks)
