"""Exported ONNX files: their metadata, and loading them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from codebrim_tools.artifacts.crop_model import VerifierSettings
from codebrim_tools.artifacts.model_file import METADATA_KEY
from codebrim_tools.artifacts.segmenter_model import SegmenterMetadata
from codebrim_tools.backends.detector_backend import OnnxBackend
from codebrim_tools.backends.onnx_export import open_onnx
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.inference.detector import Detector
from codebrim_tools.inference.predictor import Predictor, attach_segmenter, create_verifier_stage
from codebrim_tools.inference.segmenter import Segmenter
from codebrim_tools.storage.files import compute_digest, compute_file_digest, decode_json, validate_format_version
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.operating_points import OperatingPoints
from codebrim_tools.system.errors import CodebrimError


class ExportedVerifier(msgspec.Struct):
    digest: str  # of its file
    crop_size: int = msgspec.field(name="side")
    settings: VerifierSettings = msgspec.field(name="use")


class ExportedSegmenter(msgspec.Struct):
    digests: dict[str, str]  # of the file of each network; the main file of a segmenter alone is its context network
    metadata: SegmenterMetadata
    reference_embeddings: list[list[float]] | None


class ExportedMetadata(msgspec.Struct, kw_only=True):
    format: int = 1  # 2 with a segmenter
    cfg: str  # empty if the model has no detector
    classes: tuple[str, ...]
    not_inspected: tuple[str, ...]
    thresholds: list[float]
    points: OperatingPoints | None
    corrections: tuple[str, ...]
    trained_size: int | None = msgspec.field(name="trained_side")
    verifier: ExportedVerifier | None
    segmenter: ExportedSegmenter | None = None


def get_network_path(path: Path, network: str) -> Path:
    """The file beside `path` that holds `network`: `verifier`, `context` or `detail`."""
    return path.with_suffix(f".{network}.onnx")


def _open_network(path: Path, network: str, digest: str) -> Callable[[Array], list[Array]]:
    network_path = get_network_path(path, network)
    if not network_path.exists() or compute_file_digest(network_path) != digest:
        flag = "--no-verify" if network == "verifier" else "--no-segment"
        raise CodebrimError(f"{network_path}: missing, or of another export; restore it, or give {flag}")
    return open_onnx(network_path)[0]


def _run_singly(run_network: Callable[[Array], list[Array]], images: Array) -> list[Array]:
    return [np.concatenate(outputs) for outputs in zip(*map(run_network, images[:, None]), strict=True)]


def load_exported(path: Path, verify: bool, segment: bool = True) -> Predictor:
    """The same pipeline as for the run, with every network in ONNX Runtime."""
    run_main, properties = open_onnx(path)
    try:
        metadata = decode_json(properties[METADATA_KEY], ExportedMetadata)
    except (KeyError, msgspec.DecodeError) as error:
        raise CodebrimError(f"{path}: was not written by `codebrim export`; give the detector's file") from error
    validate_format_version(path, metadata.format, 2)
    predictor = _build_detector_stages(path, run_main, metadata, verify) if metadata.cfg else None
    if predictor and not (segment and metadata.segmenter):
        return predictor
    exported = metadata.segmenter
    assert exported
    networks = {"context": run_main} | {
        name: _open_network(path, name, digest) for name, digest in exported.digests.items()
    }
    backends = {name: partial(_run_singly, run_network) for name, run_network in networks.items()}
    references = np.array(exported.reference_embeddings) if exported.reference_embeddings else None
    segmenter = Segmenter(exported.metadata, backends["context"], backends.get("detail"), references)
    return attach_segmenter(predictor, segmenter, compute_file_digest(path))


def _build_detector_stages(
    path: Path, run_detector: Callable[[Array], list[Array]], metadata: ExportedMetadata, verify: bool
) -> Predictor:
    graph = build_graph(parse_cfg(metadata.cfg, str(path)))
    uninspected_classes = tuple(map(metadata.classes.index, metadata.not_inspected))
    stage, points = None, metadata.points
    if verify and (verifier := metadata.verifier):
        run_verifier, points = _open_network(path, "verifier", verifier.digest), verifier.settings.points
        stage = create_verifier_stage(lambda crops: run_verifier(crops)[0], verifier.crop_size, verifier.settings)
    return Predictor(
        metadata.classes,
        Detector(graph, OnnxBackend(partial(_run_singly, run_detector)), uninspected_classes=uninspected_classes),
        metadata.thresholds,
        metadata.not_inspected,
        stage,
        metadata.corrections,
        metadata.trained_size,
        operating_points=points,
        identity=compute_digest(f"{compute_file_digest(path)} {bool(stage)}".encode()),
    )
