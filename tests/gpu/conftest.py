"""These tests skip without a CUDA device. They download nothing; those that need OpenVINO skip without it."""

import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return "cuda:0"
