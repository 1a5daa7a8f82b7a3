"""Patches decoded once, at a network's size, and partitioned into splits and folds."""

from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.converters.originals import ImageIdentity, identify_image
from codebrim_tools.converters.splits import compute_splits
from codebrim_tools.imaging import duplicates
from codebrim_tools.imaging.crops import extract_crops
from codebrim_tools.imaging.image_io import read_image, read_image_bytes, resize_image
from codebrim_tools.storage.cache import create_temporary_array
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import SPLITS
from codebrim_tools.structures.patches import Patch, PatchDataset
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.parallel import map_readable_images

Partition = dict[str, Array]  # the rows of each split

_MAX_IMAGE_SIZE = 2400  # a crop is at least a tenth of its image, so this is enough for it


@dataclass(frozen=True)
class PatchStore:
    data: PatchDataset  # those that could be read
    pixels: Array  # (N, size, size, 3)
    digests: Array  # (N,) of each patch's image
    aliases: list[frozenset[str]]  # for each patch, `ImageIdentity.aliases` of its image
    groups: Array  # (N,): patches of one image, and of its duplicates, share an index
    patch_pixels: float  # the median side of the patches before resizing


def load_patches(data: PatchDataset, size: int, find_duplicates: bool = False) -> PatchStore:
    by_file: dict[FileRef, list[Patch]] = {}
    for patch in data.patches:
        by_file.setdefault(patch.image, []).append(patch)
    shape = size, size

    def load_file(file: FileRef) -> tuple[Array, Array, ImageIdentity, duplicates.Signature | None]:
        content, windows = read_image_bytes(file), [patch.window for patch in by_file[file] if patch.window]
        image = read_image(file, _MAX_IMAGE_SIZE if windows else 1024, content)
        crops = extract_crops(image, np.array(windows), size) if windows else resize_image(image.pixels, shape)[None]
        sizes = np.sqrt(np.prod([window[2:] for window in windows] or [image.size], 1))
        signature = duplicates.compute_signature(image.pixels) if find_duplicates else None
        return crops, sizes, identify_image(content), signature

    pixels = create_temporary_array((len(data.patches), *shape, 3), np.uint8)
    patches, sizes, identities, signatures, starts = [], [], [], [], []  # type: ignore[var-annotated]
    loaded = map_readable_images(load_file, list(by_file), "reading patches", data.issues)
    for file, (crops, source_sizes, identity, signature) in loaded:
        pixels[len(patches) : len(patches) + len(crops)] = crops
        starts.append(len(patches))
        patches += by_file[file]
        sizes += source_sizes.tolist()
        identities += [identity] * len(crops)
        signatures += [signature] if signature else []
    if not patches:
        raise CodebrimError(f"no patch can be read; the first: {data.issues['unreadable'][0]}")
    digests, aliases = np.array([image.digest for image in identities]), [image.aliases for image in identities]
    seen: dict[str, int] = {}
    pairs = [(starts[a], starts[b]) for a, b in duplicates.find_duplicate_pairs(signatures)] if signatures else []
    pairs += [(row, seen.setdefault(key, row)) for row, p in enumerate(patches) for key in (p.origin, *aliases[row])]
    groups, data = duplicates.label_connected_components(len(patches), pairs), replace(data, patches=patches)
    return PatchStore(data, pixels[: len(patches)], digests, aliases, groups, float(np.median(sizes)))


def move_leaked_rows(store: PatchStore, partition: Partition) -> Partition:
    """`partition`, with each val or test row in the first split that holds its image or a near-duplicate of it."""
    remaining_rows, moved = np.concatenate([partition[split] for split in SPLITS]), {}
    for split in SPLITS:
        in_split = np.isin(store.groups[remaining_rows], store.groups[partition[split]])
        moved[split], remaining_rows = remaining_rows[in_split], remaining_rows[~in_split]
    return moved


def split_patches(store: PatchStore, split: str | None, folds: int | None, seed: int) -> list[Partition]:
    """One partition, or one for each of `folds`."""
    labels, stored = store.data.build_label_matrix(), [patch.split for patch in store.data.patches]
    return compute_splits(labels, store.groups, seed, split=split, folds=folds, source_splits=stored, require_val=True)
