"""Reading ground truth masks, whose pixel values are class bit flags."""

from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from codebrim_tools.imaging.image_io import get_image_size, read_mask
from codebrim_tools.storage.sources import FileRef, open_source, split_name
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.class_names import is_background, normalize_class_name
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError, format_name_list
from codebrim_tools.system.logging import logger


def find_mask_files(masks: Path, image_names: list[str]) -> dict[str, FileRef]:
    """The mask that has each image's stem; of several, the one in the directory of the same name."""
    source, stems, files = open_source(masks)[0], defaultdict(list), {}
    for name in source.image_names:
        stems[split_name(name)[1]].append(name)
    for name in image_names:
        candidates = stems[split_name(name)[1]]
        candidates = [path for path in candidates if split_name(path)[0] == split_name(name)[0]] or candidates
        if len(candidates) > 1:
            raise CodebrimError(f"{masks}: {format_name_list(candidates)} could each be the mask of {name}; keep one")
        if candidates:
            files[name] = FileRef(source, candidates[0])
    if not files:
        raise CodebrimError(f"{masks}: holds no mask with the name of one of the images")
    if len(files) < len(image_names):
        logger.warning("%d images have no mask, and are not scored", len(image_names) - len(files))
    return files


def parse_mask_bits(classes: tuple[str, ...], text: str | None) -> dict[int, int]:
    """For each class that masks can show, its bits. By default those of CODEBRIM's order: 1, 2, 4, 8 and 16."""
    defects = {normalize_class_name(name): label for label, name in enumerate(classes) if not is_background(name)}
    bits = {normalize_class_name(name): 1 << index for index, name in enumerate(CODEBRIM_CLASSES)}
    if text:
        pairs = [[token.strip() for token in item.rpartition("=")[::2]] for item in text.split(",")]
        if not all(normalize_class_name(name) in defects and value.isdecimal() for name, value in pairs):
            names = format_name_list(list(classes))
            raise CodebrimError(f"--mask-bits {text}: write it as Class=1,Other=2, with classes of {names}")
        bits = {normalize_class_name(name): int(value) for name, value in pairs}
    elif len(defects) == 1 and not defects.keys() & bits.keys():
        bits = dict.fromkeys(defects, 255)
    return {label: bits[name] for name, label in defects.items() if name in bits}


def read_class_masks(file: FileRef, size: Size, bits: dict[int, int]) -> dict[int, Array]:
    """The mask of each class that is present, resized to `size`. `bits` is from `parse_mask_bits`."""
    values = read_mask(file).astype(np.int32)
    width, height = get_image_size(values)
    if abs(width * size[1] / (height * size[0]) - 1) > 0.02:
        raise UnreadableImageError(f"{file}: is {width}x{height}, which is not the shape of its upright image")
    if len(bits) > 1 and (values == 255).any():
        raise CodebrimError(f"{file}: holds 255, which names no class; give masks of bit flags, or one --label")
    flags: Array = cv2.resize(values, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return {label: mask for label, value in bits.items() if (mask := flags & value != 0).any()}
