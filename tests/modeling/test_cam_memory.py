import gc

import numpy as np
import torch
from builders import create_texture

from codebrim_tools.modeling.cam import compute_activation_maps
from codebrim_tools.modeling.crop_network import create_network
from codebrim_tools.modeling.recipes import RECIPES


def count_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


def test_repeated_maps_keep_no_tensor_alive():
    network = create_network(RECIPES["cnn"], 2, 0).move_to_device("cpu")
    crops, counts = create_texture((network.spec.side,) * 2)[None], []
    for call_count in (1, 5):
        for _ in range(call_count):
            compute_activation_maps(network, crops, lambda outputs: np.ones_like(outputs, bool), ["gradcam"])
        counts.append(count_tensors())
    assert counts[0] == counts[1]
