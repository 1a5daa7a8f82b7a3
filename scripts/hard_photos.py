"""mAP on a dataset's degraded images, with and without enhancement, and packed into 16-megapixel mosaics.

Mosaics are 4608x3456, filled row by row with the images at their original size, in a shuffled order, 16 pixels apart.
With --sahi (which needs `pip install sahi`), SAHI slices and merges them around the same model.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from codebrim_tools.converters.read import read_dataset
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.imaging.degradation import degrade_image
from codebrim_tools.imaging.enhance import CORRECTIONS
from codebrim_tools.imaging.image_io import DecodedImage, get_image_size, read_sample_image
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable
from codebrim_tools.system.parallel import map_in_threads

MOSAIC_SIZE, GAP = (4608, 3456), 16
AnnotatedImage = tuple[DecodedImage, Annotations]


def compute_map_percent(detect: Callable[[DecodedImage], Detections], images: list[AnnotatedImage]) -> float:
    detections = DetectionTable.from_detections(
        list(map_in_threads(detect, [image for image, _ in images], "detecting"))
    )
    ground_truth = GroundTruthTable.from_annotations([annotations for _, annotations in images])
    return 100 * compute_mean_ap(detections, ground_truth, images[0][1].labels.shape[1])[0]


def build_pipeline(predictor: Predictor) -> Callable[[DecodedImage], Detections]:
    return lambda image: predictor.run_stages(predictor.enhance_image(image)).final


def degrade_images(images: list[AnnotatedImage], correction: str) -> Iterator[AnnotatedImage]:
    for index, (image, ground_truth) in enumerate(images):
        yield (
            replace(image, pixels=degrade_image(image.pixels, correction, np.random.default_rng([1, index]))),
            ground_truth,
        )


def generate_mosaics(images: list[AnnotatedImage]) -> Iterator[AnnotatedImage]:
    remaining = [images[index] for index in np.random.default_rng(0).permutation(len(images))]
    while remaining:
        pixels, xyxy, labels, x, y, row_height = np.full((*MOSAIC_SIZE[::-1], 3), 128, np.uint8), [], [], 0, 0, 0
        while remaining:
            image, ground_truth = remaining[-1]
            width, height = image.size
            if x + width > MOSAIC_SIZE[0]:
                x, y, row_height = 0, y + row_height + GAP, 0
            if y + height > MOSAIC_SIZE[1]:
                break
            pixels[y : y + height, x : x + width] = remaining.pop()[0].pixels
            xyxy.append(ground_truth.xyxy + np.array([x, y, x, y]))
            labels.append(ground_truth.labels)
            x, row_height = x + width + GAP, max(row_height, height)
        yield (
            DecodedImage(pixels, MOSAIC_SIZE, False),
            Annotations.from_boxes(np.concatenate(xyxy), np.concatenate(labels)),
        )


def build_sahi_pipeline(predictor: Predictor, tile: int, **settings: Any) -> Callable[[DecodedImage], Detections]:
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class SahiAdapter(DetectionModel):
        def load_model(self) -> None:
            self.model = build_pipeline(replace(predictor, tile=0))

        def perform_inference(self, image: Any) -> None:
            self._original_predictions = self.model(DecodedImage(image, get_image_size(image), False))

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            detections = self._original_predictions
            slice_geometry = {
                "shift_amount": np.ravel(shift_amount_list).tolist(),
                "full_shape": np.ravel(full_shape_list).tolist(),
            }
            predictions = [
                ObjectPrediction(detections.xyxy[row].tolist(), int(n), str(n), None, float(score), **slice_geometry)
                for (row, n), score in np.ndenumerate(detections.scores)
                if score >= 0.02
            ]
            self._object_prediction_list_per_image = [predictions]

    def detect(image: DecodedImage) -> Detections:
        slicing = {"slice_height": tile, "slice_width": tile, "verbose": 0}
        result = get_sliced_prediction(
            image.pixels, SahiAdapter(device="cpu"), **slicing, **settings
        ).object_prediction_list
        scores = [
            prediction.score.value * np.eye(len(predictor.classes))[prediction.category.id] for prediction in result
        ]
        return Detections(np.array([prediction.bbox.to_xyxy() for prediction in result]), np.array(scores))

    return detect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("run")
    parser.add_argument("--split", default="test")
    parser.add_argument("--sahi", action="store_true")
    options = parser.parse_args()
    samples = read_dataset(options.data).select_split(options.split).samples
    images = [(read_sample_image(sample, None), sample.annotations) for sample in samples]
    predictor = load_model(options.run)
    print(f"Corrections by default: {', '.join(predictor.corrections)}\n")
    print("| Images | --no-enhance | default |\n| --- | ---: | ---: |")
    for correction in (None, *CORRECTIONS):
        degraded = list(degrade_images(images, correction)) if correction else images
        variants = (replace(predictor, corrections=()), predictor)
        maps = [compute_map_percent(build_pipeline(variant), degraded) for variant in variants]
        condition = CORRECTIONS[correction][0] if correction else "as they are"
        print(f"| {condition} | {maps[0]:.1f} | {maps[1]:.1f} |", flush=True)

    mosaics, tile = list(generate_mosaics(images)), predictor.get_tile_size(MOSAIC_SIZE) or 640
    pipelines = {
        f"tiles of {tile}": build_pipeline(replace(predictor, tile=tile)),
        "--tile 0": build_pipeline(replace(predictor, tile=0)),
    }
    for merging, overlap in itertools.product(("GREEDYNMM IOS", "NMS IOU"), (0.2, 0.35)) if options.sahi else ():
        settings = dict(zip(("postprocess_type", "postprocess_match_metric"), merging.split(), strict=True))
        overlaps = {"overlap_height_ratio": overlap, "overlap_width_ratio": overlap}
        pipelines[f"SAHI, {merging}, overlap {overlap}"] = build_sahi_pipeline(predictor, tile, **settings, **overlaps)
    print(f"\n| {len(mosaics)} mosaics | mAP | Seconds |\n| --- | ---: | ---: |")
    for name, detect in pipelines.items():
        start_time = time.perf_counter()
        print(
            f"| {name} | {compute_map_percent(detect, mosaics):.1f} | {time.perf_counter() - start_time:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
