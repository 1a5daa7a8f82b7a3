"""Fine-tuning keeps the base model's classes, data digests and verifier."""

import shutil

import msgspec
import numpy as np
import pytest
import torch
from builders import CLASSES, SMALL_CFG, format_annotation_xml, write_text
from training_data import write_crack_dataset

from codebrim_tools import api
from codebrim_tools.artifacts.crop_model import CropModelFile, split_outputs
from codebrim_tools.artifacts.model_file import write_model_file
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.backends.onnx_models import build_verifier_onnx
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.modeling.crop_serialization import load_network, remap_verifier_classes
from codebrim_tools.modeling.losses import DetectionLoss
from codebrim_tools.training import tuning

pytestmark = pytest.mark.usefixtures("skip_correction_trials")

RETAINED_CLASSES = ("Spallation", "ExposedBars", "CorrosionStain")


def fine_tune(data, output_directory, base, iterations=1, lr=1e-6, **keywords):
    options = api.TrainOptions(weights=str(base), iterations=iterations, lr=lr, device="cpu")
    return api.train(data, output_directory, options, **keywords).record


@pytest.mark.parametrize("has_base_data", [True, False])
def test_classes_that_the_data_lacks_are_still_detected(tmp_path, synthetic_dataset, trained_run, has_base_data):
    ignored = shutil.ignore_patterns(*([] if has_base_data else ["data", "photos.json"]))
    base = shutil.copytree(trained_run, tmp_path / "base", ignore=ignored)
    record = fine_tune(write_crack_dataset(tmp_path / "cracks"), tmp_path / "run", base, iterations=70, lr=0.001)
    assert record.not_inspected == ["Efflorescence"]
    result = api.evaluate(synthetic_dataset, model=tmp_path / "run")
    assert all(result.classes[name].recall > 0.7 for name in RETAINED_CLASSES)
    run = RunDirectory(tmp_path / "run")
    assert run.read_digests("train") > RunDirectory(trained_run).read_digests("train")
    assert any(image.is_replayed for image in run.read_images()) == has_base_data


def test_unannotated_classes_get_pseudo_labels_and_the_run_resumes_without_its_base(tmp_path, trained_run):
    data = write_crack_dataset(tmp_path / "cracks", has_unlabelled_spallation=True)
    base, run = shutil.copytree(trained_run, tmp_path / "base"), RunDirectory(tmp_path / "run")
    assert read_dataset(data).classes == ("Crack",)
    assert fine_tune(data, run.path, base).classes == list(CLASSES)
    images = run.read_images()
    training_images = [image for image in images if image.split == "train" and not image.is_replayed]
    assert np.mean([[CLASSES.index("Spallation")] in image.labels for image in training_images]) > 0.7
    shutil.rmtree(base)
    api.train(data, run.path, resume=True)
    assert run.read_images() == images


def test_an_unannotated_class_gets_no_gradient():
    graph = build_graph(parse_cfg(SMALL_CFG, "small.cfg"))
    head = torch.zeros((1, *graph.convs[graph.heads[0].inputs[0]].shape), requires_grad=True)
    targets = [(torch.tensor([[30.0, 30, 20, 20]]), torch.eye(5)[:1])]
    DetectionLoss(graph, (True, False, True, True, False))([head], graph.size, targets).backward()
    assert (head.grad[0, 5:].abs().sum((1, 2)) > 0).tolist() == [True, False, True, True, False]


def test_a_class_with_one_training_box_stays_not_inspected(tmp_path, synthetic_dataset, trained_run):
    data = shutil.copytree(synthetic_dataset, tmp_path / "data")
    write_text(data / "annotations/p002.xml", format_annotation_xml([((5, 5, 40, 40), ["Efflorescence"])], (128, 96)))
    assert fine_tune(data, tmp_path / "run", trained_run).not_inspected == ["Efflorescence"]
    for model in ("run", "run/model.weights", "run/last.weights"):
        assert "Efflorescence" not in api.load(tmp_path / model).thresholds


@pytest.mark.parametrize("is_in_run", [True, False])
def test_last_weights_map_classes_by_name(tmp_path, synthetic_dataset, trained_run, small_cfg, is_in_run):
    classes, weights = CLASSES[::-1], trained_run / "last.weights"
    if not is_in_run:
        weights = shutil.copy(weights, tmp_path / "bare.weights")
        shutil.copy(trained_run / "model.names", tmp_path / "bare.names")
    options = api.TrainOptions(model=str(small_cfg), weights=str(weights), iterations=1, lr=1e-9)
    api.train(synthetic_dataset, tmp_path / "run", options, read=api.ReadOptions(classes=",".join(classes)))
    base = read_model(trained_run / "last.weights", trained_run / "model.cfg", trained_run / "model.names")
    head_index = base.graph.heads[0].inputs[0]
    class_biases = read_model(tmp_path / "run/model.weights").weights[head_index].bias[5:]
    assert class_biases == pytest.approx(base.weights[head_index].bias[5:][::-1], abs=1e-5)


def test_the_verifier_is_kept(tmp_path, verified_run):
    fine_tune(write_crack_dataset(tmp_path / "cracks"), tmp_path / "run", verified_run)
    base, kept = (CropModelFile.read(RunDirectory(path).verifier) for path in (verified_run, tmp_path / "run"))
    kept_tensors = kept.read_tensors()
    assert all(np.array_equal(tensor, kept_tensors[name]) for name, tensor in base.read_tensors().items())
    assert kept.metadata.detector_digest == read_model(tmp_path / "run/model.weights").digest
    assert api.load(tmp_path / "run")._predictor.verifier_stage
    assert not RunDirectory(tmp_path / "run").base_verifier.exists()


def test_verifier_outputs_follow_class_names(tmp_path, verified_run):
    base = CropModelFile.read(RunDirectory(verified_run).verifier)
    classes = ("Moss", "Spallation", "Crack")
    spec, tensors = remap_verifier_classes(base, classes)
    write_model_file(tmp_path / "remapped", msgspec.structs.replace(base.metadata, spec=spec, classes=classes), tensors)
    crops = np.random.default_rng(0).integers(0, 255, (2, spec.side, spec.side, 3), np.uint8)
    expected = split_outputs(load_network(base, "cpu")(torch.from_numpy(crops)).detach().numpy())
    actual = split_outputs(
        OpenVinoModel.compile(build_verifier_onnx(CropModelFile.read(tmp_path / "remapped"))).predict_crops(crops)
    )
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert actual_output[:, 1:] == pytest.approx(expected_output[:, [1, 0]], abs=0.1)
        assert not actual_output[:, 0].any()


@pytest.mark.parametrize("has_detector_digest", [True, False])
def test_a_verifier_is_refused_beside_other_weights(tmp_path, verified_run, has_detector_digest):
    run = RunDirectory(shutil.copytree(verified_run, tmp_path / "run"))
    if not has_detector_digest:
        file = CropModelFile.read(run.verifier)
        write_model_file(file.path, msgspec.structs.replace(file.metadata, detector_digest=None), file.read_tensors())
    run.weights.write_bytes(run.weights.read_bytes()[:-4] + np.float32(0.5).tobytes())
    with pytest.raises(api.CodebrimError, match="different detector"):
        api.load(run.path)
    assert api.load(run.path, verify=False).classes == CLASSES
    tuning.tune_run(run, run.read_dataset())
    with pytest.raises(api.CodebrimError, match="different detector"):
        api.load(run.path)
