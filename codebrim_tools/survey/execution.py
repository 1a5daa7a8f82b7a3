"""Running an `ImageJob` on all inputs, in threads and, under torchrun, in processes that need no shared disk."""

import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice

from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.inspection import ImageJob, JobResult, SurveyInput
from codebrim_tools.survey.pictures import has_usable_pictures
from codebrim_tools.survey.records import Failure, ImageResult
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads

_CHUNK_SIZE = 16  # images that each process inspects between two gathers


def run_job(job: ImageJob, inputs: list[SurveyInput]) -> Generator[JobResult, None, None]:
    """Under torchrun, every rank must exhaust this. All use the `cached_results` of rank 0, which gets all results."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield from map_in_threads(job, inputs, "detecting")
        return
    from codebrim_tools.backends.distributed import join_process_group  # imports torch

    with join_process_group("cpu") as group:
        job = replace(job, cached_results=group.broadcast_object(job.cached_results))
        signature = job.settings, [item.name for item in inputs]
        if group.broadcast_object(signature) != signature:
            raise CodebrimError(f"process {group.rank} has other images, another model or other settings than rank 0")
        results = map_in_threads(job, inputs[group.rank :: group.size], "detecting")
        for _ in range(0, len(inputs), _CHUNK_SIZE * group.size):
            yield from chain.from_iterable(group.gather_objects(list(islice(results, _CHUNK_SIZE))))


def inspect_inputs(job: ImageJob, inputs: list[SurveyInput], files: GeneratedFiles) -> list[ImageResult | Failure]:
    """The results in the order of `inputs`. Each is cached as it arrives, so that a killed process loses none."""
    mask_ids = {None, *files.store.read_masks()}  # a store that was rebuilt from detect.json has no masks
    cached = {
        result.key: result
        for result in files.store.list_cached_results()
        if has_usable_pictures(result, files) and all(box.mask in mask_ids for box in result.boxes)
    }
    results, reused_count = {}, 0
    with closing(run_job(replace(job, cached_results=cached), inputs)) as job_results:
        for result, pictures, masks in job_results:
            results[result.name] = result
            if isinstance(result, ImageResult) and pictures is not None:
                with files.store.transaction():
                    files.write_files(pictures.items())
                    files.store.save_masks(masks or {})
                    files.store.cache_result(result)
            elif isinstance(result, ImageResult):
                reused_count += 1
    if reused_count:
        logger.info("%d images had been inspected already, with the same model and settings", reused_count)
    return [results[item.name] for item in inputs]
