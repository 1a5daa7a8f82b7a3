"""`explain`: where a classifier sees each defect, and how well that agrees with ground truth masks."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import numpy as np

from codebrim_tools.artifacts.classifier_directory import find_classifier_file
from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.artifacts.model_file import write_model_file
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.eval.localization import MapScorer, to_gray_level
from codebrim_tools.eval.masks import find_mask_files, parse_mask_bits, read_class_masks
from codebrim_tools.imaging import image_io
from codebrim_tools.imaging.discovery import find_images, sanitize_relative_path
from codebrim_tools.imaging.draw import overlay_heatmap
from codebrim_tools.inference.classifier import load_classifier
from codebrim_tools.inference.defect_maps import MAP_SIZE, MASK_THRESHOLD, METHODS, compute_defect_maps
from codebrim_tools.report.render import render_template
from codebrim_tools.report.tables import build_map_table
from codebrim_tools.storage.files import PathLike, compute_file_digest, format_json, read_record, write_file
from codebrim_tools.storage.output_directory import validate_output_directory, write_directory_atomically
from codebrim_tools.storage.sources import DirectorySource, FileRef
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_background
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, format_name_list, validate_threshold
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.system.summary import summarize_fields

_RECORD = "explain.json"
_OUTPUTS = ("report.html", "maps")


@dataclass(frozen=True)
class Explanation:
    maps: dict[str, dict[str, dict[str, str]]]  # image, class, method: the path below `out`, without `.heatmap.png`
    scores: dict[str, dict[str, dict[str, float]]]  # method, class: iou, f1, pointing, threshold, photos
    unreadable: list[str]

    __repr__ = summarize_fields


class _StoredExplanation(msgspec.Struct):
    """The keys of explain.json that tell which files in maps/ it wrote."""

    maps: dict[str, dict[str, dict[str, str]]]
    files: dict[str, str] | None = None  # the digest of each path below maps/; without them, `maps` gives the paths


def _digest_maps(output_directory: Path) -> dict[str, str]:
    directory = output_directory / "maps"
    names = DirectorySource(directory).names if directory.is_dir() else []
    return {name: compute_file_digest(directory / name) for name in names}


def _refuse_edited_maps(output_directory: Path) -> None:
    """A new output replaces maps/, so that may hold only what the previous `explain` wrote."""
    if not (digests := _digest_maps(output_directory)):
        return
    stored = read_record(output_directory / _RECORD, _StoredExplanation)
    if stored.files is None:
        stems = {stem for classes in stored.maps.values() for methods in classes.values() for stem in methods.values()}
        edited = [name for name in digests if f"maps/{name}".rsplit(".", 2)[0] not in stems]
    else:
        edited = [name for name, digest in digests.items() if stored.files.get(name) != digest]
    if edited:
        directory, names = output_directory / "maps", format_name_list(edited)
        raise CodebrimError(f"{directory}: {names} was edited or added; move it away, or name another --out")


def _select_images(inputs: PathLike | Sequence[PathLike], split: str | None, issues: IssueLog) -> dict[str, FileRef]:
    if not split:
        return find_images(inputs, issues)
    data, *others = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    samples = [] if others else read_dataset(data).select_split(split).samples
    if not samples:
        raise CodebrimError(f"--split {split}: give one dataset that has this split, in place of images")
    return {sample.name: sample.image for sample in samples if sample.image}


def _write_maps(stem: Path, pixels: Array, heatmap: Array, threshold: float) -> None:
    overlay = overlay_heatmap(image_io.resize_image(pixels, image_io.get_image_size(heatmap)), heatmap)
    write_file(f"{stem}.heatmap.png", image_io.encode_png(heatmap))
    write_file(f"{stem}.mask.png", image_io.encode_png(np.uint8(255) * (heatmap >= to_gray_level(threshold))))
    write_file(f"{stem}.overlay.jpg", image_io.encode_jpeg(overlay, 85))


def explain(
    model: PathLike,
    photos: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    methods: Sequence[str] = METHODS,
    label: str | None = None,
    threshold: float | None = None,
    split: str | None = None,
    masks: PathLike | None = None,
    mask_bits: str | None = None,
    tune: bool = False,
    device: str | None = None,
) -> Explanation:
    """Write heatmaps, overlays and masks to `out`. With `masks`, score them; with `tune`, keep the best thresholds."""
    validate_threshold(threshold)
    if not methods or not set(methods) <= set(METHODS):
        raise CodebrimError(f"--method {','.join(methods)}: choose among {', '.join(METHODS)}")
    if tune and (not masks or "layered" not in methods or split == "test"):
        raise CodebrimError("--tune needs --masks and the layered method, and images that are not of the test split")
    out, issues = Path(out), IssueLog()
    files = _select_images(photos, split, issues)
    validate_output_directory(out, files.values(), record=_RECORD, replaced_entries=_OUTPUTS)
    _refuse_edited_maps(out)
    mask_files = find_mask_files(Path(masks), list(files)) if masks else {}
    classifier = load_classifier(model, device)
    metadata, classes = classifier.metadata, classifier.metadata.classes
    if label and label not in classes:
        raise CodebrimError(f"--label {label}: the model's classes are {format_name_list(list(classes), 20)}")
    requested = np.array([name == label if label else not is_background(name) for name in classes])
    bits = {index: value for index, value in parse_mask_bits(classes, mask_bits).items() if requested[index]}
    if masks and not bits:
        raise CodebrimError(f"{masks}: say which value stands for which class, with --mask-bits")

    def get_threshold(method: str, index: int) -> float:
        stored = metadata.map_thresholds.get(classes[index], MASK_THRESHOLD) if method == "layered" else MASK_THRESHOLD
        return stored if threshold is None else threshold

    def load_image(name: str) -> tuple[image_io.DecodedImage, dict[int, Array]]:
        image = image_io.read_image(files[name])
        map_size = image_io.limit_image_size(image.size, MAP_SIZE)
        return image, read_class_masks(mask_files[name], map_size, bits) if name in mask_files else {}

    scorer, stems = MapScorer(classes, methods), dict[str, dict[str, dict[str, str]]]()
    with write_directory_atomically(out, (_RECORD, *_OUTPUTS)) as staging:
        for name, (image, class_masks) in map_readable_images(load_image, list(files), "explaining", issues):
            stems[name], maps = {}, compute_defect_maps(classifier, image, requested, bool(label), methods)
            scorer.add_image(maps, class_masks)
            for method, heatmaps in maps.items():
                for index, heatmap in sorted(heatmaps.items()):
                    stem = f"maps/{sanitize_relative_path(name)}.{classes[index].replace('/', '_')}.{method}"
                    stems[name].setdefault(classes[index], {})[method] = stem
                    _write_maps(staging / stem, image.pixels, heatmap, get_threshold(method, index))
        if tune:
            thresholds = metadata.map_thresholds | scorer.find_best_thresholds("layered")
            metadata = msgspec.structs.replace(metadata, map_thresholds=thresholds)
            file = CropModelFile.read(find_classifier_file(Path(model)))
            write_model_file(file.path, metadata, file.read_tensors())
        result = Explanation(stems, scorer.compute_scores(get_threshold), issues.list_entries().get("unreadable", []))
        write_file(staging / _RECORD, format_json({"format": 1, **asdict(result), "files": _digest_maps(staging)}))
        page = render_template("explain.html", result=result, table=build_map_table(result.scores))
        write_file(staging / "report.html", page)
    return result
