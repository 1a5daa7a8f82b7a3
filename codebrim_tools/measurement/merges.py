"""Proposals to merge the findings that show one defect in several images."""

from collections.abc import Sequence
from dataclasses import dataclass

from codebrim_tools.measurement.correspondence import (
    Observation,
    group_by_image,
    iter_correspondences,
    project_observations,
)
from codebrim_tools.measurement.registration import Registration

_MIN_FRAGMENT_SCORE = 0.6  # for a link that puts two findings of one image into the same group


@dataclass(frozen=True, slots=True)
class MergeProposal:
    ids: tuple[int, ...]  # of at least two observations, in their given order
    score: float  # of the weakest link that joined the group: 0 to 1, the fraction by which two findings coincide


def propose_merges(observations: Sequence[Observation], registrations: Sequence[Registration]) -> list[MergeProposal]:
    """Disjoint groups of findings with one label that coincide on the surface."""
    from scipy.cluster.hierarchy import DisjointSet

    by_image = group_by_image(observations)
    links = []
    for registration in registrations:
        if by_image[registration.first] and by_image[registration.second]:
            first = project_observations(registration, by_image[registration.first], is_first=True)
            second = project_observations(registration, by_image[registration.second], is_first=False)
            for match in iter_correspondences(first, second, registration.error_px):
                links.append((match.score, match.first.index, match.second.index))

    groups = DisjointSet(range(len(observations)))
    images = {index: {observation.image_index} for index, observation in enumerate(observations)}
    scores = {}
    for score, first_index, second_index in sorted(links, reverse=True):
        first_root, second_root = groups[first_index], groups[second_index]
        has_box = observations[first_index].footprint.is_box or observations[second_index].footprint.is_box
        if first_root == second_root or (
            (has_box or score < _MIN_FRAGMENT_SCORE) and not images[first_root].isdisjoint(images[second_root])
        ):
            continue
        groups.merge(first_root, second_root)
        root = groups[first_root]
        images[root] |= images.pop(second_root if root == first_root else first_root)
        scores[root] = score
    members = sorted(sorted(group) for group in groups.subsets() if len(group) > 1)
    return [MergeProposal(tuple(observations[i].id for i in group), scores[groups[group[0]]]) for group in members]
