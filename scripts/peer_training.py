"""Train Ultralytics' YOLO11n for a fixed time, and write its detections for `codebrim eval --detections`.

Run it with a Python that has ultralytics and timm. CONVERTED is a directory from `codebrim convert`.
`segment` is YOLO11n-seg from scratch, and needs `--format yolo-seg`.

Usage: peer_training.py CONVERTED OUT scratch|resnet18|segment MINUTES SIZE [DEVICE]
"""

import os
import sys
from pathlib import Path

# YOLO11n's neck and head, on the three last stages of ResNet-18.
RESNET_MODEL_YAML = """
nc: 80
backbone:
  - [-1, 1, TorchVision, [512, resnet18, DEFAULT, True, 2, True]]
  - [0, 1, Index, [128, 6]]
  - [0, 1, Index, [256, 7]]
  - [0, 1, Index, [512, 8]]
  - [-1, 1, SPPF, [256, 5]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [-1, 1, C3k2, [128, False]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 1], 1, Concat, [1]]
  - [-1, 1, C3k2, [64, False]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [[-1, 7], 1, Concat, [1]]
  - [-1, 1, C3k2, [128, False]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 1, C3k2, [256, True]]
  - [[10, 13, 16], 1, Detect, [nc]]
"""


def load_resnet18(*_: object, **__: object) -> object:
    """torchvision's ResNet-18 with the same ImageNet weights that our default model starts from."""
    import timm
    import torchvision

    net = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [2, 2, 2, 2])
    net.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
    return net


def main(converted: Path, output_directory: Path, initialization: str, minutes: float, size: int, device: str) -> None:
    core_count = len(os.sched_getaffinity(0))
    os.environ |= {"YOLO_OFFLINE": "1", "OMP_NUM_THREADS": str(core_count)}
    import torchvision
    import ultralytics

    ultralytics.settings.update(sync=False)
    ultralytics.utils.torch_utils.NUM_THREADS = core_count  # as shipped it leaves one core idle
    output_directory.mkdir(parents=True)
    model = "yolo11n-seg.yaml" if initialization == "segment" else "yolo11n.yaml"
    if initialization == "resnet18":
        torchvision.models.get_model = load_resnet18
        model = str(output_directory / "on-resnet.yaml")
        Path(model).write_text(RESNET_MODEL_YAML)
    ultralytics.YOLO(model).train(
        data=converted / "data.yaml",
        time=minutes / 60,
        imgsz=size,
        device=device,
        cache="ram",
        plots=False,
        project=output_directory,
        name="train",
    )
    best_model = ultralytics.YOLO(output_directory / "train" / "weights" / "best.pt")
    for split in ("val", "test"):
        for nms_iou in (0.45, 0.7):  # our default and Ultralytics'; choose on val
            options = {"conf": 0.001, "iou": nms_iou, "imgsz": size, "save_txt": True, "save_conf": True}
            best_model.predict(
                converted / split, project=output_directory, name=f"{split}-{nms_iou}", verbose=False, **options
            )


if __name__ == "__main__":
    converted, out, initialization, minutes, size, device, *_ = *sys.argv[1:], "cpu"
    main(Path(converted).resolve(), Path(out).resolve(), initialization, float(minutes), int(size), device)
