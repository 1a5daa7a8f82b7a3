"""darknet's detector augmentation, for a user's cfg."""

from collections.abc import Sequence

import cv2
import numpy as np

from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.darknet_cfg.hyperparameters import Augmentation
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.training.detector.transforms import (
    AugmentedImage,
    DetectionBatches,
    join_quadrants,
    sample_mosaic_regions,
    warp_boxes,
    warp_image,
)

_BACKGROUND_KERNEL_SIZE = 17


def sample_scale(max_scale: float, rng: np.random.Generator) -> float:
    """A factor that is uniform between 1 and `max_scale`, or its reciprocal."""
    scale = 1 + (max_scale - 1) * rng.random()
    return scale if rng.random() < 0.5 else 1 / scale


def sample_input_size(size: Size, max_scale: float, step: int, rng: np.random.Generator) -> Size:
    """The input size under `random`: a multiple of `step`, rounded up as in darknet."""
    scale = sample_scale(max_scale, rng)
    width, height = (round(scale * length / step + 1) * step for length in size)
    return size if scale < 1 and (width > size[0] or height > size[1]) else (width, height)


def _distort_colors(image: Array, augmentation: Augmentation, rng: np.random.Generator) -> Array:
    if (augmentation.hue, augmentation.saturation, augmentation.exposure) == (0, 1, 1):
        return image
    levels = np.arange(256)
    hue = (levels + round(180 * rng.uniform(-augmentation.hue, augmentation.hue))) % 180
    saturation = levels * sample_scale(augmentation.saturation, rng)
    value = levels * sample_scale(augmentation.exposure, rng)
    lookup_table = np.dstack([hue, saturation, value]).round().clip(0, 255).astype(np.uint8)
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), lookup_table), cv2.COLOR_HSV2RGB)


def _blur_image(image: Array, xyxy: Array, blur: int, rng: np.random.Generator) -> Array:
    """One of: no blur, a blur outside the boxes, or `blur`, which is limited to an eighth of the smallest box."""
    blur = (0, 1, blur)[rng.integers(3)]
    if blur > 1 and len(xyxy):
        blur = min(blur, int((xyxy[:, 2:] - xyxy[:, :2]).min()) // 8)
    if not blur:
        return image
    kernel_size = _BACKGROUND_KERNEL_SIZE if blur == 1 else blur | 1
    blurred = cv2.GaussianBlur(image, (kernel_size, kernel_size), 0)
    if blur == 1:
        for left, top, right, bottom in xyxy.clip(min=0).round().astype(int):
            blurred[top:bottom, left:right] = image[top:bottom, left:right]
    return blurred


class CfgBatches(DetectionBatches):
    """Shuffled images with only the augmentation that `augmentation` specifies."""

    def __init__(
        self, samples: Sequence[Sample], graph: Graph, batch: int, seed: int, augmentation: Augmentation
    ) -> None:
        super().__init__(samples, graph.size, graph.letterbox, batch, seed)
        self.augmentation = augmentation

    def _sample_placement(self, image_size: Size, size: Size, rng: np.random.Generator) -> tuple[Array, Array]:
        """The top left corner and the extent of a randomly cropped image, in pixels of a `size` input."""
        jitter, resize = self.augmentation.jitter, self.augmentation.resize
        max_zoom, min_zoom = max(resize, 1), min(resize, 1 / resize)
        # Rows: left and top, then right and bottom, as fractions of the image. A negative margin is padding.
        margins = rng.uniform(-jitter, jitter, (2, 2))
        margins += rng.uniform((1 - 1 / min_zoom) / 2, (1 - 1 / max_zoom) / 2, (2, 1))
        if self.letterbox:
            relative_size = np.divide(image_size, size)
            margins -= (relative_size.max() / relative_size - 1) / 2
        if (margins.sum(0) >= 1).any():  # an empty crop
            margins[:] = 0
        extent = size / (1 - margins.sum(0))
        return -margins[0] * extent, extent

    def _render_region(self, index: int, size: Size, region: Array, rng: np.random.Generator) -> AugmentedImage:
        """Image `index`, augmented, in the xyxy `region` of a `size` input: pixels, xyxy in the input, and labels."""
        sample, pixels, augmentation = self.samples[index], self._read_pixels(index), self.augmentation
        corner, extent = self._sample_placement(sample.size, size, rng)
        region_size = int(region[2] - region[0]), int(region[3] - region[1])
        if region_size != size:  # a mosaic quadrant shows the corner of the crop that faces the mosaic's center
            visible_start, visible_end = np.maximum(corner, 0), np.minimum(corner + extent, size)
            corner = corner + np.where(region[:2] > 0, -visible_start, region_size - visible_end)
        if augmentation.flip and rng.random() < 0.5:
            corner[0], extent[0] = corner[0] + extent[0], -extent[0]
        image = warp_image(pixels, corner, extent, region_size, cv2.mean(pixels)[:3])

        xyxy, labels = warp_boxes(sample, corner, extent)
        xyxy = boxes.clip_boxes(xyxy, region_size)
        is_visible = (xyxy[:, 2:] - xyxy[:, :2]).min(1) >= 1

        image = _distort_colors(image, augmentation, rng)
        if augmentation.blur:
            image = _blur_image(image, xyxy[is_visible], augmentation.blur, rng)
        if augmentation.gaussian_noise and rng.random() < 0.5:
            image = (image + rng.normal(0, augmentation.gaussian_noise, image.shape)).clip(0, 255).astype(np.uint8)
        return image, xyxy[is_visible] + np.tile(region[:2], 2), labels[is_visible]

    def _augment_sample(self, index: int, size: Size, strength: float, rng: np.random.Generator) -> AugmentedImage:
        """`mosaic` and `mixup` apply to half of the images. `strength` is unused: a cfg's augmentation is constant."""
        regions = [(0, 0, *size)]
        combines_images = rng.random() < 0.5
        if combines_images and self.augmentation.mosaic:
            regions = sample_mosaic_regions(size, rng)
        elif combines_images and self.augmentation.mixup:
            regions *= 2
        indices = [index, *self._sample_partners(index, len(regions) - 1, rng)]
        rendered = (self._render_region(i, size, np.array(r), rng) for i, r in zip(indices, regions, strict=True))
        images, xyxy, labels = zip(*rendered, strict=True)
        if len(images) == 4:
            image = join_quadrants(images)
        else:
            image = cv2.addWeighted(images[0], 0.5, images[1], 0.5, 0) if len(images) == 2 else images[0]
        return image, boxes.to_cxcywh(np.concatenate(xyxy)), np.concatenate(labels)
