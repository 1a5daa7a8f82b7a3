"""CPU and GPU detection, and out-of-memory errors."""

import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from codebrim_tools.system.errors import CodebrimError

# The messages of CUDA, of cuBLAS and cuDNN 8, and of cuDNN 9.
GPU_OUT_OF_MEMORY_PATTERN = "CUDA [Ee]rror.*out of memory|_STATUS_ALLOC_FAILED|_DEVICE_ALLOCATION_FAILED"


def _read_cpu_field(name: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(rf"^{name}\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return match[1] if match else ""


def get_cpu_name() -> str:
    flags = _read_cpu_field("flags").split()
    simd_suffix = next((name for flag, name in (("avx512f", " (AVX-512)"), ("avx2", " (AVX2)")) if flag in flags), "")
    return (_read_cpu_field("model name") or platform.processor() or platform.machine()) + simd_suffix


def cpu_has_bfloat16() -> bool:
    """Whether bfloat16 runs in hardware; emulated, it is slower than float32."""
    return bool({"avx512_bf16", "amx_bf16"} & set(_read_cpu_field("flags").split()))


def get_cpu_identity() -> str:
    """Equal on two machines only if code that was compiled for one runs on the other."""
    return get_cpu_name() + _read_cpu_field("flags")


def may_have_gpu() -> bool:
    """Whether NVIDIA's driver is installed. Importing torch to query it would take a second."""
    return bool(shutil.which("nvidia-smi")) or Path("/proc/driver/nvidia").exists()


@contextmanager
def report_out_of_memory(device: object, advice: str) -> Iterator[None]:
    """Convert PyTorch's allocation failures to a `CodebrimError`. MPS, cuDNN and the CPU raise a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if re.search(f"OutOfMemoryError|out of memory|DefaultCPUAllocator|{GPU_OUT_OF_MEMORY_PATTERN}", repr(error)):
            raise CodebrimError(f"{device} ran out of memory; {advice}") from error
        raise
