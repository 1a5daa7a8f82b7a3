"""OpenVINO on the CPU, with compiled models kept in the cache."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from codebrim_tools import __version__
from codebrim_tools.storage.cache import get_cache_directory
from codebrim_tools.storage.files import compute_digest, write_file
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.hardware import get_cpu_identity
from codebrim_tools.system.parallel import count_cores, count_workers

if TYPE_CHECKING:
    import onnx

# Without this package OpenVINO sends no usage events; it offers no switch that holds for one process only.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

_MAX_CACHED_MODELS = 12
_CROP_CHUNK_SIZE = 8
# OpenVINO's bindings can deadlock when two threads are the first to pass an array. Only waiting is done outside this.
_BINDINGS_LOCK = threading.Lock()


@cache  # one per process: destroying a Core unloads code that its threads may still be executing
def _get_core() -> Any:
    import openvino  # inference on a GPU does not need it

    return openvino.Core()


def _get_compile_properties() -> dict[str, Any]:
    """One stream per worker: concurrent images use the cores better than one image on all of them."""
    return {
        "NUM_STREAMS": str(count_workers()),
        "INFERENCE_NUM_THREADS": count_cores(),
        "INFERENCE_PRECISION_HINT": "f32",  # not bfloat16 on some CPUs only: findings must not depend on the machine
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "ENABLE_CPU_PINNING": False,
    }


def _read_cached_model(name: str) -> bytes | None:
    """None if the checksum on the file's first line does not match: OpenVINO imports corrupt weights without error."""
    path = get_cache_directory("compiled") / name
    checksum, _, content = path.read_bytes().partition(b"\n")
    with suppress(OSError):
        path.touch()
    return content if checksum == compute_digest(content).encode() else None


def _write_cached_model(name: str, content: bytes) -> None:
    """Evict the least recently used models, and store `content` after a line with its checksum."""
    directory = get_cache_directory("compiled")
    for path in sorted(directory.glob("*.blob"), key=lambda path: -path.stat().st_mtime)[_MAX_CACHED_MODELS:]:
        path.unlink(missing_ok=True)
    write_file(directory / name, f"{compute_digest(content)}\n".encode() + content)


class OpenVinoModel:
    """A compiled model with one input. Several threads can call it at once."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._idle_requests: list[Any] = []  # shared, so that no request is destroyed by an exiting thread

    @classmethod
    def compile(cls, model: "onnx.ModelProto") -> "OpenVinoModel":
        core = _get_core()
        return cls(core.compile_model(core.read_model(model.SerializeToString()), "CPU", _get_compile_properties()))

    @classmethod
    def compile_cached(cls, identity: object, build: Callable[[], "onnx.ModelProto"]) -> "OpenVinoModel":
        """The `repr` of `identity` must change whenever `build` would give another model."""
        import openvino

        key = repr((identity, __version__, openvino.__version__, get_cpu_identity(), _get_compile_properties()))
        name = f"{compute_digest(key.encode())}.blob"
        with suppress(OSError, RuntimeError):
            if content := _read_cached_model(name):
                return cls(_get_core().import_model(content, "CPU", _get_compile_properties()))
        model = cls.compile(build())
        with suppress(OSError, RuntimeError, CodebrimError):  # a full or unwritable cache only costs a compilation
            _write_cached_model(name, model._compiled.export_model().getvalue())
        return model

    def __call__(self, batch: Array) -> list[Array]:
        return self.run_in_chunks(batch, len(batch))

    def run_in_chunks(self, batch: Array, chunk_size: int) -> list[Array]:
        """Run `batch` in chunks of `chunk_size` rows, concurrently on the free streams, and concatenate the outputs."""
        chunks, results = [batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size)], []
        stream_count, idle_requests = count_workers(), self._idle_requests
        for start in range(0, len(chunks), stream_count):
            requests = []
            with _BINDINGS_LOCK:
                for chunk in chunks[start : start + stream_count]:
                    requests.append(idle_requests.pop() if idle_requests else self._compiled.create_infer_request())
                    requests[-1].start_async([chunk])
            for request in requests:
                request.wait()
                with _BINDINGS_LOCK:
                    results.append([tensor.data.copy() for tensor in request.output_tensors])
                    idle_requests.append(request)
        return [np.concatenate(outputs) for outputs in zip(*results, strict=True)] if len(chunks) > 1 else results[0]

    def predict_crops(self, crops: Array) -> Array:
        """Run a verifier on `crops` (N, H, W, 3), in chunks that fit in the CPU cache."""
        return self.run_in_chunks(crops, _CROP_CHUNK_SIZE)[0]
