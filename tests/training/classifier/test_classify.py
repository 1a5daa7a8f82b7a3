import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import CLASSES, create_texture, read_csv_rows, write_image, write_text
from PIL import Image
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from sklearn import metrics

from codebrim_tools import api
from codebrim_tools.artifacts.classifier_directory import EpochRecord
from codebrim_tools.commands import classify_train
from codebrim_tools.converters.patches import limit_patches, read_patches
from codebrim_tools.imaging.draw import overlay_heatmap
from codebrim_tools.modeling.cam import compute_activation_maps
from codebrim_tools.modeling.crop_network import create_network
from codebrim_tools.modeling.recipes import RECIPES
from codebrim_tools.structures.boxes import compute_intersection, from_cxcywh
from codebrim_tools.training.classifier import epochs, fold
from codebrim_tools.training.classifier.patch_store import load_patches, split_patches
from codebrim_tools.training.classifier.plan import build_recipes
from codebrim_tools.training.classifier.views import PatchViews

FAST_OPTIONS = api.ClassifierOptions(size=64, epochs=6, batch=16)


def make_patch(seed, has_crack, size=64):
    """Gray, with a dark line if `has_crack`."""
    pixels = np.repeat(create_texture((size, size), seed)[..., :1] // 4 + 130, 3, 2)
    if has_crack:
        pixels[:, 10 + seed % 40 : 14 + seed % 40] = 20
    return pixels


@pytest.fixture(scope="module")
def patch_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("patches") / "set é"
    for seed in range(100):
        write_image(
            root / "all" / ("Positive" if seed % 2 else "Negative") / f"{seed}.png", pixels=make_patch(seed, seed % 2)
        )
    return root


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, patch_dataset):
    return api.train_classifier(patch_dataset, tmp_path_factory.mktemp("classifier") / "model", FAST_OPTIONS).path


@pytest.fixture(scope="module")
def scheme_c():
    return create_network(RECIPES["c"], 4, 0).move_to_device("cpu")


def test_train_eval_and_predict(tmp_path, patch_dataset, classifier, run_cli):
    page = (classifier / "report.html").read_text()
    assert all(heading in page for heading in ("Accuracy by epoch", "ROC curve", "Confusion matrix", "RMSE"))
    status, _, errors = run_cli(
        "classify", "eval", patch_dataset, "--model", classifier, "--split", "all", "--json", tmp_path / "s.json"
    )
    scores = json.loads((tmp_path / "s.json").read_text())
    assert (status, scores["patches"], "trained on 70" in errors) == (0, 100, True)
    assert scores["accuracy"] > 0.95
    result = api.evaluate_classifier(patch_dataset, classifier / "classifier.safetensors", split="test")
    assert (len(result.ground_truth), result.warnings) == (20, ())

    write_image(tmp_path / "new/=a.jpg", pixels=make_patch(500, True))
    write_image(tmp_path / "new/b.jpg", pixels=make_patch(501, False))
    write_text(tmp_path / "new/c.jpg", "no image")
    status, printed, errors = run_cli("classify", "predict", classifier, tmp_path / "new", "--csv", tmp_path / "p.csv")
    assert (status, "b.jpg\tNegative" in printed, "c.jpg" in errors) == (1, True, True)
    assert [(row["image"], row["label"]) for row in read_csv_rows(tmp_path, "p.csv")] == [
        ("'=a.jpg", "Positive"),
        ("b.jpg", "Negative"),
    ]


def test_eval_leaves_out_renamed_training_patches(tmp_path, patch_dataset, classifier):
    for path in patch_dataset.glob("all/*/*.png"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.parent.name / f"renamed-{path.name}")
    result = api.evaluate_classifier(tmp_path, classifier)
    assert (result.split, len(result.ground_truth), result.warnings) == ("test", 20, ())
    assert result.as_dict()["excluded"] == {"trained_on": 70, "tuned_on": 10}
    assert len(api.evaluate_classifier(tmp_path, classifier, split="test", limit=12).ground_truth) == 12


@pytest.fixture
def train_without_fitting(monkeypatch):
    """Runs `classify train` without optimizing the network. Returns the record."""
    monkeypatch.setattr(fold, "fit_classifier", lambda *_: [EpochRecord(1, 1.0, 0.5, 1.0, 0.5, 0.0)])
    monkeypatch.setattr(classify_train, "render_classifier_page", lambda *_: "")
    monkeypatch.setattr(classify_train, "write_charts", lambda *_, **__: None)

    def train(data, output_directory, resume=False, **options):
        options = api.ClassifierOptions(size=32, epochs=1, **options)
        return api.train_classifier(data, output_directory, options, resume=resume).records[0]

    return train


def test_test_patches_that_copy_training_patches_are_not_scored(tmp_path, train_without_fitting):
    data = tmp_path / "data"
    for index in range(18):
        write_image(data / ("train", "val", "test")[index % 3] / "AB"[index % 2] / f"{index}.png", (64, 64), seed=index)
    Image.open(data / "train/A/0.png").resize((48, 48)).save(data / "test/A/resized.jpg")
    shutil.copy(data / "val/B/1.png", data / "test/B/copy.png")
    trained_scores = train_without_fitting(data, tmp_path / "model").scores
    for scores in (trained_scores, api.evaluate_classifier(data, tmp_path / "model").as_dict()):
        assert (scores["patches"], scores["excluded"]) == (6, {"trained_on": 1, "tuned_on": 1})


def test_only_split_seed_changes_the_split(tmp_path, patch_dataset, train_without_fitting):
    default, other_seed, other_split = (
        train_without_fitting(patch_dataset, tmp_path / str(index), limit=40, **options).photos
        for index, options in enumerate([{}, {"seed": 3}, {"split_seed": 3}])
    )
    assert default == other_seed != other_split


def test_a_training_stored_without_split_seed_resumes_on_its_split(tmp_path, patch_dataset, train_without_fitting):
    expected = train_without_fitting(patch_dataset, tmp_path, seed=3, split_seed=3, limit=40).photos
    record = json.loads((tmp_path / "training.json").read_text())
    del record["options"]["split_seed"]
    write_text(tmp_path / "training.json", json.dumps(record))
    (tmp_path / "classifier.json").unlink()
    with pytest.raises(api.CodebrimError, match="seed was 3"):
        train_without_fitting(patch_dataset, tmp_path, resume=True, split_seed=0)
    assert train_without_fitting(patch_dataset, tmp_path, resume=True).photos == expected


@pytest.mark.parametrize("trained_on_copies", [False, True])
def test_eval_recognizes_training_images_across_convert(
    tmp_path, synthetic_dataset, train_without_fitting, trained_on_copies
):
    api.convert(synthetic_dataset, tmp_path / "small", max_side=64, split="50/25/25")
    training_data, scored_data = (
        (tmp_path / "small", synthetic_dataset) if trained_on_copies else (synthetic_dataset, tmp_path / "small")
    )
    train_without_fitting(training_data, tmp_path / "model")
    expected, actual = (
        {patch.image.name[-8:] for patch in patches.patches}
        for patches in (
            read_patches(training_data).select_split("test"),
            api.evaluate_classifier(scored_data, tmp_path / "model").data,
        )
    )
    assert actual == expected & {
        patch.image.name[-8:] for patch in read_patches(scored_data).select_split("test").patches
    }


@pytest.mark.parametrize("has_digests", [True, False])
def test_explain_never_deletes_a_users_file(tmp_path, classifier, has_digests):
    image, output_directory = write_image(tmp_path / "a.png", pixels=make_patch(1, True)), tmp_path / "out"
    api.explain(classifier, image, output_directory, label="Positive", methods=["gradcam"])
    if not has_digests:
        record = json.loads((output_directory / "explain.json").read_text())
        del record["files"]
        write_text(output_directory / "explain.json", json.dumps(record))
    user_file = write_text(
        output_directory / "maps" / ("a.png.Positive.gradcam.mask.png" if has_digests else "b.txt"), "x"
    )
    with pytest.raises(api.CodebrimError, match=f"maps: {user_file.name} was edited or added"):
        api.explain(classifier, image, output_directory)
    assert user_file.read_text() == "x"


def test_invalid_arguments_are_refused(tmp_path, patch_dataset, classifier, run_failing_command):
    write_image(tmp_path / "one/Moss/a.jpg")
    assert "two or more" in run_failing_command("classify", "train", tmp_path / "one", "--out", tmp_path / "out")
    assert "in common" in run_failing_command("classify", "eval", tmp_path / "one", "--model", classifier)
    assert "--resume" in run_failing_command("classify", "train", patch_dataset, "--out", classifier)
    assert "--epochs was 6" in run_failing_command(
        "classify", "train", patch_dataset, "--out", classifier, "--resume", "--epochs", 9
    )
    assert "timm" in run_failing_command(
        "classify", "train", patch_dataset, "--out", tmp_path / "out", "--model", "abacus"
    )
    assert "choose among" in run_failing_command(
        "classify", "train", patch_dataset, "--out", tmp_path / "out", "--recipe", "d"
    )
    assert "no finished classifier" in run_failing_command("classify", "predict", tmp_path, patch_dataset)
    assert not (tmp_path / "out").exists()


def test_an_interrupted_training_resumes_to_the_same_model(tmp_path, patch_dataset, monkeypatch):
    options = replace(FAST_OPTIONS, size=32, epochs=3, batch=8, limit=20)
    api.train_classifier(patch_dataset, tmp_path / "expected", options)
    save_checkpoint, saved_epochs = epochs._save_checkpoint, []

    def interrupt_first_save(path, history, **groups):
        save_checkpoint(path, history, **groups)
        saved_epochs.append(len(history))
        if len(saved_epochs) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(epochs, "_MAX_SAVE_FRACTION", 1e9)
    monkeypatch.setattr(epochs, "_save_checkpoint", interrupt_first_save)
    with pytest.raises(KeyboardInterrupt):
        api.train_classifier(patch_dataset, tmp_path / "out", options)
    api.train_classifier(patch_dataset, tmp_path / "out", resume=True)
    assert saved_epochs == [1, 2]
    expected, actual = ((tmp_path / name / "classifier.safetensors").read_bytes() for name in ("expected", "out"))
    assert actual == expected
    assert not (tmp_path / "out/checkpoint.safetensors").exists()


def test_folds_keep_duplicates_together_and_name_unreadable_patches(tmp_path, patch_dataset, run_cli):
    data = shutil.copytree(patch_dataset / "all", tmp_path / "data")
    for seed in range(1, 40, 2):
        Image.open(data / f"Positive/{seed}.png").transpose(0).save(data / f"Positive/z{seed}.jpg", quality=95)
    write_text(data / "Negative/broken.jpg", "no image")
    store = load_patches(read_patches(data), 32, find_duplicates=True)
    names = np.array([patch.name.partition("/")[2].lstrip("z").partition(".")[0] for patch in store.data.patches])
    partitions = split_patches(store, None, 4, 0)
    assert sorted(np.concatenate([partition["test"] for partition in partitions])) == list(range(120))
    assert all(sum(len(set(names[indices])) for indices in partition.values()) == 100 for partition in partitions)
    flags = "--folds", 2, "--epochs", 1, "--size", 32
    status, printed, errors = run_cli("classify", "train", data, "--out", tmp_path / "out", *flags)
    assert (status, "broken.jpg" in errors, "deviation" in printed) == (1, True, True)
    assert "fold-2/report.html" in (tmp_path / "out/report.html").read_text()


def test_codebrims_crop_archive_is_multi_label(tmp_path):
    flags = [["Crack"], ["Spallation", "ExposedBars"], [], ["Background"]]
    entries = {"defects": "", "background": ""}
    with zipfile.ZipFile(tmp_path / "crops.zip", "w") as archive:
        for index in range(48):
            labels, name = flags[index % 4], f"image_{index // 4:07d}_crop_{index % 3:07d}.png"
            kind, split = "background" if index % 4 == 3 else "defects", ("val", "test", "train")[min(index // 8, 2)]
            archive.write(write_image(tmp_path / "p.png", seed=index), f"classification_dataset/{split}/{kind}/{name}")
            tags = "".join(f"<{label}>{int(label in labels)}</{label}>" for label in ("Background", *CLASSES))
            entries[kind] += f'<Defect name="{name}">{tags}</Defect>'
        for kind, content in entries.items():
            archive.writestr(f"classification_dataset/metadata/{kind}.xml", f"<Annotation>{content}</Annotation>")
    data = read_patches(tmp_path / "crops.zip")
    assert (data.build_label_matrix().sum(0).tolist(), len(data.issues["no_class_patch"])) == (
        [12, 12, 12, 0, 12, 0],
        12,
    )
    assert len({patch.origin for patch in data.patches}) == 12
    result = api.train_classifier(tmp_path / "crops.zip", tmp_path / "out", replace(FAST_OPTIONS, epochs=1, size=32))
    assert (result.records[0].scores["patches"], "exact_match" in result.records[0].scores) == (6, True)


def test_crops_of_one_image_stay_in_one_split(synthetic_dataset):
    data = read_patches(synthetic_dataset)
    background = data.classes.index("Background")
    defects = [patch for patch in data.patches if patch.labels != (background,)]
    assert (len(defects), data.multi_label, len(data.patches) > 160) == (160, True, True)
    for patch in data.patches:
        if patch.labels == (background,):
            others = from_cxcywh(np.array([other.window for other in defects if other.origin == patch.origin]))
            assert compute_intersection(from_cxcywh(np.array(patch.window)), others).max() < 0.35 * np.prod(
                patch.window[2:]
            )
    store = load_patches(data, 16)
    (partition,) = split_patches(store, "50/25/25", None, 0)
    assert sum(len({data.patches[row].origin for row in indices}) for indices in partition.values()) == 80
    assert len(limit_patches(data, 40, 0).patches) == pytest.approx(40, abs=1)


def test_the_papers_networks_have_their_sizes(scheme_c):
    def count_trainable(net):
        return sum(parameter.numel() for parameter in net.parameters() if parameter.requires_grad)

    dense = 25089 * 4096 + 4097 * 4096 + 4097 * 4
    assert count_trainable(scheme_c) == dense + 2 * (9 * 512 + 1) * 512
    assert (
        sum(parameter.numel() for parameter in scheme_c.parameters()) == 138_357_544 - 4097 * 996
    )  # torchvision's VGG16
    assert (
        count_trainable(create_network(RECIPES["cnn"], 2, 0))
        == 896 + 18_496 + 73_856 + (26 * 26 * 128 + 1) * 1000 + 2002
    )


@pytest.mark.parametrize(("augment", "count"), [("turns", 1), ("none", 0)])
def test_views_continued_from_cached_views_equal_new_views(scheme_c, augment, count):
    pixels, indices = np.stack([create_texture((64, 64), seed) for seed in range(2)]), np.arange(2)
    cached = PatchViews(scheme_c, pixels, indices, augment, 1, 0)
    scheme_c.frozen, frozen = len(scheme_c.layers), scheme_c.frozen
    continued = PatchViews(scheme_c, pixels, indices, augment, 1, 0, cached)
    fresh = PatchViews(scheme_c, pixels, indices, augment, count, 0)
    a, b = (views.get_features(scheme_c, indices, 0).float() for views in (continued, fresh))
    scheme_c.frozen = frozen
    assert (a - b).abs().max() < 0.02 * b.max()


def test_a_patchs_fixed_views_all_differ():
    net = create_network(replace(RECIPES["cnn"], crop_size=32), 2, 0)  # no frozen layer: features are pixels
    pixels = np.stack([create_texture((32, 32), seed) for seed in range(6)])
    views = PatchViews(net, pixels, np.arange(6), "turns", 8, 0)
    for index in range(6):
        assert len({views.get_features(net, np.array([index]), epoch).numpy().tobytes() for epoch in range(9)}) == 8


def test_one_command_compares_the_schemes(tmp_path, patch_dataset, run_cli, monkeypatch):
    for name in "ab":
        monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], head="pooled", crop_size=32))
    flags = "--recipe", "a,b", "--limit", 10, "--epochs", 1, "--views", 1
    status, printed, errors = run_cli("classify", "train", patch_dataset, "--out", tmp_path / "out", *flags)
    assert status == 0, errors
    lines = {line.split()[0]: line for line in printed.splitlines()}
    head_size, convolution_size = 513 * 2, (9 * 512 + 1) * 512
    assert f"{head_size:,}" in lines["a"] and "94.62" in lines["b"]
    assert f"{head_size + convolution_size:,}" in lines["b"]
    assert len(api.predict(tmp_path / "out/b", patch_dataset / "all/Positive/1.png").labels) == 1


def test_options_override_the_recipes():
    recipes = build_recipes(api.ClassifierOptions("default,a", "resnet34", size=48, batch=6, lr=0.5, views=2))
    assert [(r.backbone, r.crop_size, r.batch_size, r.learning_rate, r.view_count) for r in recipes.values()] == [
        ("resnet34", 48, 6, 0.5, 0),
        ("vgg16.tv_in1k", 224, 6, 0.5, 2),
    ]


@pytest.mark.parametrize("recipe", ["default", "cnn", "c"])
def test_maps_agree_with_pytorch_grad_cam(recipe, scheme_c):
    net = scheme_c if recipe == "c" else create_network(RECIPES[recipe], 4, 0).move_to_device("cpu")
    crops = create_texture((net.spec.side,) * 2)[None]
    _, maps = compute_activation_maps(net, crops, lambda outputs: np.ones_like(outputs, bool), ["gradcam", "gradcam++"])
    label = max(range(4), key=lambda index: maps["gradcam"][index].sum())
    for method, oracle in (("gradcam", GradCAM), ("gradcam++", GradCAMPlusPlus)):
        with oracle(torch.nn.Sequential(net.layers, net.head), [net.layers[-1]]) as cam:
            expected = cam(net.normalize_crops(net.to_tensor(crops)).requires_grad_(), [ClassifierOutputTarget(label)])
        assert np.corrcoef(maps[method][label].ravel(), expected.ravel())[0, 1] > 0.999
    net.zero_grad()


def test_maps_of_a_frozen_saturated_model():
    net = create_network(replace(RECIPES["default"], crop_size=64), 2, 0).move_to_device("cpu").requires_grad_(False)
    net.head[-1].weight[:], net.head[-1].bias[:] = torch.tensor([[1.0], [-1.0]]), 50
    for methods in (["gradcam", "gradcam++"], ["layered"]):
        with torch.no_grad():
            _, maps = compute_activation_maps(
                net, create_texture((64, 64))[None], lambda _: np.ones((1, 2), bool), methods
            )
        assert all(heatmaps[0].max() == 1 and np.isfinite(heatmaps[0]).all() for heatmaps in maps.values())
        assert not any(heatmaps[1].any() for method, heatmaps in maps.items() if method != "layered")


def test_an_overlay_keeps_rust_red_and_shows_heat_as_red():
    pixels, heatmap = np.full((8, 8, 3), (150, 82, 38), np.uint8), np.zeros((8, 8), np.uint8)
    heatmap[4:] = 230
    assert (overlay_heatmap(pixels, heatmap)[0] == pixels[0]).all()
    assert overlay_heatmap(pixels * 0, heatmap)[7, 0].argmax() == 0


def test_a_large_image_gives_one_map_that_can_be_scored_and_tuned(tmp_path, classifier, run_cli, run_failing_command):
    model = shutil.copytree(classifier, tmp_path / "model")
    pixels, mask = np.tile(make_patch(0, False), (4, 6, 1)), np.zeros((256, 384), np.uint8)
    pixels[:, 280:284], mask[:, 274:290] = 20, 255
    write_image(tmp_path / "in/wall.png", pixels=pixels)
    write_image(tmp_path / "in/clean.png", pixels=make_patch(2, False))
    write_image(tmp_path / "masks/wall.png", pixels=mask)
    command = "explain", model, tmp_path / "in", "--out", tmp_path / "in/out", "--masks", tmp_path / "masks"
    assert run_cli(*command)[0] == 0
    result = json.loads((tmp_path / "in/out/explain.json").read_text())
    assert (result["maps"]["clean.png"], list(result["maps"]["wall.png"])) == ({}, ["Positive"])
    for method in ("layered", "gradcam", "gradcam++"):
        predicted = np.asarray(Image.open(tmp_path / f"in/out/maps/wall.png.Positive.{method}.mask.png")) > 0
        assert predicted.shape == mask.shape and predicted[:, 250:314].sum() > 0.9 * predicted.sum() > 0
        assert result["scores"][method]["Positive"]["iou"] == metrics.jaccard_score(mask.ravel() > 0, predicted.ravel())
    assert run_cli(*command, "--tune")[0] == 0
    repeated = api.explain(model, tmp_path / "in", tmp_path / "in/out", masks=tmp_path / "masks")
    assert list(repeated.maps) == ["clean.png", "wall.png"]
    assert repeated.scores["layered"]["Positive"]["iou"] > result["scores"]["layered"]["Positive"]["iou"]
    assert "--masks" in run_failing_command("explain", model, tmp_path / "in", "--out", tmp_path / "other", "--tune")
