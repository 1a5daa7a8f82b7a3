import numpy as np
import pytest
from builders import create_texture, write_image, write_labelled_image
from PIL import Image

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.converters.splits import compute_split_sizes, stratify_groups
from codebrim_tools.imaging.duplicates import compute_signature, find_duplicate_pairs, label_connected_components

TRANSFORMS = {
    "same": lambda image: image,
    "smaller": lambda image: image.resize((320, 240)),
    "brighter": lambda image: image.point(lambda value: min(255, value * 1.2)),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "quarter turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "tilted": lambda image: image.rotate(17, Image.Resampling.BILINEAR),
    "mirrored and tilted": lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).rotate(
        -12, Image.Resampling.BILINEAR
    ),
    "next shot": lambda image: image.crop((image.width // 7, image.height // 10, image.width, image.height)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_copies_are_grouped_and_other_images_are_not(transform):
    originals = [Image.fromarray(create_texture((640, 480), seed)) for seed in range(5)]
    signatures = [
        compute_signature(np.asarray(image)) for image in [*originals, *map(TRANSFORMS[transform], originals)]
    ]
    assert label_connected_components(10, find_duplicate_pairs(signatures)).tolist() == [0, 1, 2, 3, 4] * 2


def test_copies_of_real_images_are_grouped(shared_data):
    names = (shared_data / "concrete3/splits/test.txt").read_text().split()[::4]
    originals = [Image.open(shared_data / "concrete3/images" / name).convert("RGB") for name in names]
    transforms = list(TRANSFORMS.values())
    copies = [transforms[index % len(transforms)](image) for index, image in enumerate(originals)]
    groups = label_connected_components(
        2 * len(names), find_duplicate_pairs([compute_signature(np.asarray(image)) for image in originals + copies])
    )
    assert (groups[: len(names)] == groups[len(names) :]).mean() >= 0.9
    assert len(set(groups[: len(names)])) >= 0.9 * len(names)


@pytest.mark.parametrize("seed", range(5))
def test_sizes_are_exact_groups_undivided_and_labels_stratified(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson([2.4, 1.8, 0.1, 1.4, 0.04], (1052, 5))
    groups = np.unique(np.sort(rng.integers(0, 1500, 1052)), return_inverse=True)[1]
    subsets = stratify_groups(counts, groups, [840, 0, 212], seed)
    assert np.bincount(subsets).tolist() == [840, 0, 212]
    assert len(set(zip(groups, subsets, strict=True))) == groups.max() + 1
    assert counts[subsets == 2].sum(0) / counts.sum(0) == pytest.approx(212 / 1052, abs=0.02)
    assert (subsets == stratify_groups(counts, groups, [840, 0, 212], seed)).all()
    assert (subsets != stratify_groups(counts, groups, [840, 0, 212], seed + 1)).mean() > 0.2


def test_ratios_and_counts():
    assert (
        compute_split_sizes("70/10/20", 50)
        == compute_split_sizes("0.7/0.1/0.2", 50)
        == compute_split_sizes("7:1:2", 50)
        == [35, 5, 10]
    )
    assert compute_split_sizes("840/0/212", 1052) == [840, 0, 212]
    for invalid in ("840/0/212", "70/30", "a/b/c", "-10/90/20", "70/10/10"):
        with pytest.raises(api.CodebrimError, match="--split"):
            compute_split_sizes(invalid, 1050)


@pytest.fixture
def mirrored_pairs(tmp_path):
    for index in range(10):
        write_labelled_image(tmp_path / "in", f"a{index}", size=(320, 240), seed=index)
        write_labelled_image(tmp_path / "in", f"b{index}", size=(320, 240))
        write_image(tmp_path / f"in/images/b{index}.jpg", pixels=create_texture((320, 240), index)[:, ::-1])
    return tmp_path / "in"


def test_convert_keeps_duplicates_together(tmp_path, mirrored_pairs):
    assert api.convert(mirrored_pairs, tmp_path / "out").photos == {"train": 14, "val": 2, "test": 4}
    assert len({(sample.split, sample.name[-5]) for sample in read_dataset(tmp_path / "out").samples}) == 10


def test_each_image_is_tested_in_one_fold(tmp_path, mirrored_pairs):
    api.convert(mirrored_pairs, tmp_path / "out", folds=5)
    folds = [read_dataset(tmp_path / f"out/fold{index}") for index in range(1, 6)]
    tested = [sample.name for fold in folds for sample in fold.select_split("test").samples]
    assert len(tested) == len(set(tested)) == 20
    for fold in folds:
        assert fold.count_by_split()[0] == {"train": 14, "val": 2, "test": 4}
        assert len({(sample.split, sample.name[-5]) for sample in fold.samples}) == 10
