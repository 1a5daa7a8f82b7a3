"""Find defects in images of concrete. The functions of the Python API are in `codebrim_tools.api`."""

import os

__version__ = "0.2.0"

# Inspection images are sensitive: no library may call home. These must be set before the libraries are imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Huge pages: without them, a step on a wide dense layer spends most of its time mapping memory for gradients.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
