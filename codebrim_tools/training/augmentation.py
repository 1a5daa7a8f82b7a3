"""Photometric augmentation. This is the only module that uses albumentations."""

import albumentations

from codebrim_tools.artifacts.detector_recipe import DetectorRecipe


def create_color_jitter(recipe: DetectorRecipe) -> albumentations.Compose:
    """The detector's. The default hue shift is small, since color separates rust from shadow."""
    brightness = albumentations.RandomBrightnessContrast(recipe.brightness, recipe.contrast, p=0.8)
    color = albumentations.HueSaturationValue(recipe.hue / 2, recipe.saturation, 0, p=0.4)  # in units of 2 degrees
    return albumentations.Compose([brightness, color])


def create_degradation() -> albumentations.Compose:
    """The segmenter's: the light, focus, noise and compression of other cameras."""
    return albumentations.Compose(
        [
            albumentations.RandomBrightnessContrast((-0.2, 0.1), (-0.35, 0.25), p=0.8),
            albumentations.RandomGamma((65, 170), p=0.4),
            albumentations.RGBShift(14, 8, 14, p=0.5),
            albumentations.HueSaturationValue(5, 25, 0, p=0.25),
            albumentations.OneOf(
                [
                    albumentations.GaussianBlur((3, 7), (0.4, 1.3)),
                    albumentations.MotionBlur((3, 5)),
                    albumentations.UnsharpMask((3, 7), alpha=(0.3, 1.0), threshold=0, p=0.2),
                ],
                p=0.3,
            ),
            albumentations.GaussNoise((0.005, 0.03), per_channel=False, p=0.2),
            albumentations.ImageCompression(quality_range=(45, 95), p=0.5),
        ]
    )
