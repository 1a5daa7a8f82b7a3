"""Boxes on a survey's images, laid out for labelling tools."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from codebrim_tools.converters import coco, label_studio, yolo, yolo_segmentation
from codebrim_tools.structures.dataset import Sample


def generate_prelabel_files(samples: list[Sample], classes: tuple[str, ...]) -> Iterator[tuple[str, str | bytes]]:
    """COCO, Label Studio's tasks, and YOLO as CVAT (obj.data) and Label Studio (classes.txt) read it; no image.

    The samples' masks go to the COCO file, and to YOLO segmentation rows in `yolo-seg/`.
    """
    info = {"description": "Model-labelled by codebrim-tools, with any corrections from the review"}
    yield "coco.json", coco.build_document(dict(enumerate(samples, 1)), classes, info)
    tasks = label_studio.build_tasks({sample.name: sample for sample in samples}, classes, as_predictions=True)
    yield label_studio.TASKS_FILE, tasks
    yield label_studio.CONFIG_FILE, label_studio.build_config(classes)
    names = "".join(f"{name}\n" for name in classes)
    yield "yolo/obj.names", names
    yield "yolo/classes.txt", names
    yield "yolo/obj.data", f"classes = {len(classes)}\ntrain = data/train.txt\nnames = data/obj.names\n"
    yield "yolo/train.txt", "".join(f"data/labels/{sample.name}\n" for sample in samples)
    stems = [str(PurePosixPath(sample.name).with_suffix("")) for sample in samples]
    counts = Counter(stem.casefold() for stem in stems)
    if has_masks := any(sample.annotations.count_plain_boxes() < len(sample.annotations) for sample in samples):
        yield "yolo-seg/classes.txt", names
    for sample, stem in zip(samples, stems, strict=True):
        path = f"labels/{stem if counts[stem.casefold()] == 1 else sample.name}.txt"
        yield f"yolo/{path}", yolo.format_label_text(sample)
        if has_masks:
            yield f"yolo-seg/{path}", yolo_segmentation.format_label_text(sample)
