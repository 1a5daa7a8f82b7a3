"""The parsed form of a cfg: layers with resolved inputs and shapes, for weights I/O and for every engine."""

import math
from dataclasses import dataclass

from codebrim_tools.darknet_cfg.text import Section
from codebrim_tools.structures.boxes import Size

Shape = tuple[int, int, int]  # channels, height, width
ACTIVATIONS = ("linear", "leaky", "relu", "relu6", "mish", "swish", "logistic")
BACKBONE_STRIDES = (8, 16, 32)
_MAX_VALUE_COUNT = 2**31  # in one layer's output for one image, and in all kernels


@dataclass(frozen=True)
class Layer:
    inputs: tuple[int, ...]  # indices of layers; -1 is the image
    shape: Shape


@dataclass(frozen=True)
class Conv(Layer):
    in_channels: int
    size: int
    stride: int
    padding: int
    groups: int
    batch_norm: bool
    activation: str

    @property
    def kernel_shape(self) -> tuple[int, int, int, int]:
        return self.shape[0], self.in_channels // self.groups, self.size, self.size


@dataclass(frozen=True)
class MaxPool(Layer):
    size: int
    stride: int
    padding: int  # total; half of it, rounded down, precedes the input


@dataclass(frozen=True)
class Route(Layer):
    groups: int = 1
    group_id: int = 0


@dataclass(frozen=True)
class Shortcut(Layer):
    activation: str


@dataclass(frozen=True)
class Upsample(Layer):
    stride: int


@dataclass(frozen=True)
class Dropout(Layer):
    probability: float


@dataclass(frozen=True)
class Yolo(Layer):
    classes: int
    anchors: tuple[tuple[float, float], ...]  # of this head, in network pixels
    scale_x_y: float
    new_coords: bool  # the convolution before has applied the sigmoid, and sizes are (2t)^2 times the anchor
    nms_beta: float | None  # the exponent of darknet's distance penalty; None for plain IoU


@dataclass(frozen=True)
class Backbone(Layer):
    """`[timm]`, which darknet does not have. It is the first layer, and only `Feature` layers read its outputs."""

    name: str
    stages: tuple[int, ...]  # timm's `out_indices`, one for each of BACKBONE_STRIDES
    channels: tuple[int, ...]  # likewise
    input_size: int  # to which the image is resized for a model of a fixed size, else 0
    value_count: int  # of its floats in the weights file
    layout: str  # the digest of the names and shapes of its tensors


@dataclass(frozen=True)
class Feature(Layer):
    level: int  # an index into BACKBONE_STRIDES


@dataclass(frozen=True)
class Graph:
    size: Size
    letterbox: bool
    layers: tuple[Layer, ...]

    @property
    def convs(self) -> dict[int, Conv]:
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Conv)}

    @property
    def backbone(self) -> Backbone | None:
        return self.layers[0] if isinstance(self.layers[0], Backbone) else None

    @property
    def heads(self) -> list[Yolo]:
        return [layer for layer in self.layers if isinstance(layer, Yolo)]

    @property
    def classes(self) -> int:
        return self.heads[0].classes


class _LayerReader:
    """Parses one section, given the preceding `layers` and their `shapes`."""

    def __init__(self, section: Section, layers: list[Layer], shapes: dict[int, Shape]) -> None:
        self.section, self.layers, self.shapes = section, layers, shapes
        self.index = len(shapes) - 1
        self.previous = (self.index - 1,)
        self.channels, self.height, self.width = shapes[self.index - 1]

    def read_references(self, key: str) -> tuple[int, ...]:
        indices = tuple(int(value if value >= 0 else self.index + value) for value in self.section.get_numbers(key))
        if not all(0 <= index < self.index for index in indices):
            raise self.section.make_error(f"`{key}` must name earlier layers", key)
        return indices

    def read_activation(self, default: str) -> str:
        name = self.section.options.get("activation", default)
        if name not in ACTIVATIONS:
            raise self.section.make_error(f"unknown activation `{name}`; known: {', '.join(ACTIVATIONS)}", "activation")
        return name

    def compute_output_shape(self, channels: int, size: int, stride: int, padding: int) -> Shape:
        height, width = ((length + padding - size) // stride + 1 for length in (self.height, self.width))
        if min(height, width) < 1:
            raise self.section.make_error("the input is too small for this layer; raise the network size")
        return channels, height, width

    def read_convolutional(self) -> Layer:
        get_int = self.section.get_int
        filters, size, stride, groups = (get_int(key, 1, 1) for key in ("filters", "size", "stride", "groups"))
        padding = size // 2 if get_int("pad", 0) else get_int("padding", 0)
        if self.channels % groups or filters % groups:
            message = f"{groups} groups do not divide {self.channels} and {filters} channels"
            raise self.section.make_error(message, "groups")
        shape = self.compute_output_shape(filters, size, stride, 2 * padding)
        has_batch_norm, activation = bool(get_int("batch_normalize", 0)), self.read_activation("logistic")
        return Conv(self.previous, shape, self.channels, size, stride, padding, groups, has_batch_norm, activation)

    def read_maxpool(self) -> Layer:
        stride = self.section.get_int("stride", 1, 1)
        size = self.section.get_int("size", stride, 1)
        padding = self.section.get_int("padding", size - 1)
        shape = self.compute_output_shape(self.channels, size, stride, padding)
        return MaxPool(self.previous, shape, size, stride, padding)

    def read_route(self) -> Layer:
        inputs = self.read_references("layers")
        groups, group_id = self.section.get_int("groups", 1, 1), self.section.get_int("group_id", 0)
        shapes = [self.shapes[index] for index in inputs]
        if len({shape[1:] for shape in shapes}) > 1:
            raise self.section.make_error(f"routed layers differ in size: {shapes}; check the network size", "layers")
        if group_id >= groups or any(shape[0] % groups for shape in shapes):
            raise self.section.make_error("`groups` and `group_id` do not fit the routed layers", "groups")
        return Route(inputs, (sum(shape[0] // groups for shape in shapes), *shapes[0][1:]), groups, group_id)

    def read_shortcut(self) -> Layer:
        inputs = self.previous + self.read_references("from")
        if len({self.shapes[index] for index in inputs}) > 1:
            raise self.section.make_error("a shortcut between layers of different shapes is not supported", "from")
        return Shortcut(inputs, self.shapes[inputs[0]], self.read_activation("linear"))

    def read_upsample(self) -> Layer:
        stride = self.section.get_int("stride", 2, 1)
        return Upsample(self.previous, (self.channels, self.height * stride, self.width * stride), stride)

    def read_dropout(self) -> Layer:
        return Dropout(self.previous, self.shapes[self.index - 1], self.section.get_number("probability", 0.2))

    def compute_feature_shape(self, channels: tuple[int, ...], level: int) -> Shape:
        _, height, width = self.shapes[-1]
        return channels[level], height // BACKBONE_STRIDES[level], width // BACKBONE_STRIDES[level]

    def read_timm(self) -> Layer:
        section = self.section
        stages, channels = (tuple(map(int, section.get_numbers(key))) for key in ("stages", "channels"))
        if self.index or self.height % BACKBONE_STRIDES[-1] or self.width % BACKBONE_STRIDES[-1]:
            raise section.make_error(f"[timm] must be the first layer, at a multiple of {BACKBONE_STRIDES[-1]} pixels")
        if {len(stages), len(channels)} != {len(BACKBONE_STRIDES)} or min(channels) < 1:
            raise section.make_error(f"`stages` and `channels` need {len(BACKBONE_STRIDES)} values each", "stages")
        name, layout = section.options.get("model", ""), section.options.get("layout", "")
        sizes = section.get_int("size", 0), section.get_int("values", minimum=1)
        return Backbone(self.previous, self.compute_feature_shape(channels, -1), name, stages, channels, *sizes, layout)

    def read_timm_feature(self) -> Layer:
        level, backbone = self.section.get_int("level"), self.layers[0] if self.layers else None
        if not isinstance(backbone, Backbone) or level >= len(BACKBONE_STRIDES):
            raise self.section.make_error(f"needs a [timm] layer, and a `level` under {len(BACKBONE_STRIDES)}")
        return Feature((0,), self.compute_feature_shape(backbone.channels, level), level)

    def read_yolo(self) -> Layer:
        section = self.section
        classes, lengths = section.get_int("classes", 20, 1), section.get_numbers("anchors")
        anchors = list(zip(lengths[::2], lengths[1::2], strict=False))[: section.get_int("num", 1, 1)]
        mask = [int(value) for value in section.get_numbers("mask", [*range(len(anchors))])]
        if not mask or not all(0 <= index < len(anchors) for index in mask) or min(lengths) <= 0:
            raise section.make_error("`mask`, `num` and `anchors` do not agree", "mask")
        filters = len(mask) * (5 + classes)
        if self.channels != filters:
            raise section.make_error(
                f"{classes} classes need filters={filters} in the layer before, not {self.channels}"
            )
        kinds = {"default": None, "greedynms": 0.6, "diounms": section.get_number("beta_nms", 0.6)}
        kind = section.options.get("nms_kind", "default")
        if kind not in kinds:
            raise section.make_error(f"unknown nms_kind `{kind}`; known: {', '.join(kinds)}", "nms_kind")
        head_anchors = tuple(anchors[index] for index in mask)
        scale, new_coords = section.get_number("scale_x_y", 1), bool(section.get_int("new_coords", 0))
        return Yolo(self.previous, self.shapes[self.index - 1], classes, head_anchors, scale, new_coords, kinds[kind])


# Keys that only training reads; they change nothing in a forward pass.
_ANY_LAYER = "stopbackward onlyforward dont_update burnin_update train_only_bn learning_rate"
_YOLO_TRAINING = (
    "jitter resize random max ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer "
    "cls_normalizer obj_normalizer delta_normalizer max_delta label_smooth_eps objectness_smooth focal_loss "
    "counters_per_class show_details"
)
# For each section kind, the keys that `_LayerReader.read_<kind>` reads.
_LAYER_KEYS = {
    "convolutional": "filters size stride groups pad padding batch_normalize activation",
    "maxpool": "size stride padding",
    "route": "layers groups group_id",
    "shortcut": "from activation",
    "upsample": "stride",
    "dropout": "probability",
    "timm": "model stages channels size values layout",
    "timm_feature": "level",
    "yolo": "classes anchors num mask scale_x_y new_coords nms_kind beta_nms",
}
_ALIASES = {"conv": "convolutional", "max": "maxpool"}
GRAPH_KEYS = {kind: _LAYER_KEYS[_ALIASES.get(kind, kind)].split() for kind in (*_LAYER_KEYS, *_ALIASES)}


def build_graph(sections: list[Section]) -> Graph:
    """Resolve a cfg. Whatever could change the result and is not understood is an error that names its line."""
    net = sections[0]
    size = net.get_int("width", minimum=1), net.get_int("height", minimum=1)
    if net.get_int("channels", 3) != 3:
        raise net.make_error("only networks with channels=3 are supported", "channels")
    shapes: dict[int, Shape] = {-1: (3, size[1], size[0])}
    layers: list[Layer] = []
    weight_count = 0
    for section in sections[1:]:
        if section.kind not in GRAPH_KEYS:
            raise section.make_error(f"the layer [{section.kind}] is not supported; known: {', '.join(GRAPH_KEYS)}")
        training_keys = f"{_ANY_LAYER} {_YOLO_TRAINING if section.kind == 'yolo' else ''}".split()
        for key in section.options:
            if key not in GRAPH_KEYS[section.kind] + training_keys:
                raise section.make_error(f"`{key}` in [{section.kind}] is not supported, and may alter results", key)
        layer = getattr(_LayerReader(section, layers, shapes), f"read_{_ALIASES.get(section.kind, section.kind)}")()
        if isinstance(layer, Yolo) and not (layers and isinstance(layers[-1], Conv)):
            raise section.make_error("[yolo] must follow a convolution")
        weight_count += math.prod(layer.kernel_shape) if isinstance(layer, Conv) else 0
        if max(weight_count, math.prod(layer.shape)) > _MAX_VALUE_COUNT:
            message = f"more than the limit of {_MAX_VALUE_COUNT:,} weights or outputs; lower `filters` or the size"
            raise section.make_error(message)
        shapes[len(layers)] = layer.shape
        layers.append(layer)
    graph = Graph(size, bool(net.get_int("letter_box", 0)), tuple(layers))
    if len({head.classes for head in graph.heads}) != 1:
        raise net.make_error("a detector needs [yolo] layers, all with the same `classes`")
    return graph
