"""The segmenter's two networks. Both take uint8 RGB images (B, H, W, 3) whose sides are multiples of 16."""

import logging
from typing import Any

import timm
import torch
from segmentation_models_pytorch.base.modules import Conv2dReLU
from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from codebrim_tools.storage.download import fetch_hub_weights

DETAIL_BACKBONE = "efficientnet_lite0.ra_in1k"
CONTEXT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
_PRIOR_LOGIT = -4.0
_PATCH_SIZE = 16


class _Normalization(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_DEFAULT_STD).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images.permute(0, 3, 1, 2).float() - self.mean) / self.std


def _create_encoder(backbone: str, pretrained: bool, **options: Any) -> Any:
    logging.getLogger("timm").setLevel(logging.ERROR)  # it reports the unused classifier weights
    overlay = {"file": str(fetch_hub_weights(f"timm/{backbone}"))} if pretrained else None
    return timm.create_model(backbone, pretrained=pretrained, pretrained_cfg_overlay=overlay, **options)


def _create_convolutional_encoder(pretrained: bool, output_count: int) -> Any:
    """Its `output_count` feature maps have strides 4, 8 and so on."""
    indices = tuple(range(1, output_count + 1))
    encoder = _create_encoder(DETAIL_BACKBONE, pretrained, features_only=True, out_indices=indices)
    encoder.blocks = encoder.blocks[: encoder.feature_info.info[output_count]["stage"]]  # timm would run the rest too
    return encoder


def _decode(decoder: nn.ModuleList, features: Tensor, skips: list[Tensor]) -> Tensor:
    for block, skip in zip(decoder, reversed(skips), strict=True):
        features = block(features, *skip.shape[2:], skip)
    return features


class DetailNetwork(nn.Module):
    """Mask logits (B, T, H/2, W/2) of the T thin classes. It is cheap enough for every pixel of a large image.

    It has no global pooling or per-image normalization, so its output does not depend on the tile size.
    """

    def __init__(self, class_count: int, pretrained: bool = False) -> None:
        super().__init__()
        self.normalization = _Normalization()
        self.encoder = _create_convolutional_encoder(pretrained, 3)
        fine, middle, coarse = self.encoder.feature_info.channels()
        self.decoder = nn.ModuleList([UnetDecoderBlock(coarse, middle, 32), UnetDecoderBlock(32, fine, 24)])
        self.head = nn.Conv2d(24, 4 * class_count, 3, padding=1)
        self.head.get_parameter("bias").data.fill_(_PRIOR_LOGIT)

    def freeze_first_layers(self) -> None:
        """Freeze the layers at stride 2, which are a third of a training step's time on a CPU."""
        for layer in (self.encoder.conv_stem, self.encoder.bn1, self.encoder.blocks[0], self.encoder.blocks[1][0]):
            layer.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        *skips, features = self.encoder(self.normalization(images))
        return functional.pixel_shuffle(self.head(_decode(self.decoder, features, skips)), 2)


class ContextNetwork(nn.Module):
    """Mask logits (B, C, H/4, W/4) of all C classes, from a square view.

    A vision transformer supplies the semantics, and the first stages of a small CNN supply the edges.
    """

    def __init__(self, class_count: int, input_size: int, pretrained: bool = False) -> None:
        super().__init__()
        self.normalization = _Normalization()
        self.encoder = _create_encoder(
            CONTEXT_BACKBONE, pretrained, img_size=input_size, patch_size=_PATCH_SIZE, drop_path_rate=0.1
        )
        self.edge_encoder = _create_convolutional_encoder(pretrained, 2)
        fine, middle = self.edge_encoder.feature_info.channels()
        self.neck = nn.Sequential(
            nn.Dropout2d(0.1), Conv2dReLU(2 * self.encoder.embed_dim, 160, 1), Conv2dReLU(160, 128, 3, padding=1)
        )
        self.decoder = nn.ModuleList([UnetDecoderBlock(128, middle, 64), UnetDecoderBlock(64, fine, 32)])
        self.head = nn.Conv2d(32, class_count, 1)
        self.coarse_head = nn.Conv2d(128, class_count, 3, padding=1)
        self.head.get_parameter("bias").data.fill_(_PRIOR_LOGIT)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """The encoders' feature maps at strides 4, 8 and 16, which are most of the cost."""
        inputs = self.normalization(images)
        layers = self.encoder.forward_intermediates(inputs, (-4, -1), norm=True, intermediates_only=True)
        return [*self.edge_encoder(inputs), torch.cat(layers, 1)]

    def decode_features(self, features: list[Tensor]) -> Tensor:
        coarse = self.neck(features[-1])
        coarse_outputs = functional.interpolate(self.coarse_head(coarse), scale_factor=4, mode="bilinear")
        return self.head(_decode(self.decoder, coarse, features[:-1])) + coarse_outputs

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns an embedding (B, 384) of each image."""
        features = self.extract_features(images)
        return self.decode_features(features), features[-1].chunk(2, 1)[1].mean((2, 3))
