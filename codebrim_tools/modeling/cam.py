"""Class activation maps of crops."""

import contextlib
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.structures.boxes import Array

_FINEST_STRIDE = 4


def _compute_grad_cam(activations: Tensor, gradients: Tensor) -> Tensor:
    return (gradients.mean((2, 3), keepdim=True) * activations).sum(1, keepdim=True).relu()


def _compute_grad_cam_plus_plus(activations: Tensor, gradients: Tensor) -> Tensor:
    """Chattopadhay et al.'s closed form, for the exponential of the logit."""
    squares = gradients**2
    alpha = squares / (2 * squares + activations.sum((2, 3), keepdim=True) * gradients**3 + 1e-6)
    weights = (alpha.nan_to_num(0, 0, 0) * gradients.relu()).sum((2, 3), keepdim=True)
    return (weights * activations).sum(1, keepdim=True).relu()


def _normalize_maps(maps: Tensor, crop_size: int) -> Tensor:
    """At the crop's size, and from 0 to 1. A map without positive evidence stays 0."""
    maps = functional.interpolate(maps, (crop_size, crop_size), mode="bilinear")
    maps = maps - maps.amin((2, 3), keepdim=True)
    return maps / maps.amax((2, 3), keepdim=True).clamp(min=1e-30)


def _compute_layer_cam(features: list[Tensor], gradients: tuple[Tensor, ...], crop_size: int) -> Tensor:
    """The mean of LayerCAM, which weights each pixel by its own gradient, over the finer layers."""
    pairs = zip(features, gradients, strict=True)
    maps = [
        _normalize_maps((gradient.relu() * feature).float().sum(1, keepdim=True).relu(), crop_size)
        for feature, gradient in pairs
    ]
    return _normalize_maps(torch.stack(maps[:2]).mean(0), crop_size)


@torch.inference_mode(False)
@torch.enable_grad()
def compute_activation_maps(
    network: CropNet, crops: Array, select_classes: Callable[[Array], Array], methods: Collection[str]
) -> tuple[Array, dict[str, dict[int, Array]]]:
    """The network's outputs, and for each method and class, maps (N, H, W) in 0..1.

    `select_classes` maps the outputs to a mask (N, C) of the maps to compute; the others are 0.
    Gradients are those of the logit, which does not saturate as a probability does.
    """
    crop_size, by_size = network.spec.side, {}
    x = network.normalize_crops(network.to_tensor(crops)).requires_grad_()
    # The published methods stay in float32.
    with network.autocast() if set(methods) == {"layered"} else contextlib.nullcontext():
        for layer in network.layers:
            x = layer(x)
            by_size[x.shape[3]] = x  # the last layer of each size stays
        outputs = network.head(x).float()
    max_size = crop_size // _FINEST_STRIDE if "layered" in methods else 0
    features = [feature for size, feature in by_size.items() if feature is x or size <= max_size]
    class_mask = select_classes(outputs.numpy(force=True))
    maps: dict[str, dict[int, Array]] = {method: {} for method in methods}
    for label in np.flatnonzero(class_mask.any(0)).tolist():
        gradients = torch.autograd.grad(outputs[:, label].sum(), features, retain_graph=True)
        with torch.no_grad():
            for method in methods:
                compute_cam = {"gradcam": _compute_grad_cam, "gradcam++": _compute_grad_cam_plus_plus}.get(method)
                heatmaps = (
                    _normalize_maps(compute_cam(x, gradients[-1]), crop_size)
                    if compute_cam
                    else _compute_layer_cam(features, gradients, crop_size)
                )
                maps[method][label] = heatmaps[:, 0].numpy(force=True) * class_mask[:, label, None, None]
    return outputs.numpy(force=True), maps
