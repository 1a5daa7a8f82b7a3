"""The Python API: one function for each command. api.pyi lists the names, and each is imported on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("codebrim_tools", __file__)
