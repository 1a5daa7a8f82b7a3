"""Any timm model as the detector's backbone: the `[timm]` layer of a cfg."""

import itertools
import logging
import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from codebrim_tools.darknet_cfg.graph import BACKBONE_STRIDES, Backbone
from codebrim_tools.darknet_cfg.weights import ConvWeights, wrap_backbone_values
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.system.errors import CodebrimError

logging.getLogger("timm").setLevel(logging.ERROR)  # it would warn of the ImageNet head, which is left out on purpose

_PROBE_SIZE = 128
_TIMM_ERRORS = (RuntimeError, ValueError, TypeError, AssertionError, AttributeError, KeyError, IndexError)


def list_timm_names() -> list[str]:
    """Every architecture, and every architecture with a pretrained tag."""
    return [*timm.list_models(), *timm.list_pretrained()]


def get_hub_repository(name: str) -> str | None:
    """The Hugging Face repository of the pretrained weights of the timm model `name`."""
    settings = timm.get_pretrained_cfg(name)
    return (settings.hf_hub_id or None) if settings else None


def _describe_error(error: Exception) -> str:
    return str(error).partition("\n")[0][:120] or type(error).__name__


class TimmBackbone(nn.Module):
    """RGB (B, 3, H, W) in 0..1 gives one feature map for each of BACKBONE_STRIDES.

    A stage of another stride, as in a vision transformer, is resampled. `checkpoint` is a timm safetensors file.
    """

    def __init__(self, layer: Backbone, checkpoint: Path | None = None) -> None:
        super().__init__()
        if not timm.is_model(layer.name):  # timm would treat it as a URL
            raise CodebrimError(f"the model `{layer.name}` is not in timm {timm.__version__}; upgrade timm")
        self.layer, self._stages = layer, sorted(set(layer.stages))
        self.model: Any = timm.create_model(
            layer.name,
            pretrained=checkpoint is not None,
            pretrained_cfg_overlay={"file": str(checkpoint)} if checkpoint else None,
            features_only=True,
            out_indices=tuple(self._stages),
        )
        settings = timm.get_pretrained_cfg(layer.name) or timm.models.PretrainedCfg()
        # Not `mean`: the ONNX exporter gives that name to a pooling's output too.
        self.pixel_mean = nn.Buffer(torch.tensor(settings.mean, dtype=torch.float32)[:, None, None])
        self.pixel_std = nn.Buffer(torch.tensor(settings.std, dtype=torch.float32)[:, None, None])
        self._frozen_modules: list[nn.Module] = []

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        if self.layer.input_size:
            images = _resample(images, self.layer.input_size, self.layer.input_size)
        outputs = self.model((images - self.pixel_mean) / self.pixel_std)
        if getattr(self.model, "output_fmt", "") == "NHWC":
            outputs = [output.permute(0, 3, 1, 2) for output in outputs]
        return [
            _resample(outputs[self._stages.index(stage)], height // stride, width // stride)
            for stage, stride in zip(self.layer.stages, BACKBONE_STRIDES, strict=True)
        ]

    @torch.no_grad()
    def compute_probe_features(self) -> list[Tensor]:
        """The features of a blank image. Leaves the module in eval mode."""
        return self.eval()(self.pixel_mean.new_zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))

    def freeze_layers(self, max_stride: int) -> None:
        """Freeze the modules that precede the first convolution whose output stride exceeds `max_stride`."""
        modules = list(self.model.modules())
        output_widths: dict[nn.Module, int] = {}

        def record_width(module: nn.Module, _inputs: object, output: Tensor) -> None:
            if output.shape[3] > 1:  # not the pooled input of a squeeze-and-excitation block
                output_widths[module] = output.shape[3]

        hooks = [module.register_forward_hook(record_width) for module in modules if isinstance(module, nn.Conv2d)]
        self.compute_probe_features()
        for hook in hooks:
            hook.remove()
        min_width = 0.75 * (self.layer.input_size or _PROBE_SIZE) / max_stride  # unpadded convolutions lose pixels
        first_trained = next((module for module in modules if output_widths.get(module, math.inf) < min_width), None)
        preceding = itertools.takewhile(lambda module: module is not first_trained, modules)
        self._frozen_modules = [module for module in preceding if first_trained not in module.modules()]
        for module in self._frozen_modules:
            module.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()  # a frozen batch norm keeps its statistics
        return self

    def _get_tensors(self) -> dict[str, Tensor]:
        """In the order of the weights file."""
        return {name: tensor for name, tensor in sorted(self.state_dict().items()) if tensor.is_floating_point()}

    def compute_layout_digest(self) -> str:
        return compute_digest(repr([(name, *tensor.shape) for name, tensor in self._get_tensors().items()]).encode())

    def export_weights(self) -> ConvWeights:
        arrays = [tensor.numpy(force=True).ravel() for tensor in self._get_tensors().values()]
        return wrap_backbone_values(np.concatenate(arrays))

    @classmethod
    def from_weights(cls, layer: Backbone, weights: ConvWeights) -> "TimmBackbone":
        try:
            with torch.random.fork_rng(devices=[]):
                backbone = cls(layer)
            tensors = list(backbone._get_tensors().values())
            if backbone.compute_layout_digest() != layer.layout:
                raise ValueError("its tensors differ")
            for tensor, values in zip(
                tensors, torch.tensor(weights.kernel).split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(values.view(tensor.shape))
        except _TIMM_ERRORS as error:
            raise CodebrimError(
                f"the cfg's [timm] layer does not fit `{layer.name}` of timm {timm.__version__} "
                f"({_describe_error(error)}); restore the cfg, or install the timm version that run.json names"
            ) from error
        return backbone


def _resample(x: Tensor, height: int, width: int) -> Tensor:
    return x if x.shape[2:] == (height, width) else functional.interpolate(x, (height, width), mode="bilinear")


@cache
def describe_backbone(name: str) -> Backbone:
    """The layer for the timm model `name`, with the last stage that is nearest to each of BACKBONE_STRIDES."""
    try:
        settings = timm.get_pretrained_cfg(name)
        input_size = settings.input_size[-1] if settings and settings.fixed_input_size else 0
        model: Any = timm.create_model(name, features_only=True)
        strides = [stage["reduction"] for stage in model.feature_info.info]
        stages = tuple(
            min(reversed(range(len(strides))), key=lambda index: abs(math.log(strides[index] / stride)))
            for stride in BACKBONE_STRIDES
        )
        layer = Backbone((-1,), (0, 0, 0), name, stages, (), input_size, 0, "")
        backbone = TimmBackbone(layer)
        channels = tuple(features.shape[1] for features in backbone.compute_probe_features())
    except _TIMM_ERRORS as error:
        raise CodebrimError(
            f"--model {name}: timm gives no feature maps for it ({_describe_error(error)}); choose another model"
        ) from error
    value_count = len(backbone.export_weights().kernel)
    return replace(layer, channels=channels, value_count=value_count, layout=backbone.compute_layout_digest())


def create_backbone_weights(layer: Backbone, seed: int, checkpoint: Path | None = None) -> ConvWeights:
    """The weights in the timm safetensors file `checkpoint`, or random ones."""

    def build_weights(initial_seed: int) -> ConvWeights:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(initial_seed)
            return TimmBackbone(layer, checkpoint).export_weights()

    try:
        weights = build_weights(seed)
        # timm loads feature extractors without `strict`, so a missing tensor shows only in that it depends on the seed.
        if checkpoint and not np.array_equal(weights.kernel, build_weights(seed ^ 1).kernel):
            raise ValueError("some tensors are missing or NaN")
        return weights
    except (*_TIMM_ERRORS, SafetensorError) as error:
        raise CodebrimError(f"{checkpoint}: not timm weights for {layer.name} ({_describe_error(error)})") from error
