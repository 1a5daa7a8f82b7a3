"""Creating and updating the verifier stage of a run. The caller holds the run's lock."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from codebrim_tools.artifacts import crop_model
from codebrim_tools.artifacts.crop_model import CropModelFile, CropModelMetadata, VerifierOptions
from codebrim_tools.artifacts.model_file import GRAPH_TENSOR, write_model_file
from codebrim_tools.artifacts.run_directory import MIN_BOX_COUNT, RunDirectory, count_scored_boxes
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.modeling.crop_network import create_network
from codebrim_tools.modeling.crop_serialization import export_onnx_graph, export_tensors, remap_verifier_classes
from codebrim_tools.modeling.recipes import Recipe
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import map_class_names
from codebrim_tools.system.logging import logger
from codebrim_tools.training import tuning
from codebrim_tools.training.verifier.examples import CONTEXT, LabelledPatch, generate_examples
from codebrim_tools.training.verifier.settings import ClassSettings, SettingsFit, fit_settings
from codebrim_tools.training.verifier.trainer import fit_verifier


def store_verifier(
    run: RunDirectory, metadata: CropModelMetadata, tensors: dict[str, Array], options: VerifierOptions
) -> None:
    """Write the run's verifier, record its `options`, and delete the metrics that it outdates."""
    (run.path / "metrics.json").unlink(missing_ok=True)
    write_model_file(run.verifier, metadata, tensors)
    record = run.read_record()
    record.applied_verifier_options = options
    if options != VerifierOptions():  # a later --resume must not return to a previous request
        record.verifier_options = options
    run.write_record(record)


def _fit_and_store(
    run: RunDirectory,
    predictor: Predictor,
    metadata: CropModelMetadata,
    tensors: dict[str, Array],
    options: VerifierOptions,
    fixed: dict[int, ClassSettings],
    device: str,
) -> SettingsFit:
    data = run.read_dataset()
    detector_int8 = tuning.tune_run(run, data, device).int8
    max_int8_cost = tuning.INT8_COST - (max(detector_int8.cost or 0, 0) if detector_int8.ranges else 0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = CropModelFile(Path(temporary_directory, "verifier"), metadata)
        write_model_file(file.path, metadata, tensors)
        fit = fit_settings(file, predictor, data, max_int8_cost, options, fixed, device)
    metadata = msgspec.structs.replace(metadata, verifying=fit.settings, detector_digest=read_model(run.weights).digest)
    store_verifier(run, metadata, tensors, options)
    run.base_verifier.unlink(missing_ok=True)
    return fit


def adopt_base_verifier(run: RunDirectory, device: str) -> None:
    """Fit the base model's verifier to the fine-tuned detector. A class that it lacks keeps the detector's score."""
    file, data = CropModelFile.read(run.base_verifier), run.read_dataset()
    base, base_classes = file.metadata.verifying, file.metadata.classes
    assert base
    logger.info("Fitting the base model's verifier to the fine-tuned detector")
    predictor = load_model(run.path, InferenceOptions(verify=False, segment=False, device=device))
    box_counts, fixed = count_scored_boxes(data.select_split("val")), {}
    for index, column in enumerate(map_class_names(data.classes, base_classes, exact=True)):
        if column < 0:
            fixed[index] = ClassSettings(None, 0.0, predictor.detector_thresholds[index])
        elif box_counts[index] < MIN_BOX_COUNT:
            fixed[index] = ClassSettings(base.weights[column], base.tighten[column], base.thresholds[column])
    spec, tensors = remap_verifier_classes(file, data.classes)
    metadata = msgspec.structs.replace(file.metadata, spec=spec, classes=data.classes)
    _fit_and_store(run, predictor, metadata, tensors, VerifierOptions(), fixed, device)


def train_verifier_stage(
    run: RunDirectory, recipe: Recipe, patches: list[LabelledPatch], options: VerifierOptions, device: str
) -> tuple[int, SettingsFit]:
    """Train and store a verifier for `options.minutes`. Returns the number of training crops, and the fit on val."""
    assert options.minutes
    record, data = run.read_record(), run.read_dataset()
    train = data.select_split("train").samples
    net = create_network(recipe, crop_model.OUTPUTS_PER_CLASS * len(data.classes), record.settings.seed).eval()
    graph, net = export_onnx_graph(net), net.move_to_device(device)
    tuning.tune_run(run, data, device)
    predictor = load_model(run.path, InferenceOptions(verify=False, segment=False, device=device))
    logger.info("Training the %s verifier for %g minutes", recipe.backbone, options.minutes)
    detector = predictor.detector
    assert detector
    stream = generate_examples(train, patches, detector, detector.max_image_size, net.spec.side, record.settings.seed)
    crop_count = fit_verifier(net, recipe, stream, options.minutes * 60)

    areas = boxes.compute_area(np.concatenate([sample.annotations.xyxy for sample in train]))
    patch_pixels = CONTEXT * float(np.median(np.sqrt(areas)))
    metadata = CropModelMetadata(spec=net.spec, classes=data.classes, multi_label=True, patch_pixels=patch_pixels)
    retained = record.get_retained_thresholds(data.select_split("val"))
    fixed = {index: ClassSettings(None, 0.0, threshold) for index, threshold in retained.items()}
    tensors = export_tensors(net) | {GRAPH_TENSOR: graph}
    return crop_count, _fit_and_store(run, predictor, metadata, tensors, options, fixed, device)
