"""The segmenter's networks in PyTorch, for a GPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from codebrim_tools.artifacts.segmenter_model import SegmenterFile
from codebrim_tools.modeling.segmenter_serialization import load_networks
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.hardware import report_out_of_memory


@torch.inference_mode()
def _run_network(network: nn.Module, device: str, images: Array) -> list[Array]:
    with report_out_of_memory(device, "free some of its memory, or pass --device cpu"):
        outputs = network(torch.tensor(images, device=device))
    return [output.cpu().numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def create_torch_backends(file: SegmenterFile, device: str) -> dict[str, Callable[[Array], list[Array]]]:
    return {name: partial(_run_network, net.eval().to(device), device) for name, net in load_networks(file).items()}
