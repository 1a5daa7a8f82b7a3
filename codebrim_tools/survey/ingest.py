"""Adding the results of one `detect` command to a survey: image identity, unique names and scale."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from codebrim_tools.storage.sources import escape_surrogates
from codebrim_tools.survey.records import Failure, ImageResult, Source
from codebrim_tools.survey.sources import resolve_path, resolve_root
from codebrim_tools.survey.store import SurveyImage, SurveyStore
from codebrim_tools.system.logging import logger


def _match_images(results: list[ImageResult], stored: list[SurveyImage], directory: Path) -> dict[int, SurveyImage]:
    """The stored image with the digest of each result, by result index. Copies pair up by path, then by name."""
    criteria: tuple[Callable[[ImageResult], Hashable], ...] = (
        lambda image: (image.digest, resolve_path(image.source, directory)),
        lambda image: (image.digest, image.name),
        lambda image: image.digest,
    )
    matches: dict[int, SurveyImage] = {}
    for get_key in criteria:
        matched_ids, candidates = {image.id for image in matches.values()}, defaultdict(list)
        for image in sorted(stored, key=lambda image: image.is_removed):
            if image.id not in matched_ids:
                candidates[get_key(image.result)].append(image)
        for index, result in enumerate(results):
            if index not in matches and (images := candidates[get_key(result)]):
                matches[index] = images.pop(0)
    return matches


def _generate_names(name: str, source: Source, directory: Path) -> Iterator[str]:
    yield name
    path = PurePosixPath(escape_surrogates(resolve_root(source, directory).name), name)
    yield str(path)
    yield from (str(path.with_stem(f"{path.stem} ({index})")) for index in count(2))


def _reserve_name(name: str, source: Source, directory: Path, used_names: set[str]) -> str:
    """`name`, prefixed with its input directory and then numbered until it is not among `used_names`."""
    name = next(candidate for candidate in _generate_names(name, source, directory) if candidate not in used_names)
    used_names.add(name)
    return name


def _should_keep_name(image: SurveyImage, directory: Path) -> bool:
    """A stored name changes only if its file is no longer at the stored path."""
    source = image.result.source
    is_present = resolve_path(source, directory).exists() or resolve_root(source, directory).is_file()
    return is_present and not image.is_removed


def _list_remaining_failures(
    store: SurveyStore, attempts: list[ImageResult | Failure], moved_roots: dict[str, str]
) -> list[Failure]:
    """The stored failures of files that this command did not try again."""
    paths = {resolve_path(attempt.source, store.directory) for attempt in attempts}
    digests = {attempt.digest for attempt in attempts if attempt.digest}

    def was_retried(failure: Failure) -> bool:
        root, name = failure.source
        sources = (root, name), (moved_roots.get(root, root), name)
        return failure.digest in digests or any(resolve_path(source, store.directory) in paths for source in sources)

    return [failure for failure in store.list_failures() if not was_retried(failure)]


def _get_directory_key(image: ImageResult, directory: Path) -> Hashable:
    return resolve_path(image.source, directory).parent, image.size


def ingest_results(
    store: SurveyStore, attempts: list[ImageResult | Failure], model_id: str, mm_per_pixel: float | None
) -> list[Failure]:
    """Add `attempts` to `store`, and return the failures among them under their names in the survey.

    Without `mm_per_pixel`, a stored image keeps its scale, and a new image gets the scale that all images of its
    directory and size have, provided that this command has seen them there again.
    """
    directory, stored = store.directory, store.list_images()
    results = [attempt for attempt in attempts if isinstance(attempt, ImageResult)]
    matches = _match_images(results, stored, directory)
    moved_roots = {image.result.source[0]: results[index].source[0] for index, image in matches.items()}
    remaining_failures = _list_remaining_failures(store, attempts, moved_roots)
    kept_names = {index: image.result.name for index, image in matches.items() if _should_keep_name(image, directory)}
    matched_ids = {image.id for image in matches.values()}
    unmatched = [image.result for image in stored if image.id not in matched_ids and not image.is_removed]
    used_names = {*kept_names.values(), *(image.name for image in unmatched)}
    used_names |= {failure.name for failure in remaining_failures}
    scales = defaultdict(set)
    for index, image in matches.items():
        scales[_get_directory_key(results[index], directory)].add(image.result.mm_per_pixel)

    images = []
    for index, result in enumerate(results):
        previous = matches.get(index)
        known_scales = {previous.result.mm_per_pixel} if previous else scales[_get_directory_key(result, directory)]
        scale = mm_per_pixel or (next(iter(known_scales)) if len(known_scales) == 1 else None)
        name = kept_names.get(index) or _reserve_name(result.name, result.source, directory, used_names)
        result = replace(result, name=name, model_id=model_id, mm_per_pixel=scale)
        images.append(SurveyImage(previous.id if previous else None, result))
    names_by_digest = {image.digest: image.name for image in unmatched}
    named_failures = []
    for failure in (attempt for attempt in attempts if isinstance(attempt, Failure)):
        stored_name = names_by_digest.pop(failure.digest or "", None)
        name = stored_name or _reserve_name(failure.name, failure.source, directory, used_names)
        named_failures.append(replace(failure, name=name))
    with store.transaction():
        store.save_images(images)
        store.replace_failures([*remaining_failures, *named_failures])
    unscaled_count = sum(image.id is None and not image.result.mm_per_pixel for image in images)
    if unscaled_count and any(image.result.mm_per_pixel for image in stored):
        logger.warning("%d new images have no scale; set it with `codebrim scale`", unscaled_count)
    return named_failures
