"""Which images of one or two surveys overlap, and which findings therefore show one defect."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from PIL import Image

from codebrim_tools import __version__
from codebrim_tools.measurement.correspondence import Observation
from codebrim_tools.measurement.features import MIN_SOURCE_SIZE, ImageFeatures, extract_features
from codebrim_tools.measurement.merges import propose_merges
from codebrim_tools.measurement.registration import Registration, register_images, register_surveys
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.class_names import normalize_class_name
from codebrim_tools.survey.generated_files import GeneratedFiles
from codebrim_tools.survey.pictures import load_preview
from codebrim_tools.survey.records import ImageResult
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.errors import format_name_list
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads


class OpenSurvey(NamedTuple):
    """Image indices in registrations and observations are those of `survey.assessed_images`."""

    files: GeneratedFiles
    survey: Survey


def _extract_survey_features(source: OpenSurvey, missing_names: list[str]) -> list[ImageFeatures]:
    def extract_image_features(image: ImageResult) -> ImageFeatures:
        if content := load_preview(source.files, image):
            picture = Image.open(io.BytesIO(content))
            picture.draft("L", (MIN_SOURCE_SIZE, MIN_SOURCE_SIZE))
            return extract_features(np.asarray(picture.convert("L")), image.size)
        missing_names.append(image.name)
        return ImageFeatures(image.size, np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8))

    return list(map_in_threads(extract_image_features, source.survey.assessed_images, "extracting features"))


def _register_with_cache(
    store: SurveyStore, sources: Sequence[OpenSurvey], register: Callable[..., list[Registration]]
) -> list[Registration]:
    """`register` takes the features of each of `sources`, and then the positions of each."""
    images, kind = [source.survey.assessed_images for source in sources], register.__name__
    key = compute_digest(repr((__version__, [[image.digest for image in group] for group in images])).encode())
    if (rows := store.read_cache(kind, list[dict]).get(key)) is None:
        missing_names: list[str] = []
        features = [_extract_survey_features(source, missing_names) for source in sources]
        registrations = register(*features, *([image.position for image in group] for group in images))
        rows = msgspec.to_builtins(registrations, enc_hook=lambda array: array.tolist())
        if missing_names:
            logger.warning("Without a picture or original, not registered: %s", format_name_list(sorted(missing_names)))
        else:
            store.replace_cache(kind, {key: rows})
    return [Registration(**row | {"matrix": np.array(row["matrix"])}) for row in rows]


def register_within_survey(source: OpenSurvey) -> list[Registration]:
    if len(source.survey.assessed_images) < 2:
        return []
    return _register_with_cache(source.files.store, [source], register_images)


def register_to_previous(previous: OpenSurvey, current: OpenSurvey) -> list[Registration]:
    if not (previous.survey.assessed_images and current.survey.assessed_images):
        return []
    return _register_with_cache(current.files.store, [previous, current], register_surveys)


def list_observations(survey: Survey) -> list[Observation]:
    """One for each label of each listed finding. Its id is the finding's number."""
    observations = []
    for image_index, image in enumerate(survey.assessed_images):
        for item in survey.list_listed_items(image):
            for label in item.labels:
                mask, measurement = survey.get_mask(image, item, label), survey.measurements[item.number, label]
                location = (
                    item.number,
                    image_index,
                    normalize_class_name(label),
                    item.xyxy,
                    mask.bitmap if mask else None,
                )
                width = measurement.pixels.median_width, measurement.median_width_uncertainty_px
                observations.append(Observation(*location, min(survey.groups[item.number]), *width))
    return observations


def update_merge_proposals(source: OpenSurvey, registrations: Iterable[Registration]) -> OpenSurvey:
    """Store the groups of findings that coincide under `registrations`, and return `source` with them."""
    proposals = propose_merges(list_observations(source.survey), list(registrations))
    groups = [sorted(set(proposal.ids)) for proposal in proposals]
    source.files.store.set_setting("merge_proposals", groups)
    return source._replace(survey=replace(source.survey, merge_proposals=groups))
