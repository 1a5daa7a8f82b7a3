"""`compare`: paired differences between runs, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.artifacts.segmenter_model import SegmenterFile, resolve_model_path
from codebrim_tools.commands.evaluate import RAW_LABEL_PROTOCOLS
from codebrim_tools.converters.read import ReadOptions, read_dataset
from codebrim_tools.eval.comparison import Comparison, compare_pair
from codebrim_tools.eval.protocols import get_protocol
from codebrim_tools.inference import split_selection
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.scoring import score_model
from codebrim_tools.inference.split_selection import SplitDigests, is_in_split, select_samples, select_unseen_images
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger


def _select_common_samples(runs: Sequence[PathLike], models: Sequence[SplitDigests], split: str) -> Dataset:
    """The samples that every run has in `split`, with the labels of the first run that still holds its images."""
    if segmented := [run for run in runs if SegmenterFile.find(resolve_model_path(run))]:
        raise CodebrimError(f"{segmented[0]}: its segmenter needs the original images; give them with --data")
    directories = [RunDirectory(Path(run)) for run in runs]
    source = next((run for run in directories if run.data.is_dir() and (run.path / "photos.json").exists()), None)
    if source is None:
        raise CodebrimError(f"{runs[0]}: none of the runs holds its data/ and photos.json; give the images with --data")
    dataset = source.read_dataset()
    images = [
        (sample, frozenset(stored.digests))
        for sample, stored in zip(dataset.samples, source.read_images(), strict=True)
        if stored.split == split
    ]
    common = [(sample, aliases) for sample, aliases in images if all(is_in_split(aliases, m, split) for m in models)]
    if not common:
        raise CodebrimError(f"the runs share no {split} image; give images that none was trained on with --data")
    if len(common) < len(images):
        message = "The runs were split differently; comparing them on the %d %s images that they share"
        logger.warning(message, len(common), split)
    named_aliases = [(sample.name, aliases) for sample, aliases in common]
    indices, _ = select_unseen_images(named_aliases, models, split, True, dataset.issues, source.path)
    return replace(dataset, samples=[common[index][0] for index in indices])


def compare(
    runs: Sequence[PathLike],
    *,
    data: PathLike | None = None,
    split: str | None = None,
    protocol: str = "voc12",
    verify: bool = True,
    device: str | None = None,
    read: ReadOptions | None = None,
) -> list[Comparison]:
    """Each later run against the first, on the test images that they share, or on the unseen images of `data`."""
    if len(runs) < 2:
        raise CodebrimError("give at least two runs to compare")
    definition, split = get_protocol(protocol), split_selection.parse_split_name(split)
    models, results = [split_selection.read_split_digests(run) for run in runs], []
    common_dataset = _select_common_samples(runs, models, split or "test") if data is None else None
    for run, split_digests in zip(runs, models, strict=True):
        predictor = load_model(run, InferenceOptions(verify=verify, device=device), as_darknet=protocol == "darknet")
        if common_dataset:
            dataset, split_name = common_dataset, split or "test"
        else:
            assert data is not None
            sanitize = protocol not in RAW_LABEL_PROTOCOLS
            dataset = read_dataset(data, read, sanitize_boxes=sanitize, names=predictor.classes)
            if any(sample.annotations.has_cells for sample in dataset.samples):
                raise CodebrimError(f"{data}: is labelled by cell, and `compare` tests box AP; use `eval`")
            dataset, split_name = select_samples(dataset, split, models, data)
        results.append(score_model(predictor, str(run), dataset, split_name, definition, split_digests))
    if len({tuple(sample.name for sample in result.dataset.samples) for result in results}) > 1:
        raise CodebrimError(f"{data or runs[0]}: only some of the runs can read some images; run `eval` on each")
    if excluded_count := sum(results[0].excluded.values()):
        logger.warning("%d images that one of the runs was trained or tuned on are left out", excluded_count)
    for result in results:
        for warning in result.warnings:
            logger.warning("%s: %s", result.source, warning)
    return [compare_pair(results[0], result) for result in results[1:]]
