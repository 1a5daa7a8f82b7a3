from dataclasses import replace

import measurement_scenes as scenes
import numpy as np
import pytest

from codebrim_tools.measurement.candidate_pairs import find_candidate_pairs
from codebrim_tools.measurement.changes import compare_findings
from codebrim_tools.measurement.correspondence import Observation
from codebrim_tools.measurement.features import extract_features
from codebrim_tools.measurement.merges import propose_merges
from codebrim_tools.measurement.registration import Registration, register_images, register_pair, register_surveys

SIZE = (400, 300)


@pytest.fixture(scope="module")
def surface():
    return scenes.create_texture(np.random.default_rng(0), (1600, 700))


def create_crack(x, y, length=80):
    return "Crack", np.linspace((x, y), (x + length, y + 20 * length / 80), 4 * length)


@pytest.mark.parametrize("use_masks", [True, False])
def test_duplicates_are_merged_across_distant_indices(surface, use_masks):
    rng = np.random.default_rng(1)
    defects = [create_crack(x, y) for x in (280, 1280) for y in (280, 380)]
    centers = np.array([(300, 350), (1300, 350), (1340, 330), (380, 340)])
    features, observations = scenes.photograph_surface(rng, surface, defects, centers, SIZE, use_masks)
    registrations = register_images(features)
    assert [(registration.first, registration.second) for registration in registrations] == [(0, 3), (1, 2)]
    assert scenes.count_merged_pairs(observations, propose_merges(observations, registrations)) == (4, 4, 0)


def test_comparison_names_every_status(surface):
    rng = np.random.default_rng(2)
    unchanged, repaired, distant = create_crack(310, 270), create_crack(310, 400), create_crack(1300, 350)
    before = [unchanged, create_crack(310, 330, 60), repaired, distant]
    after = [unchanged, create_crack(310, 330, 110), create_crack(420, 290, 50)]
    previous_features, previous = scenes.photograph_surface(rng, surface, before, [(400, 350), (1300, 350)], SIZE)
    features, current = scenes.photograph_surface(rng, surface, after, [(380, 340)], SIZE)
    changes = compare_findings(previous, current, register_surveys(previous_features, features))
    assert [(change.status, change.previous_id, change.current_id) for change in changes] == [
        ("unchanged", 0, 0),
        ("grown", 1, 1),
        ("new", None, 2),
        ("not_found_again", 2, None),
        ("not_photographed", 3, None),
    ]


def test_fragment_at_the_border_of_the_previous_survey_is_not_new():
    """The previous image shows the first 40 of a crack's 200 pixels, and the first current image the first 50."""
    shift = np.array([[1.0, 0, -300], [0, 1, 0], [0, 0, 1]])
    registrations = [Registration(0, 0, np.eye(3), (390, 300), SIZE, 0.5, 100)]
    registrations.append(Registration(0, 1, shift, (390, 300), SIZE, 0.5, 100))
    views = [
        Observation(1, 0, "Crack", (350, 99, 400, 105), None, 1),
        Observation(2, 1, "Crack", (50, 99, 250, 105), None, 1),
    ]
    assert [change.status for change in compare_findings([], views, registrations)] == ["not_photographed"]


@pytest.mark.parametrize(("width_px", "expected"), [(4.5, "unchanged"), (6, "grown")])
def test_widening_is_judged_at_a_common_magnification(width_px, expected):
    registration = Registration(0, 0, np.diag([2.0, 2, 1]), SIZE, SIZE, 0.5, 100)
    previous = Observation(1, 0, "Crack", (20, 20, 80, 40), width_px=2, width_uncertainty_px=0.2)
    current = replace(previous, xyxy=(40, 40, 160, 80), width_px=width_px)
    assert [change.status for change in compare_findings([previous], [current], [registration])] == [expected]


def test_shared_marker_does_not_register_different_surfaces(surface):
    features = []
    for left in (0, 800):
        gray = surface[:300, left : left + 400].copy()
        gray[90:210, 140:260] = surface[500:620, :120]
        scenes.render_marker(gray, scenes.create_camera(SIZE, 0, 0), (0, 0), 50)
        features.append(extract_features(scenes.degrade_image(np.random.default_rng(left), gray)))
    assert register_pair(features, 0, 1) is None


def test_featureless_images_pair_by_sequence_and_position():
    features = [extract_features(np.zeros((40, 40, 3), np.uint8))] * 200
    positions = [(50 + index % 100 * 1e-4, 8.0) for index in range(199)] + [None]
    pairs = find_candidate_pairs(features, positions)
    assert {(0, 1), (0, 2), (7, 107)} <= set(pairs)
    assert len(pairs) < 7 * len(features)
    assert register_images(features, positions) == register_images([]) == register_surveys([], features) == []
