"""A crop network: convolutional layers, of which the first may be frozen, and a head."""

import logging
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors import safe_open
from timm.models import FeatureListNet
from torch import Tensor, nn

from codebrim_tools.artifacts.crop_model import CropSpec
from codebrim_tools.modeling.precision import create_autocast
from codebrim_tools.modeling.recipes import SMALL_CNN, Recipe
from codebrim_tools.storage.download import fetch_hub_weights
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.finite import require_finite_outputs
from codebrim_tools.system.errors import CodebrimError

logging.getLogger("timm").setLevel(logging.ERROR)  # it would warn of the ImageNet head, which is left out on purpose

_PIXELS_PER_CHUNK = 32 * 128 * 128  # at inference


class _LastStage(nn.Module):
    """A timm backbone that is no plain sequence of layers."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, x: Tensor) -> Tensor:
        x = self.backbone(x)[-1]
        return x.permute(0, 3, 1, 2) if getattr(self.backbone, "output_fmt", "") == "NHWC" else x


class _Dense(nn.Linear):
    """Always in float32: copying a hundred million weights to 16 bits takes longer than using them."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def _build_layers(spec: CropSpec, weights: Path | None) -> tuple[nn.Sequential, int]:
    """The backbone's layers, and the channels of the last."""
    if spec.backbone == SMALL_CNN:
        widths = ((3, 32), (32, 64), (64, 128))
        layers = [layer for pair in widths for layer in (nn.Conv2d(*pair, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2))]
        return nn.Sequential(*layers[:-1]), 128  # the head pools
    backbone = timm.create_model(
        spec.backbone,
        pretrained=weights is not None,
        pretrained_cfg_overlay={"file": str(weights)} if weights else None,
        features_only=True,
        out_indices=(spec.stage,),
    )
    is_sequential = isinstance(backbone, FeatureListNet) and getattr(backbone, "output_fmt", "NCHW") == "NCHW"
    channels = backbone.feature_info.channels()[0]  # type: ignore[union-attr, operator]
    return nn.Sequential(*(backbone.children() if is_sequential else [_LastStage(backbone)])), channels


def _build_conv_block(channels_in: int, channels: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(channels_in, channels, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _build_head(spec: CropSpec, channels: int) -> nn.Sequential:
    if spec.head == "pooled":
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, spec.outputs))
    if spec.head == "grid":  # it keeps the position of each feature, to locate a defect's edges
        return nn.Sequential(
            *_build_conv_block(channels, 128, 1),
            *_build_conv_block(128, 128, 3),
            *_build_conv_block(128, 128, 3, 2),
            nn.Upsample(4, mode="bilinear"),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(128 * 16, 256),
            nn.ReLU(inplace=True),
            nn.Linear(256, spec.outputs),
        )
    if spec.backbone == SMALL_CNN:
        grid_size = (((spec.side - 2) // 2 - 2) // 2 - 2) // 2
        hidden: list[nn.Module] = [_Dense(channels * grid_size**2, 1000), nn.ReLU()]
        return nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), *hidden, _Dense(1000, spec.outputs))
    hidden = [layer for size in (channels * 49, 4096) for layer in (_Dense(size, 4096), nn.ReLU(), nn.Dropout())]
    return nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), *hidden, _Dense(4096, spec.outputs))


class CropNet(nn.Module):
    """Takes RGB uint8 crops (N, side, side, 3). `layers[:frozen]` are not trained."""

    def __init__(self, spec: CropSpec, weights: Path | None = None) -> None:
        super().__init__()
        self.spec, self.frozen = spec, 0
        self.layers, channels = _build_layers(spec, weights)
        self.head = _build_head(spec, channels)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def move_to_device(self, device: str) -> "CropNet":
        return self.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        return create_autocast(self.device.type)

    def normalize_crops(self, crops: Tensor) -> Tensor:
        mean, std = (255 * torch.tensor(values, device=crops.device) for values in (self.spec.mean, self.spec.std))
        return ((crops.float() - mean) / std).permute(0, 3, 1, 2)

    def forward(self, crops: Tensor) -> Tensor:
        return self.head(self.layers(self.normalize_crops(crops)))

    def to_tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.device)

    def iter_chunks(self, count: int) -> list[slice]:
        """Batches small enough to stay in the CPU's cache."""
        size = max(4, _PIXELS_PER_CHUNK // self.spec.side**2)
        return [slice(start, start + size) for start in range(0, count, size)]

    @torch.no_grad()
    def extract_features(self, crops: Array) -> Tensor:
        """Apply the frozen layers to `crops`."""
        with self.autocast():
            return self.layers[: self.frozen](self.normalize_crops(self.to_tensor(crops)))

    def apply_head(self, features: Tensor) -> Tensor:
        """Apply the trainable layers and the head to the result of `extract_features`."""
        with self.autocast():
            return self.head(self.layers[self.frozen :](features)).float()

    @torch.no_grad()
    def predict_crops(self, crops: Array) -> Array:
        """(N, outputs). Raises NonFiniteOutputError for NaN or infinity."""
        features = (self.extract_features(crops[chunk]) for chunk in self.iter_chunks(len(crops)))
        outputs = [self.apply_head(chunk).numpy(force=True) for chunk in features]
        require_finite_outputs(outputs, "classifier", "a batch of patches")
        return np.concatenate(outputs)


def _create_spec(recipe: Recipe, outputs: int) -> tuple[CropSpec, Path | None]:
    if recipe.backbone == SMALL_CNN:
        return CropSpec(SMALL_CNN, 0, recipe.head, outputs, recipe.crop_size, (0.5,) * 3, (0.25,) * 3), None
    try:
        settings = timm.get_pretrained_cfg(recipe.backbone, allow_unregistered=False)
        assert settings and settings.hf_hub_id
        with torch.device("meta"):
            strides = timm.create_model(recipe.backbone, features_only=True).feature_info.reduction()  # type: ignore[union-attr, operator]
        stage = max(index for index, stride in enumerate(strides) if stride <= max(recipe.stride, strides[0]))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise CodebrimError(f"model `{recipe.backbone}`: not a pretrained backbone of timm; try vgg16") from error
    crop_size = settings.input_size[-1] if settings.fixed_input_size else recipe.crop_size
    spec = CropSpec(recipe.backbone, stage, recipe.head, outputs, crop_size, settings.mean, settings.std)
    return spec, fetch_hub_weights(settings.hf_hub_id)


def get_crop_size(recipe: Recipe) -> int:
    """Some backbones have a fixed input size. This also fetches the weights, so that a failure comes early."""
    return _create_spec(recipe, 1)[0].side


def create_network(recipe: Recipe, outputs: int, seed: int) -> CropNet:
    """On ImageNet weights, unless it is the small CNN."""
    spec, weights = _create_spec(recipe, outputs)
    torch.manual_seed(seed)
    network = CropNet(spec, weights)
    if weights and spec.head == "dense":  # timm keeps VGG's two wide layers as convolutions
        with safe_open(weights, "pt") as file, torch.no_grad():
            dense_layers = [layer for layer in network.head if isinstance(layer, _Dense)]
            for layer, name in zip(dense_layers, ("fc1", "fc2"), strict=False):
                layer.weight.copy_(file.get_tensor(f"pre_logits.{name}.weight").flatten(1))
                layer.bias.copy_(file.get_tensor(f"pre_logits.{name}.bias"))
    if recipe.trainable_layers is not None:
        starts = [index for index, layer in enumerate(network.layers) if isinstance(layer, nn.Conv2d)]
        network.frozen = starts[-recipe.trainable_layers] if recipe.trainable_layers else len(network.layers)
        network.layers[: network.frozen].requires_grad_(False)
    return network
