"""Augmented views of patches, passed through a network's frozen layers."""

import time
from itertools import product

import cv2
import numpy as np
import torch
from torch import Tensor

from codebrim_tools.imaging.image_io import orient_pixels
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.storage.cache import create_temporary_array
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.hardware import report_out_of_memory
from codebrim_tools.system.logging import create_progress_bar


def augment_patch(patch: Array, augment: str, rng: np.random.Generator, orientation: int | None = None) -> Array:
    """`orientation` selects one of the eight rotations and mirrorings; None selects one at random."""
    if augment == "none":
        return patch
    size, full = len(patch), augment == "full"
    patch = orient_pixels(patch, int(rng.integers(1, 9) if orientation is None else orientation % 8 + 1))
    if rng.random() < 0.5:  # at other angles a defect in a corner can leave the patch, so only half are rotated
        zoom = 1.2 ** rng.uniform(-1, 0.5) if full else 1
        matrix = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, rng.uniform(-30, 30), zoom)
        patch = cv2.warpAffine(patch, matrix, (size, size), borderMode=cv2.BORDER_REFLECT)
    if full:
        levels = 128 + (np.arange(256) * rng.uniform(0.75, 1.25) - 128) * rng.uniform(0.8, 1.2)
        patch = cv2.LUT(patch, levels.clip(0, 255).astype(np.uint8))
    return patch


class PatchViews:
    """The `rows` of `pixels`, as `CropNet.extract_features` returns them.

    With `count`, each patch has that many fixed views, whose features are computed once and stored on disk. They can
    continue from the `source` views of a network with the same weights and fewer frozen layers.
    """

    def __init__(
        self,
        net: CropNet,
        pixels: Array,
        rows: Array,
        augment: str,
        count: int,
        seed: int,
        source: "PatchViews | None" = None,
    ) -> None:
        self.pixels, self.rows, self.augment, self.count, self.seed = pixels, rows, augment, count, seed
        self.frozen, start_time = net.frozen, time.monotonic()
        with (
            report_out_of_memory(net.device, "use a smaller --model or another --device"),
            create_progress_bar("frozen layers", count * len(rows)) as progress_bar,
        ):
            for view, chunk in product(range(count), net.iter_chunks(len(rows))):
                indices = np.arange(len(rows))[chunk]
                if source:
                    with torch.no_grad(), net.autocast():
                        features = net.layers[source.frozen : net.frozen](source._read_features(net, indices, view))
                else:
                    features = self._compute_features(net, indices, view)
                features = features.permute(0, 2, 3, 1).half().numpy(force=True)
                if not view and not chunk.start:
                    self.store = create_temporary_array((count, len(rows), *features.shape[1:]), np.float16)
                self.store[view, chunk] = features
                progress_bar.update(len(indices))
        self.seconds: float = time.monotonic() - start_time + (source.seconds if source else 0)

    def __len__(self) -> int:
        return len(self.rows)

    def _compute_features(self, net: CropNet, indices: Array, view: int) -> Tensor:
        def augment_row(row: int) -> Array:
            orientation = 3 * row + view if self.count else None  # a patch's few fixed views must all differ
            rng = np.random.default_rng([self.seed, view, row])
            return augment_patch(self.pixels[row], self.augment, rng, orientation)

        views = np.stack([augment_row(row) for row in self.rows[indices]])
        return torch.cat([net.extract_features(views[chunk]) for chunk in net.iter_chunks(len(indices))])

    def _read_features(self, net: CropNet, indices: Array, view: int | Array) -> Tensor:
        return net.to_tensor(self.store[view, indices]).permute(0, 3, 1, 2).float()

    def get_features(self, net: CropNet, indices: Array, epoch: int) -> Tensor:
        if self.count:
            return self._read_features(net, indices, (indices + epoch) % self.count)
        return self._compute_features(net, indices, epoch)
