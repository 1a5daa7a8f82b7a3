"""The pipeline for one image: measure, correct, tile, detect, verify, segment. `eval` and `detect` both run it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from codebrim_tools.artifacts.crop_model import CropModelFile, VerifierSettings
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.imaging.enhance import apply_corrections
from codebrim_tools.imaging.image_io import DecodedImage, shrink_image
from codebrim_tools.imaging.quality import ImageQuality, measure_image_quality
from codebrim_tools.inference.detector import BATCH_SIZE, Detector
from codebrim_tools.inference.findings import Findings, StageOutputs
from codebrim_tools.inference.fusion import CropBackend, Fusion, Verifier
from codebrim_tools.inference.segmenter import Segmenter
from codebrim_tools.inference.tiling import detect_tiled, is_panorama
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.finite import build_non_finite_error, require_finite_outputs
from codebrim_tools.structures.operating_points import OperatingPoints
from codebrim_tools.system.errors import NonFiniteOutputError
from codebrim_tools.system.logging import logger

TILING_SIZE_RATIO = 2  # times the side of the training images


@dataclass(frozen=True)
class VerifierStage:
    verifier: Verifier
    fusion: Fusion
    thresholds: list[float]
    file: CropModelFile | None = None


@dataclass(frozen=True)
class Predictor:
    classes: tuple[str, ...]
    detector: Detector | None  # None if the model is a segmenter alone
    detector_thresholds: list[float]
    not_inspected: tuple[str, ...] = ()  # classes that had no training box
    verifier_stage: VerifierStage | None = None
    corrections: tuple[str, ...] = ()  # those that may be applied to an image that needs them
    trained_size: int | None = None  # the longer side of the training images
    tile: int | None = None  # None: by `trained_size`; 0: never
    operating_points: OperatingPoints | None = None  # of the final score
    int8: bool = False
    identity: str = ""  # of the model's files, and of how they are run
    run: RunDirectory | None = None
    segmenter: Segmenter | None = None
    segmenter_thresholds: list[float] = field(default_factory=list)  # for the final scores, if there is a segmenter
    _warned_sizes: set[Size] = field(default_factory=set, repr=False, compare=False)

    @property
    def thresholds(self) -> list[float]:
        """For the final score of each class."""
        if self.segmenter:
            return self.segmenter_thresholds
        return self.verifier_stage.thresholds if self.verifier_stage else self.detector_thresholds

    @property
    def unverified(self) -> tuple[str, ...]:
        weights = zip(self.classes, self.verifier_stage.fusion.weights, strict=True) if self.verifier_stage else ()
        return tuple(name for name, class_weights in weights if not class_weights and name not in self.not_inspected)

    def get_tile_size(self, size: Size) -> int | None:
        if not self.detector:
            return None
        if self.tile is not None:
            return self.tile if 0 < self.tile < max(size) else None
        tile = self.trained_size
        if not tile and self.detector.max_image_size and is_panorama(size):
            tile = max(self.detector.graph.size)  # the training scale is unknown, so keep every pixel
        return tile if tile and max(size) >= TILING_SIZE_RATIO * tile else None

    def _warn_of_downscaling(self, detector: Detector, size: Size) -> None:
        """Log once for each large image size that is not tiled because the training scale is unknown."""
        max_size = detector.max_image_size
        if self.trained_size or self.tile is not None or not max_size or max(size) < TILING_SIZE_RATIO * max_size:
            return
        if size not in self._warned_sizes:
            self._warned_sizes.add(size)
            logger.warning(
                "Images of %dx%d are reduced to the network's %dx%d, since the model does not record its training "
                "scale; give --tile N, the longer side of its training images, or --tile 0",
                *size,
                *detector.graph.size,
            )

    def get_decode_size(self, size: Size) -> int | None:
        """The size at which an image should be decoded; None for its full size."""
        return None if self.segmenter else self._get_detector_size(size)

    def _get_detector_size(self, size: Size) -> int | None:
        assert self.detector
        max_size, tile = self.detector.max_image_size, self.get_tile_size(size)
        return round(max_size * max(size) / tile) if max_size and tile else max_size

    def measure_and_enhance(self, image: DecodedImage) -> tuple[DecodedImage, ImageQuality, list[str]]:
        """Return the enhanced image, the quality of `image` before enhancement, and the applied corrections."""
        quality = measure_image_quality(image.pixels)
        pixels, applied_corrections = apply_corrections(image.pixels, quality, self.corrections)
        return replace(image, pixels=pixels), quality, applied_corrections

    def enhance_image(self, image: DecodedImage) -> DecodedImage:
        """Return only the image of `measure_and_enhance`, which also gives the quality and the applied corrections."""
        return self.measure_and_enhance(image)[0] if self.corrections else image

    def _propose_batch(self, images: list[DecodedImage]) -> list[Detections]:
        """Untiled images share a batch; the tiles of a large image form further batches."""
        assert self.detector
        untiled_images = [image for image in images if not self.get_tile_size(image.size)]
        for image in untiled_images:
            self._warn_of_downscaling(self.detector, image.size)
        untiled = iter(self.detector.detect_batch(untiled_images))
        return [
            detect_tiled(self.detector, image, tile) if (tile := self.get_tile_size(image.size)) else next(untiled)
            for image in images
        ]

    def propose_boxes(self, image: DecodedImage) -> Detections:
        return self._propose_batch([image])[0]

    def _verify_boxes(self, image: DecodedImage, proposals: Detections) -> StageOutputs:
        if not (stage := self.verifier_stage):
            return StageOutputs(proposals, None, proposals, proposals)
        try:
            output = stage.verifier(image, proposals, self.get_tile_size(image.size))
        except NonFiniteOutputError as error:  # from the torch network, which does not know the image's name
            raise build_non_finite_error("verifier", image.name) from error
        require_finite_outputs((output.class_logits, output.refined_logits, output.box_deltas), "verifier", image.name)
        rescored = stage.fusion.rescore_detections(proposals, output, image.size)
        return StageOutputs(proposals, output, rescored, stage.fusion.suppress_duplicates(rescored))

    def run_stages(self, image: DecodedImage) -> StageOutputs:
        """Return each stage's detections for an enhanced `image`, before thresholds."""
        if not self.segmenter:
            return self._verify_boxes(image, self.propose_boxes(image))
        segmentation = self.segmenter.segment_image(image)
        detections, is_unfamiliar = segmentation.detections, self.segmenter.is_unfamiliar(segmentation.embedding)
        if not self.detector:
            return StageOutputs(detections[:0], None, detections[:0], detections, is_unfamiliar)
        reduced = replace(image, pixels=shrink_image(image.pixels, self._get_detector_size(image.size)))
        outputs = self._verify_boxes(reduced, self.propose_boxes(reduced))
        final = self.segmenter.combine_with_detector(segmentation, outputs.final, image.size, np.array(self.thresholds))
        return replace(outputs, final=final, is_unfamiliar=is_unfamiliar)

    def predict_images(self, images: Iterable[DecodedImage]) -> Iterator[Detections]:
        """Yield the final detections of each of the enhanced `images`, before thresholds, batching the detector."""
        iterator = iter(images)
        if self.segmenter:
            yield from (self.run_stages(image).final for image in iterator)
        while batch := list(islice(iterator, BATCH_SIZE)):
            yield from (outputs.final for outputs in map(self._verify_boxes, batch, self._propose_batch(batch)))

    def predict_findings(self, image: DecodedImage) -> tuple[Findings, Findings]:
        """Return the findings of an enhanced `image`, and those that the verifier rejected."""
        outputs = self.run_stages(image)
        thresholds = self.detector_thresholds
        if self.segmenter:  # the detector's boxes of the segmenter's classes are unused, not rejected
            thresholds = np.where(
                np.isin(self.classes, self.segmenter.metadata.detector_classes), thresholds, 2
            ).tolist()
        return outputs.build_findings(self.classes, image.size, self.thresholds, thresholds)


def create_verifier_stage(
    predict_crops: CropBackend,
    crop_size: int,
    settings: VerifierSettings,
    file: CropModelFile | None = None,
) -> VerifierStage:
    verifier = Verifier(predict_crops, crop_size, settings.context, settings.least_score)
    return VerifierStage(verifier, Fusion(settings.weights, settings.tighten), settings.thresholds, file)


def attach_segmenter(predictor: Predictor | None, segmenter: Segmenter, identity: str) -> Predictor:
    """Add `segmenter` to the detector stages of `predictor`, if there are any."""
    metadata = segmenter.metadata
    thresholds = [metadata.thresholds.get(name, 1.0) for name in metadata.classes]
    points = metadata.operating_points
    if not predictor:
        predictor = Predictor(metadata.classes, None, thresholds, metadata.not_inspected)
    else:
        indices = [metadata.classes.index(name) for name in metadata.detector_classes]
        for index in indices:
            thresholds[index] = predictor.thresholds[index]
        points = points and predictor.operating_points and points.replace_classes(predictor.operating_points, indices)
    return replace(
        predictor,
        not_inspected=tuple(name for name in metadata.not_inspected if name in predictor.not_inspected),
        segmenter=segmenter,
        segmenter_thresholds=thresholds,
        operating_points=points,
        identity=compute_digest(f"{predictor.identity} {identity}".encode()),
    )
