"""Constants that the PyTorch and ONNX forms of a network share. This module does not import torch."""

MAX_LOG_SCALE = 8  # of a box relative to its anchor; prevents overflow, and e^8 anchors exceed any input size
