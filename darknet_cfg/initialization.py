"""The weights that training starts from. Both engines get the same ones."""

import itertools
import math
from functools import partial
from pathlib import Path

import numpy as np

from codebrim_tools.darknet_cfg.architectures import ARCHITECTURES, generate_cfg
from codebrim_tools.darknet_cfg.graph import Graph, build_graph
from codebrim_tools.darknet_cfg.model import DarknetModel
from codebrim_tools.darknet_cfg.weights import ConvWeights, Weights, compute_file_size, read_weights
from codebrim_tools.storage.download import download_file, fetch_hub_weights
from codebrim_tools.system.errors import CodebrimError

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def create_random_weights(graph: Graph, seed: int) -> Weights:
    """Random weights, with head biases set to a low object prior."""
    rng = np.random.default_rng(seed)
    weights: Weights = {}
    for index, conv in graph.convs.items():
        channel_count = conv.shape[0]
        bound = math.sqrt(1 / math.prod(conv.kernel_shape[1:]))
        kernel = (rng.random(conv.kernel_shape, np.float32) * 2 - 1) * bound
        norm = np.repeat(np.array([[1], [0], [1]], np.float32), channel_count, 1) if conv.batch_norm else None
        weights[index] = ConvWeights(np.zeros(channel_count, np.float32), norm, kernel)
    for head in graph.heads:
        conv_weights = weights[head.inputs[0]]
        conv_weights.kernel *= 0.1
        bias = conv_weights.bias.reshape(len(head.anchors), -1)
        bias[:, 4] = -math.log(max(head.shape[1] * head.shape[2] * len(head.anchors) / 4, 20))
        bias[:, 5:] = -math.log(max(head.classes - 1, 1))
    return weights


def fetch_published_weights(name: str, graph: Graph) -> Weights:
    """The first layers of a named network, downloaded on first use."""
    source = ARCHITECTURES[name].pretrained_source
    if not source.startswith("http"):
        return convert_resnet_weights(fetch_hub_weights(source), graph)
    read_partial = partial(read_weights, graph=graph, partial=True)
    return read_partial(download_file(source, read_partial))


def convert_resnet_weights(path: Path, graph: Graph) -> Weights:
    """A timm ResNet-18 or ResNet-34 as darknet layers, with ImageNet's normalisation folded into the first of them."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    pairs = [("conv1", "bn1")]
    weights: Weights = {}
    try:
        tensors = load_file(path)
        for stage, position in itertools.product(range(1, 5), range(6)):
            block = f"layer{stage}.{position}"
            if position < 2 or f"{block}.conv1.weight" in tensors:
                pairs += [(f"{block}.conv1", f"{block}.bn1"), (f"{block}.conv2", f"{block}.bn2")]
            if stage > 1 and not position:
                pairs.append((f"{block}.downsample.0", f"{block}.downsample.1"))
        for (index, layer), (conv, norm) in zip(graph.convs.items(), pairs, strict=False):
            statistics = np.stack([tensors[f"{norm}.{key}"] for key in ("weight", "running_mean", "running_var")])
            weights[index] = ConvWeights(tensors[f"{norm}.bias"], statistics, tensors[f"{conv}.weight"])
            if weights[index].kernel.shape != layer.kernel_shape:
                raise KeyError(conv)
    except (KeyError, SafetensorError) as error:
        raise CodebrimError(f"{path}: not ResNet weights that fit this --model ({error})") from error
    first = weights[0]
    assert first.norm is not None
    first.kernel = first.kernel / IMAGENET_STD[:, None, None]
    first.norm[1] += (first.kernel * IMAGENET_MEAN[:, None, None]).sum((1, 2, 3))
    return weights


def read_partial_weights(path: Path, graph: Graph, name: str) -> Weights:
    """A bare file: all of `graph`, its first layers, or the named network with another class count (without heads)."""
    if path.suffix == ".safetensors" and path.is_file():
        return convert_resnet_weights(path, graph)
    if name in ARCHITECTURES and path.is_file():
        per_class = sum(4 * len(head.anchors) * (graph.convs[head.inputs[0]].in_channels + 1) for head in graph.heads)
        extra_class_count, remainder = divmod(path.stat().st_size - compute_file_size(graph), per_class)
        if extra_class_count and not remainder and graph.classes + extra_class_count > 0:
            sections = generate_cfg(name, graph.classes + extra_class_count, graph.size[0])
            weights = read_weights(path, build_graph(sections))
            heads = {head.inputs[0] for head in graph.heads}
            return {index: conv_weights for index, conv_weights in weights.items() if index not in heads}
    return read_weights(path, graph, partial=True)


def transfer_weights(base: DarknetModel, graph: Graph, classes: tuple[str, ...], initial: Weights) -> Weights:
    """The weights of `base` for `classes`. A class of the same name keeps its outputs; others come from `initial`."""
    weights = dict(base.weights)
    common_classes = [(new, base.classes.index(name)) for new, name in enumerate(classes) if name in base.classes]
    new_rows = np.array([*range(5), *(5 + new for new, _ in common_classes)])
    old_rows = np.array([*range(5), *(5 + old for _, old in common_classes)])
    for head in graph.heads:
        index, anchors = head.inputs[0], np.arange(len(head.anchors))[:, None]
        target = (anchors * (5 + len(classes)) + new_rows).ravel()
        source = (anchors * (5 + len(base.classes)) + old_rows).ravel()
        weights[index] = initial[index]
        weights[index].bias[target] = base.weights[index].bias[source]
        weights[index].kernel[target] = base.weights[index].kernel[source]
    return weights
