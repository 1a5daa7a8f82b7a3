"""Which images a model is scored on. Images are identified by content, never by name."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from codebrim_tools.artifacts.run_directory import find_run
from codebrim_tools.artifacts.segmenter_model import SegmenterFile, resolve_model_path
from codebrim_tools.converters.originals import identify_sample
from codebrim_tools.converters.split_names import parse_split_alias
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.dataset import SPLITS, Dataset
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.parallel import map_readable_images

SplitDigests = Mapping[str, Collection[str]]  # for each of SPLITS, the digests of a model's images

_ISSUE_KINDS = {"train": "trained_on", "val": "tuned_on"}  # the key in NOTE_KINDS for each split that a model has seen


def read_split_digests(model: PathLike) -> SplitDigests:
    """The digests of the run that `model` is, or whose weights it is, and of its segmenter; none for other models."""
    path = resolve_model_path(model)
    run, segmenter = find_run(path), SegmenterFile.find(path)
    digests = {split: run.read_digests(split) if run and run.exists() else set() for split in SPLITS}
    segmenter_digests = segmenter.metadata.digests if segmenter else {}
    return {split: digests[split].union(segmenter_digests.get(split, ())) for split in SPLITS}


def parse_split_name(split: str | None) -> str | None:
    split = split and (parse_split_alias(split) or split)
    if split not in (None, "all", *SPLITS):
        raise CodebrimError(f"--split {split}: choose train, val, test or all")
    return split


def choose_source_split(source_splits: Collection[str | None], split: str | None, data: PathLike) -> str:
    """`split`, or by default the last of SPLITS that the data has; `all` for data without splits."""
    available = [*(name for name in reversed(SPLITS) if name in source_splits), "all"]
    if split and split not in available:
        raise CodebrimError(f"{data}: has no {split} images; give --split {' or '.join(available)}")
    return split or available[0]


def is_in_split(aliases: frozenset[str], model: SplitDigests, split: str) -> bool:
    return any(alias in model[split] for alias in aliases)


def select_unseen_images(
    images: Sequence[tuple[str, frozenset[str]]],
    models: Sequence[SplitDigests],
    split: str | None,
    has_splits: bool,
    issues: IssueLog,
    data: PathLike,
) -> tuple[list[int], str]:
    """The indices of the `images` (name, aliases) to score, and the name of that selection.

    With `has_splits`, `images` are the `split` of the data; without, `split` refers to the splits of `models`. Images
    that any model was trained on are left out and recorded in `issues`, and so are its val images unless `split` is
    `val`. The splits `train` and `all` are requests to score those too.
    """
    indices = list(range(len(images)))
    if split not in (None, "all") and not has_splits:
        indices = [n for n in indices if all(is_in_split(images[n][1], model, split or "") for model in models)]
        if not indices:
            raise CodebrimError(f"{data}: has no splits, and none of the model's {split} images; leave out --split")
    seen_splits = {"all": (), "train": (), "val": ("train",)}.get(split or "", ("train", "val"))
    selected = []
    for index in indices:
        name, aliases = images[index]
        matches = [seen for seen in seen_splits if any(is_in_split(aliases, model, seen) for model in models)]
        if matches:
            issues[_ISSUE_KINDS[matches[0]]].append(name)
        else:
            selected.append(index)
    if not selected:
        raise CodebrimError(
            f"{data}: the model was trained or tuned on all {len(indices)} selected images; give other data, "
            "or --split val or --split all for figures that overstate it"
        )
    is_test_split = all(is_in_split(images[n][1], model, "test") for n in selected for model in models)
    return selected, split or ("test" if is_test_split and len(selected) < len(images) else "all")


def describe_seen_images(aliases: Sequence[frozenset[str]], model: SplitDigests, noun: str) -> tuple[str, ...]:
    """Warnings for a selection that includes train or val images of `model`."""
    return tuple(
        f"The model was {kind.replace('_', ' ')} {count} of these {len(aliases)} {noun}, so the figures flatter it."
        for split, kind in _ISSUE_KINDS.items()
        if (count := sum(is_in_split(image_aliases, model, split) for image_aliases in aliases))
    )


def select_samples(
    dataset: Dataset, split: str | None, models: Sequence[SplitDigests], data: PathLike
) -> tuple[Dataset, str]:
    """The samples on which to score `models`, and the name of that selection. See `select_unseen_images`."""
    split, has_splits = parse_split_name(split), dataset.has_splits
    if all(isinstance(sample.coco_id, int) for sample in dataset.samples):  # pycocotools breaks ties by image id
        dataset = replace(dataset, samples=sorted(dataset.samples, key=attrgetter("coco_id")))
    has_digests = any(digests for model in models for digests in model.values())
    if has_splits or not has_digests:
        split = choose_source_split({sample.split for sample in dataset.samples}, split, data)
        dataset = dataset if split == "all" else dataset.select_split(split)
    if split == "all" or not has_digests:
        return dataset, split or "all"
    identified = list(map_readable_images(identify_sample, dataset.samples, "identifying images", dataset.issues))
    dataset = dataset.with_readable_samples([sample for sample, _ in identified])
    images = [(sample.name, identity.aliases) for sample, identity in identified]
    indices, split = select_unseen_images(images, models, split, has_splits, dataset.issues, data)
    return replace(dataset, samples=[dataset.samples[index] for index in indices]), split
