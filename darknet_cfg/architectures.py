"""The named networks, and the one on a timm backbone, generated for any class count and input size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from codebrim_tools.darknet_cfg.graph import BACKBONE_STRIDES, Backbone
from codebrim_tools.darknet_cfg.text import Section, parse_options

Anchors = list[tuple[int, int]]

# With an `iou_thresh` under 1, darknet averages the box gradients of a box's labels; without it, it sums them.
_YOLO_OPTIONS = parse_options(
    "jitter=0.3 ignore_thresh=0.7 truth_thresh=1 iou_thresh=0.213 cls_normalizer=1.0 iou_normalizer=0.07 "
    "iou_loss=ciou nms_kind=greedynms beta_nms=0.6 max_delta=5"
)


class _CfgBuilder:
    """Appends layers; each method returns the new layer's index."""

    def __init__(self, class_count: int, anchors: Anchors) -> None:
        self.class_count, self.anchors = class_count, anchors
        self.sections: list[Section] = []

    def add_layer(self, kind: str, **options: object) -> int:
        self.sections.append(Section(kind).set_options(**options))
        return len(self.sections) - 1

    def add_conv(self, filters: int, size: int, stride: int = 1, activation: str = "leaky") -> int:
        options = {"filters": filters, "size": size, "stride": stride, "pad": 1, "activation": activation}
        return self.add_layer("convolutional", batch_normalize=1, **options)

    def add_route(self, *layers: int, **options: int) -> int:
        return self.add_layer("route", layers=[layer - len(self.sections) for layer in layers], **options)

    def add_shortcut(self, source: int, activation: str) -> int:
        return self.add_layer("shortcut", **{"from": source - len(self.sections)}, activation=activation)

    def add_bottlenecks(self, narrow: int, wide: int, count: int) -> int:
        """`count` convolutions, 1x1 and 3x3 in turn."""
        return [self.add_conv(wide, 3) if step % 2 else self.add_conv(narrow, 1) for step in range(count)][-1]

    def add_yolo(self, mask: list[int], **options: object) -> int:
        filters = len(mask) * (5 + self.class_count)
        self.add_layer("convolutional", filters=filters, size=1, stride=1, pad=1, activation="linear")
        anchors = [length for anchor in self.anchors for length in anchor]
        options = {"num": len(self.anchors), **_YOLO_OPTIONS, **options}
        return self.add_layer("yolo", mask=mask, anchors=anchors, classes=self.class_count, **options)


def _add_spp_pan_heads(
    net: _CfgBuilder, taps: list[int], widths: list[int], growth: int, depth: int, scales: list[float]
) -> None:
    """YOLOv4's neck and heads, on a backbone whose strides 8, 16 and 32 end at `taps`.

    A level is `widths` wide, `growth` times that in its 3x3 convolutions, and fuses in `depth` convolutions.
    """
    entry = net.add_bottlenecks(widths[2], growth * widths[2], max(depth - 2, 1))
    pools: list[int] = []
    for size in (5, 9, 13):
        if pools:
            net.add_route(entry)
        pools.append(net.add_layer("maxpool", stride=1, size=size))
    net.add_route(*reversed(pools), entry)
    fused = {2: net.add_bottlenecks(widths[2], growth * widths[2], min(depth, 3))}
    for level in (1, 0):
        net.add_conv(widths[level], 1)
        upsampled = net.add_layer("upsample", stride=2)
        net.add_route(taps[level])
        net.add_route(net.add_conv(widths[level], 1), upsampled)
        fused[level] = net.add_bottlenecks(widths[level], growth * widths[level], depth)
    for level, width in enumerate(widths):
        if level:
            net.add_route(fused[level - 1])
            net.add_route(net.add_conv(width, 3, 2), fused[level])
            fused[level] = net.add_bottlenecks(width, growth * width, depth)
        net.add_conv(growth * width, 3)
        net.add_yolo([3 * level, 3 * level + 1, 3 * level + 2], scale_x_y=scales[level])


def _build_yolov4(net: _CfgBuilder) -> None:
    net.add_conv(32, 3, 1, "mish")
    stages = []
    for width, blocks in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        inner = max(width // 2, 64)
        entry = net.add_conv(width, 3, 2, "mish")
        bypass = net.add_conv(inner, 1, 1, "mish")
        net.add_route(entry)
        last = net.add_conv(inner, 1, 1, "mish")
        for _ in range(blocks):
            net.add_conv(width // 2, 1, 1, "mish")
            net.add_conv(inner, 3, 1, "mish")
            last = net.add_shortcut(last, "linear")
        net.add_route(net.add_conv(inner, 1, 1, "mish"), bypass)
        stages.append(net.add_conv(width, 1, 1, "mish"))
    _add_spp_pan_heads(net, stages[2:], [128, 256, 512], growth=2, depth=5, scales=[1.2, 1.1, 1.05])
    net.sections[-1].set_options(random=1)


def _build_yolov4_tiny(net: _CfgBuilder) -> None:
    net.add_conv(32, 3, 2)
    net.add_conv(64, 3, 2)
    for width in (64, 128, 256):
        entry = net.add_conv(width, 3)
        net.add_route(entry, groups=2, group_id=1)
        first = net.add_conv(width // 2, 3)
        net.add_route(net.add_conv(width // 2, 3), first)
        tap = net.add_conv(width, 1)
        net.add_route(entry, tap)
        net.add_layer("maxpool", size=2, stride=2)
    net.add_conv(512, 3)
    neck = net.add_conv(256, 1)
    net.add_conv(512, 3)
    net.add_yolo([3, 4, 5], scale_x_y=1.05, resize=1.5)
    net.add_route(neck)
    net.add_conv(128, 1)
    net.add_route(net.add_layer("upsample", stride=2), tap)
    net.add_conv(256, 3)
    net.add_yolo([0, 1, 2], scale_x_y=1.05, resize=1.5)


def _add_slim_heads(net: _CfgBuilder, taps: list[int]) -> None:
    # scale_x_y=2 lets the four cells nearest to a box's center predict it, which gives more positive samples.
    _add_spp_pan_heads(net, taps, [64, 128, 192], growth=1, depth=2, scales=[2.0, 2.0, 2.0])
    for section in net.sections:
        if section.kind == "yolo":  # darknet's nearest to the built-in loss: well-fitting anchors learn their IoU
            section.set_options(objectness_smooth=1)


def _build_yolov4_timm(backbone: Backbone, net: _CfgBuilder) -> None:
    options = {"model": backbone.name, "stages": backbone.stages, "channels": backbone.channels}
    net.add_layer("timm", **options, size=backbone.input_size, values=backbone.value_count, layout=backbone.layout)
    _add_slim_heads(net, [net.add_layer("timm_feature", level=level) for level in range(len(BACKBONE_STRIDES))])


def _build_yolov4_resnet(block_counts: tuple[int, ...], net: _CfgBuilder) -> None:
    net.add_conv(64, 7, 2, "relu")
    last = net.add_layer("maxpool", size=3, stride=2)
    stages = []
    for width, block_count in zip((64, 128, 256, 512), block_counts, strict=True):
        for stride in (1 if width == 64 else 2, *[1] * (block_count - 1)):
            net.add_conv(width, 3, stride, "relu")
            branch = net.add_conv(width, 3, 1, "linear")
            if stride == 2:
                net.add_route(last)
                net.add_conv(width, 1, 2, "linear")
            last = net.add_shortcut(branch if stride == 2 else last, "relu")
        stages.append(last)
    _add_slim_heads(net, stages[1:])


@dataclass(frozen=True)
class Architecture:
    build: Callable[[_CfgBuilder], None]
    anchors: Anchors  # upstream's, at `anchor_size` pixels
    anchor_size: int
    learning_rate: float  # for darknet's SGD at batch 64
    momentum: float
    mosaic: bool
    pretrained_source: str  # published starting weights: a URL, or a model on the Hugging Face Hub
    policy: str = "steps"  # of darknet's rate; its sgdr is a cosine decay


_RELEASES = "https://github.com/AlexeyAB/darknet/releases/download"
_V4 = [(12, 16), (19, 36), (40, 28), (36, 75), (76, 55), (72, 146), (142, 110), (192, 243), (459, 401)]
_TINY = [(10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319)]
ARCHITECTURES = {
    "yolov4": Architecture(
        _build_yolov4, _V4, 608, 0.0013, 0.949, True, f"{_RELEASES}/darknet_yolo_v3_optimal/yolov4.conv.137"
    ),
    "yolov4-tiny": Architecture(
        _build_yolov4_tiny, _TINY, 416, 0.00261, 0.9, False, f"{_RELEASES}/darknet_yolo_v4_pre/yolov4-tiny.conv.29"
    ),
    "yolov4-resnet18": Architecture(
        partial(_build_yolov4_resnet, (2, 2, 2, 2)), _V4, 608, 0.0013, 0.9, True, "timm/resnet18.tv_in1k", "sgdr"
    ),
    "yolov4-resnet34": Architecture(
        partial(_build_yolov4_resnet, (3, 4, 6, 3)), _V4, 608, 0.0013, 0.9, True, "timm/resnet34.a1_in1k", "sgdr"
    ),
}


def _get_architecture(network: str | Backbone) -> Architecture:
    if isinstance(network, str):
        return ARCHITECTURES[network]
    return replace(ARCHITECTURES["yolov4-resnet18"], build=partial(_build_yolov4_timm, network), pretrained_source="")


def generate_cfg(network: str | Backbone, class_count: int, size: int, anchors: Anchors | None = None) -> list[Section]:
    """The cfg of a named network, or of a timm backbone's. `schedule.set_schedule` completes it for a run."""
    architecture = _get_architecture(network)
    net = _CfgBuilder(class_count, anchors or get_default_anchors(network, size))
    architecture.build(net)
    header = Section("net").set_options(batch=64, subdivisions=1, width=size, height=size, channels=3)
    # upstream's hue=0.1 turns rust green or purple, and color separates the classes.
    header.set_options(momentum=architecture.momentum, decay=0.0005, saturation=1.5, exposure=1.5, hue=0.02)
    header.set_options(mosaic=int(architecture.mosaic), learning_rate=architecture.learning_rate)
    return [header.set_options(policy=architecture.policy), *net.sections]


def get_default_anchors(network: str | Backbone, size: int) -> Anchors:
    architecture = _get_architecture(network)
    scale = size / architecture.anchor_size
    return [(max(1, round(w * scale)), max(1, round(h * scale))) for w, h in architecture.anchors]
