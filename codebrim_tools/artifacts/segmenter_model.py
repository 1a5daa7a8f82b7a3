"""The segmenter's file: safetensors with both networks, their ONNX graphs, and the settings as metadata."""

from pathlib import Path

import msgspec
import numpy as np

from codebrim_tools.artifacts.model_file import ModelFile, read_tensors, write_model_file
from codebrim_tools.artifacts.tuning import ActivationRanges
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.operating_points import OperatingPoints

SEGMENTER_FILE = "segmenter.safetensors"
STARTER = "starter"
STARTER_DIRECTORY = Path(__file__).with_name(STARTER)

CONTEXT_STRIDE, DETAIL_STRIDE = 4, 2  # input pixels for each output position
DETAIL_TILE_SIZE, DETAIL_SIZE_MULTIPLE = 512, 16
REFERENCE_TENSOR = "reference_embeddings"
_SCALE_SUFFIX = ":scale"
_MIN_QUANTIZED_SIZE = 1 << 16


class DatasetMetric(msgspec.Struct, frozen=True):
    """One figure at the default thresholds, with the data that it was measured on."""

    dataset: str
    split: str
    label: str
    name: str
    value: float
    image_count: int


class SegmenterMetadata(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    classes: tuple[str, ...]
    not_inspected: tuple[str, ...] = ()  # classes that have no channel, for lack of training labels
    context_size: int
    thresholds: dict[str, float] = {}
    operating_points: OperatingPoints | None = None  # of boxes, on the `val` split of `validation_name`
    validation_name: str = ""
    metrics: list[DatasetMetric] = []
    digests: dict[str, list[str]] = {}  # of the images of each split
    max_embedding_distance: float | None = None  # an image further from every reference embedding is unfamiliar
    detail_ranges: ActivationRanges | None = None  # if the detail network is accurate enough in int8
    detector_digest: str | None = None  # of the run's detector
    detector_classes: tuple[str, ...] = ()  # classes whose boxes that detector finds better; they only get masks

    @property
    def inspected_classes(self) -> tuple[str, ...]:
        """In the order of the context network's outputs."""
        return tuple(name for name in self.classes if name not in self.not_inspected)

    @property
    def thin_classes(self) -> tuple[str, ...]:
        """In the order of the detail network's outputs."""
        return tuple(filter(is_thin_class, self.inspected_classes))

    @property
    def network_names(self) -> tuple[str, ...]:
        return ("context", "detail") if self.thin_classes else ("context",)


def resolve_model_path(model: PathLike) -> Path:
    """The string `starter` is the model in the package; `./starter` is a directory of that name."""
    return STARTER_DIRECTORY if model == STARTER else Path(model)


def quantize_tensors(tensors: dict[str, Array]) -> dict[str, Array]:
    """Store large weight matrices in 8 bits, with a scale for each output channel."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype == np.float32 and tensor.ndim > 1 and tensor.size >= _MIN_QUANTIZED_SIZE and len(tensor) > 1:
            scale = np.maximum(np.abs(tensor).max(tuple(range(1, tensor.ndim)), keepdims=True), 1e-12) / np.float32(127)
            result |= {name: np.rint(tensor / scale).astype(np.int8), name + _SCALE_SUFFIX: scale}
    return result


class SegmenterFile(ModelFile[SegmenterMetadata]):
    """The tensors of each network are named `<network>.<parameter>`, and its graph is `<network>.onnx`."""

    metadata_type = SegmenterMetadata

    @classmethod
    def find(cls, model_path: Path) -> "SegmenterFile | None":
        """The segmenter of a model directory, if it has one."""
        return cls.read(model_path / SEGMENTER_FILE) if (model_path / SEGMENTER_FILE).is_file() else None

    def read_network_tensors(self, network: str) -> dict[str, Array]:
        """The dequantized tensors of `network`, which is `context` or `detail`."""
        stored = read_tensors(self.path, f"{network}.")
        return {
            name: tensor * stored[name + _SCALE_SUFFIX] if name + _SCALE_SUFFIX in stored else tensor
            for name, tensor in stored.items()
            if not name.endswith(_SCALE_SUFFIX)
        }

    def read_reference_embeddings(self) -> Array | None:
        return read_tensors(self.path, REFERENCE_TENSOR).get("")

    def update(self, tensors: dict[str, Array] | None = None, **changes: object) -> "SegmenterFile":
        """Rewrite the file with further `tensors`, and with `changes` to its metadata."""
        metadata = msgspec.structs.replace(self.metadata, **changes)
        write_model_file(self.path, metadata, read_tensors(self.path) | (tensors or {}))
        return SegmenterFile(self.path, metadata)
