"""Loading a model as a `Predictor`: in OpenVINO on a CPU, or in PyTorch on a GPU."""

from dataclasses import replace
from pathlib import Path

from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.artifacts.model_file import make_damaged_model_error
from codebrim_tools.artifacts.run_directory import RunDirectory, RunRecord, find_run
from codebrim_tools.artifacts.segmenter_model import SegmenterFile, resolve_model_path
from codebrim_tools.artifacts.tuning import ActivationRanges, Tuning
from codebrim_tools.backends.batching import DynamicBatcher
from codebrim_tools.backends.detector_backend import DetectorBackend, OnnxBackend
from codebrim_tools.backends.onnx_models import build_detector_onnx, build_verifier_onnx
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.darknet_cfg.model import DarknetModel, read_model
from codebrim_tools.eval.operating import select_thresholds, validate_threshold_options
from codebrim_tools.eval.scores import DEFAULT_THRESHOLD
from codebrim_tools.imaging.enhance import CORRECTIONS
from codebrim_tools.inference.detector import Detector
from codebrim_tools.inference.fusion import CropBackend
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor, attach_segmenter, create_verifier_stage
from codebrim_tools.inference.segmenter_loading import load_segmenter
from codebrim_tools.storage.files import PathLike, compute_digest, compute_file_digest, read_record
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.hardware import may_have_gpu
from codebrim_tools.system.logging import logger

_MIN_TILE_SIZE = 64
_GPU_CROP_BATCH_SIZE = 64


def select_inference_device(name: str | None) -> str:
    """torch is imported only if a GPU is named, or may be there."""
    if name == "cpu" or (name in (None, "auto") and not may_have_gpu()):
        return "cpu"
    from codebrim_tools.backends.device import select_device

    return select_device(name)


def create_detector_backend(
    model: DarknetModel, device: str, ranges: ActivationRanges | None = None, exact: bool = False
) -> DetectorBackend:
    if device != "cpu":
        from codebrim_tools.backends.torch_backend import TorchBackend

        return TorchBackend(model.graph, model.weights, device, half=not exact, float_input=exact)
    identity = ("decoded", model.digest, ranges, exact)
    compiled = OpenVinoModel.compile_cached(identity, lambda: build_detector_onnx(model, ranges, exact, decode=True))
    return OnnxBackend(lambda images: compiled.run_in_chunks(images, 1))  # a CPU gains nothing from larger batches


def create_verifier_backend(file: CropModelFile, device: str, ranges: ActivationRanges | None) -> CropBackend:
    if device != "cpu":
        from codebrim_tools.modeling.crop_serialization import load_network

        network = load_network(file, device)
        batcher = DynamicBatcher(lambda crops: [network.predict_crops(crops)], _GPU_CROP_BATCH_SIZE)
        return lambda crops: batcher(crops)[0]
    return OpenVinoModel.compile_cached((file.digest, ranges), lambda: build_verifier_onnx(file, ranges)).predict_crops


def read_tuning(run: RunDirectory, model: DarknetModel) -> Tuning | None:
    """None if the run has not been tuned, or its model has been replaced since."""
    tuning = read_record(run.tuning, Tuning) if run.tuning.exists() else None
    return tuning if tuning and tuning.model == model.digest else None


def read_verifier(run: RunDirectory, model: DarknetModel) -> CropModelFile:
    """The verifier of `run`, which must have been fitted to the detector `model`."""
    file = CropModelFile.read(run.verifier)
    if not file.metadata.verifying or len(file.metadata.verifying.weights) != len(model.classes):
        raise make_damaged_model_error(file.path, ValueError("it is not this run's verifier"))
    detector_digest = file.metadata.detector_digest
    if not detector_digest and run.tuning.exists():  # tuning.json is written before the verifier, for the same detector
        detector_digest = read_record(run.tuning, Tuning).model
    if detector_digest not in (None, model.digest):
        raise CodebrimError(
            f"{file.path}: was fitted to a different detector than {run.weights}; restore that file, "
            f"train the verifier again with `codebrim verifier`, or give --no-verify"
        )
    return file


def read_model_files(path: Path, options: InferenceOptions) -> DarknetModel:
    cfg, names = options.cfg, options.names
    if not cfg and (run := find_run(path)):
        cfg, names = run.path / "model.cfg", names or run.path / "model.names"
    weights = RunDirectory(path).weights if path.is_dir() else path
    return read_model(weights, Path(cfg) if cfg else None, Path(names) if names else None)


def _get_checkpoint_thresholds(run: RunDirectory, record: RunRecord) -> list[float]:
    """The thresholds of the checkpoint that model.weights holds; the default ones for a file from elsewhere."""
    if not record.best.weights_digest:
        return record.best.thresholds
    weights_digest = compute_file_digest(run.weights)
    for checkpoint in record.history:
        if checkpoint.weights_digest == weights_digest:
            return checkpoint.thresholds
    logger.warning("%s is damaged or was replaced: it matches no checkpoint in run.json", run.weights)
    return [DEFAULT_THRESHOLD] * len(record.classes)


def _load_darknet_model(path: Path, options: InferenceOptions, as_darknet: bool) -> Predictor:
    device = select_inference_device(options.device)
    run = RunDirectory(path) if path.is_dir() else None
    record = run.read_record() if run else None
    if record and not record.history:
        raise CodebrimError(f"{path}: has no checkpoint yet; wait for one, or continue with `codebrim train --resume`")
    if record and record.state != "finished":
        logger.warning("%s has not finished training; using its best checkpoint so far", path)
    model = read_model_files(path, options)
    tuning = read_tuning(run, model) if run and not as_darknet else None
    int8 = options.int8 and device == "cpu"
    ranges = tuning.int8.ranges if tuning and int8 else None
    source_run = find_run(path)
    source_record = record or (source_run.read_record() if source_run else None)
    uninspected = source_record.get_not_inspected_indices() if source_record else ()
    backend = create_detector_backend(model, device, ranges, as_darknet)
    predictor = Predictor(
        model.classes,
        Detector(model.graph, backend, as_darknet, () if as_darknet else uninspected),
        [DEFAULT_THRESHOLD] * len(model.classes),
        tuple(model.classes[index] for index in uninspected),
        int8=bool(ranges),
        run=run,
    )
    identity = [model.digest, ranges, device.partition(":")[0]]
    if run and record:
        predictor = replace(
            predictor,
            detector_thresholds=tuning.thresholds if tuning else _get_checkpoint_thresholds(run, record),
            corrections=tuple(name for name, trial in tuning.corrections.items() if trial.used) if tuning else (),
            operating_points=tuning.points if tuning else None,
            trained_size=None if as_darknet else run.read_trained_size(),
        )
    if run and not as_darknet and options.verify and run.verifier.exists():
        file = read_verifier(run, model)
        settings = file.metadata.verifying
        assert settings
        ranges = settings.int8.ranges if int8 else None
        predict_crops = create_verifier_backend(file, device, ranges)
        stage = create_verifier_stage(predict_crops, file.metadata.spec.side, settings, file)
        is_int8 = predictor.int8 or bool(ranges)
        predictor = replace(predictor, verifier_stage=stage, operating_points=settings.points, int8=is_int8)
        identity += [file.digest, ranges]
    return replace(predictor, identity=compute_digest(repr(identity).encode()))


def _load_directory(path: Path, options: InferenceOptions, as_darknet: bool) -> Predictor:
    """Load a run or weights file with any segmenter that it has, or a directory that holds only a segmenter."""
    file = SegmenterFile.find(path)
    if file and not file.metadata.detector_digest:
        if as_darknet or not options.segment or options.tile is not None or options.cfg:
            raise CodebrimError(
                f"{path.name}: is a segmenter without a detector, and sees every image at full resolution; "
                "leave out --tile, --no-segment, --cfg and --protocol darknet"
            )
        predictor = None
    else:
        predictor = _load_darknet_model(path, options, as_darknet)
        if not file or as_darknet or not options.segment:
            return predictor
        if file.metadata.detector_digest != read_model_files(path, options).digest:
            raise CodebrimError(f"{file.path}: belongs to other weights; restore model.weights, or give --no-segment")
    device = select_inference_device(options.device)
    identity = f"{file.digest} {device.partition(':')[0]} {options.int8}"
    return attach_segmenter(predictor, load_segmenter(file, device, options.int8), identity)


def load_model(model: PathLike, options: InferenceOptions | None = None, as_darknet: bool = False) -> Predictor:
    """`model` is `starter`, a run directory, a .weights file with its .cfg and .names beside it, or an .onnx file."""
    path, options = resolve_model_path(model), options or InferenceOptions()
    threshold, precision, recall = options.threshold, options.precision, options.recall
    validate_threshold_options(threshold, precision, recall)
    if options.tile and options.tile < _MIN_TILE_SIZE:
        raise CodebrimError(f"--tile {options.tile}: give a size in pixels, {_MIN_TILE_SIZE} or more, or 0 for none")
    if as_darknet and (options.tile or options.enhance or path.suffix == ".onnx"):
        raise CodebrimError("--protocol darknet does only what darknet does: no tiles, enhancement or ONNX")
    if path.suffix == ".onnx":
        from codebrim_tools.inference.exported_model import load_exported

        predictor = load_exported(path, options.verify, options.segment)
    else:
        predictor = _load_directory(path, options, as_darknet)
    predictor, thresholds = replace(predictor, tile=options.tile), predictor.thresholds
    if options.enhance is not None:
        predictor = replace(predictor, corrections=tuple(CORRECTIONS) * options.enhance)
    if predictor.operating_points:
        thresholds = select_thresholds(predictor.operating_points, thresholds, predictor.classes, precision, recall)
    elif precision or recall:
        raise CodebrimError(f"{path}: has no val figures to pick thresholds from; give a finished run, or --threshold")
    if threshold is not None:
        predictor = replace(predictor, detector_thresholds=(thresholds := [threshold] * len(thresholds)))
    if predictor.segmenter:
        return replace(predictor, segmenter_thresholds=thresholds)
    if predictor.verifier_stage:
        return replace(predictor, verifier_stage=replace(predictor.verifier_stage, thresholds=thresholds))
    return replace(predictor, detector_thresholds=thresholds)
