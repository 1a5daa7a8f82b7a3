"""Crop networks to and from their files."""

import contextlib
import io
import logging
import warnings
from typing import Any, cast

import msgspec
import numpy as np
import timm
import torch

from codebrim_tools.artifacts.crop_model import OUTPUTS_PER_CLASS, CropModelFile, CropSpec, split_outputs
from codebrim_tools.artifacts.model_file import GRAPH_TENSOR, make_damaged_model_error
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.recipes import SMALL_CNN
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError


def export_tensors(network: torch.nn.Module) -> dict[str, Array]:
    return {name: tensor.contiguous().numpy(force=True) for name, tensor in network.state_dict().items()}


def trace_onnx_graph(network: torch.nn.Module, example: torch.Tensor, **options: Any) -> Array:
    """The bytes of an ONNX model, less the weights that `export_tensors` returns."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(network, (example,), opset_version=18, dynamo=True, optimize=False, **options)
    assert program
    model, state_dict = program.model_proto, network.state_dict()
    for constant in model.graph.initializer:
        if constant.name in state_dict:
            constant.ClearField("raw_data")
    for element in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del element.metadata_props[:]  # stack traces, with this machine's paths
    return np.frombuffer(model.SerializeToString(), np.uint8)


def export_onnx_graph(network: CropNet) -> Array:
    """The graph from `crops` to `outputs`."""
    example = torch.zeros((2, network.spec.side, network.spec.side, 3), dtype=torch.uint8, device=network.device)
    shapes = ({0: torch.export.Dim("count")},)
    try:
        return trace_onnx_graph(
            network, example, input_names=["crops"], output_names=["outputs"], dynamic_shapes=shapes
        )
    except torch.onnx.OnnxExporterError as error:
        raise CodebrimError(f"model `{network.spec.backbone}`: cannot be written as ONNX; try vgg16") from error


def load_network(file: CropModelFile, device: str) -> CropNet:
    spec = file.metadata.spec
    try:
        if spec.backbone != SMALL_CNN and not timm.is_model(spec.backbone):  # timm would treat it as a URL
            raise KeyError(spec.backbone)
        with torch.device("meta") if spec.backbone.startswith(("vgg", SMALL_CNN)) else contextlib.nullcontext():
            network = CropNet(spec)  # random initialization of those two would take seconds
        tensors = {name: torch.from_numpy(array) for name, array in file.read_tensors().items() if name != GRAPH_TENSOR}
        network.load_state_dict(tensors, assign=True)
    except (KeyError, ValueError, RuntimeError) as error:
        raise make_damaged_model_error(file.path, error) from error
    return network.move_to_device(device)


def remap_verifier_classes(file: CropModelFile, classes: tuple[str, ...]) -> tuple[CropSpec, dict[str, Array]]:
    """The spec and tensors of the verifier `file` with outputs for `classes`. Those of a new class are 0."""
    source_classes = file.metadata.classes
    if classes == source_classes:
        return file.metadata.spec, file.read_tensors()
    network = load_network(file, "cpu")
    output_count = OUTPUTS_PER_CLASS * len(classes)
    source_rows = split_outputs(np.arange(network.spec.outputs)[None])
    target_rows = split_outputs(np.arange(output_count)[None])
    last_layer = cast(torch.nn.Linear, network.head[-1])
    for name, parameter in list(last_layer.named_parameters()):
        remapped = parameter.new_zeros((output_count, *parameter.shape[1:]))
        for class_name in set(classes) & set(source_classes):
            for source, target in zip(source_rows, target_rows, strict=True):
                rows = source[0, source_classes.index(class_name)].tolist()
                remapped[target[0, classes.index(class_name)].tolist()] = parameter.detach()[rows]
        setattr(last_layer, name, torch.nn.Parameter(remapped))
    network.spec = msgspec.structs.replace(network.spec, outputs=output_count)
    tensors = export_tensors(network)
    return network.spec, tensors | {GRAPH_TENSOR: export_onnx_graph(network.to(memory_format=torch.contiguous_format))}
