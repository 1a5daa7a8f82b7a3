"""Named ways to train a crop network."""

from dataclasses import dataclass, replace

VGG16 = "vgg16.tv_in1k"
SMALL_CNN = "cnn"


@dataclass(frozen=True)
class Recipe:
    backbone: str
    head: str
    crop_size: int
    stride: int = 16  # the backbone ends at its last stage with at most this stride
    trainable_layers: int | None = None  # how many of the backbone's last convolutions are trained; None for all
    optimizer: str = "adamw"  # with warm-up and cosine decay; adam and sgd keep their rate
    learning_rate: float = 2e-3
    backbone_lr_multiplier: float = 1.0  # of `learning_rate`
    batch_size: int = 32
    epochs: int | None = None  # None: derived from the dataset size
    augment: str = "full"  # none, turns (flips and rotations), or full (also zoom and light)
    view_count: int = 0  # fixed augmented views per patch, with cached frozen features; 0 resamples every epoch


_SCHEME = Recipe(VGG16, "dense", 224, optimizer="sgd", learning_rate=1e-3, epochs=25, augment="turns", view_count=8)
RECIPES = {
    "default": Recipe("resnet18.tv_in1k", "pooled", 128, backbone_lr_multiplier=0.2),
    "cnn": Recipe(SMALL_CNN, "dense", 227, optimizer="adam", learning_rate=1e-4, epochs=50, augment="none"),
    "a": replace(_SCHEME, trainable_layers=0),
    "b": replace(_SCHEME, trainable_layers=1),
    "c": replace(_SCHEME, trainable_layers=2),
}


def get_verifier_recipe(model: str) -> Recipe:
    if model == SMALL_CNN:
        return replace(RECIPES["cnn"], optimizer="adamw", learning_rate=2e-4)
    if model.startswith("vgg"):  # its stride 8 is as deep as the others' 16
        backbone = VGG16 if model == "vgg16" else model
        return Recipe(backbone, "grid", 64, 8, trainable_layers=3, backbone_lr_multiplier=0.06)
    return Recipe(model, "grid", 64, backbone_lr_multiplier=0.1)
