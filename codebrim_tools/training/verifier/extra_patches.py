"""The patches of `--extra`: labelled images without boxes, which the verifier also trains on."""

from collections.abc import Sequence

import numpy as np

from codebrim_tools.converters.patches import read_patches
from codebrim_tools.imaging.image_io import read_image
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.class_names import is_background, map_class_names
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.training.verifier.examples import LabelledPatch


def read_extra_patches(sources: Sequence[PathLike], classes: tuple[str, ...], issues: IssueLog) -> list[LabelledPatch]:
    """Each readable patch outside `val` and `test`, with its labels in `classes`."""
    patches = []
    for source in sources:
        data = read_patches(source)
        if any(patch.window for patch in data.patches):
            raise CodebrimError(f"--extra {source}: has boxes; give patches in class directories, or add it to DATA")
        columns = np.array(map_class_names(data.classes, classes))
        if unknown := [data.classes[i] for i in np.flatnonzero(columns < 0) if not is_background(data.classes[i])]:
            names, expected = format_name_list(unknown), format_name_list(list(classes), 20)
            raise CodebrimError(f"--extra {source}: {names} is neither Background nor one of {expected}; rename it")
        labels = columns[:, None] == np.arange(len(classes))
        train = [patch for patch in data.patches if patch.split in (None, "train")]
        readable = map_readable_images(lambda patch: read_image(patch.image, 32).size, train, "reading patches", issues)
        patches += [(patch.image, labels[list(patch.labels)].max(0)) for patch, _ in readable]
    return patches
