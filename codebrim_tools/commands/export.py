"""`export`: a model as ONNX files that hold all that is needed to use them."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from codebrim_tools.artifacts.model_file import METADATA_KEY
from codebrim_tools.artifacts.segmenter_model import SegmenterFile, resolve_model_path
from codebrim_tools.artifacts.tuning import Int8Calibration
from codebrim_tools.backends.onnx_export import add_preprocessing_and_decoding, serialize_with_metadata
from codebrim_tools.backends.onnx_models import build_detector_onnx, build_segmenter_onnx, build_verifier_onnx
from codebrim_tools.darknet_cfg.text import format_cfg
from codebrim_tools.inference.exported_model import (
    ExportedMetadata,
    ExportedSegmenter,
    ExportedVerifier,
    get_network_path,
)
from codebrim_tools.inference.loading import load_model, read_model_files
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.storage.files import PathLike, compute_digest, write_file
from codebrim_tools.system.errors import CodebrimError

if TYPE_CHECKING:
    from onnx import ModelProto


def export(
    model: PathLike, out: PathLike, *, verify: bool = True, cfg: PathLike | None = None, names: PathLike | None = None
) -> list[Path]:
    """Write the model's first network to `out`, and its others beside it, all in float32. Returns the files."""
    output_path, options = Path(out), InferenceOptions(verify=verify, cfg=cfg, names=names, int8=False, device="cpu")
    model_path = resolve_model_path(model)
    if output_path.suffix != ".onnx" or model_path.suffix == ".onnx":
        raise CodebrimError(f"--out {out}: give a run or a .weights file, and an output whose name ends in .onnx")
    predictor, paths = load_model(model, options), [output_path]
    stage, segmenter, has_detector = predictor.verifier_stage, predictor.segmenter, bool(predictor.detector)
    properties = {"names": msgspec.json.encode(predictor.classes).decode()}

    def write_network(name: str, graph: "ModelProto") -> str:
        paths.append(get_network_path(output_path, name))
        write_file(paths[-1], content := serialize_with_metadata(graph, properties))
        return compute_digest(content)

    verifier = exported_segmenter = None
    if stage and stage.file and (settings := stage.file.metadata.verifying):
        digest = write_network("verifier", build_verifier_onnx(stage.file))
        verifier = ExportedVerifier(
            digest, stage.verifier.crop_size, msgspec.structs.replace(settings, int8=Int8Calibration())
        )
    if segmenter and (file := SegmenterFile.find(model_path)):
        graphs = {name: build_segmenter_onnx(file, name) for name in file.metadata.network_names}
        main_graph = None if has_detector else graphs.pop("context")
        digests = {name: write_network(name, graph) for name, graph in graphs.items()}
        references = None if segmenter.reference_embeddings is None else segmenter.reference_embeddings.tolist()
        exported_segmenter = ExportedSegmenter(digests, file.metadata, references)
    cfg_text = ""
    if has_detector:
        predictor = load_model(model, replace(options, verify=False, segment=False))
        darknet_model = read_model_files(model_path, options)
        main_graph = add_preprocessing_and_decoding(build_detector_onnx(darknet_model), darknet_model.graph)
        cfg_text = format_cfg(darknet_model.sections)
    metadata = ExportedMetadata(
        format=2 if segmenter else 1,
        cfg=cfg_text,
        classes=predictor.classes,
        not_inspected=predictor.not_inspected,
        thresholds=predictor.thresholds,
        points=predictor.operating_points,
        corrections=predictor.corrections,
        trained_size=predictor.trained_size,
        verifier=verifier,
        segmenter=exported_segmenter,
    )
    properties["thresholds"] = msgspec.json.encode(predictor.thresholds).decode()
    properties[METADATA_KEY] = msgspec.json.encode(metadata).decode()
    assert main_graph
    write_file(output_path, serialize_with_metadata(main_graph, properties))
    return paths
