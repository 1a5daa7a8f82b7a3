"""Choosing between darknet and the built-in engine."""

from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger
from codebrim_tools.training.darknet.binary import UPSTREAM, Darknet, find_darknet, probe_darknet
from codebrim_tools.training.options import TrainOptions


def _get_gpu_index(options: TrainOptions) -> int:
    """The first index of --gpus, else the N of --device cuda:N or --device N, else 0."""
    index = options.gpus.split(",")[0] if options.gpus else (options.device or "").removeprefix("cuda:")
    return int(index) if index.isdecimal() else 0


def _validate_device(darknet: Darknet, options: TrainOptions) -> None:
    """Refuse a --device that `darknet` cannot train on. With --gpus, --device only scores the checkpoints."""
    if options.gpus:
        if not darknet.cuda:
            raise CodebrimError(f"{darknet.path}: was built without CUDA, so --gpus cannot work")
    elif options.device not in (None, "auto"):
        device_type = "cuda" if str(options.device).isdecimal() else str(options.device).partition(":")[0]
        if device_type != ("cuda" if darknet.cuda else "cpu"):
            raise CodebrimError(
                f"{darknet.path}: was built {'with' if darknet.cuda else 'without'} CUDA, so it cannot train on "
                f"--device {options.device}; omit --device, or use --engine torch"
            )


def select_engine(options: TrainOptions, process_count: int) -> Darknet | None:
    """The darknet to train with, or None for the built-in engine. Logs the choice and its reason."""
    needs_torch = "--minutes needs it" if options.minutes else "torchrun needs it" if process_count > 1 else None
    if options.engine == "darknet" or options.gpus:
        if needs_torch or options.engine == "torch":
            raise CodebrimError(
                "darknet and --gpus do not go with --minutes, torchrun or --engine torch; leave one out"
            )
        path = find_darknet(options.darknet)
        if not path:
            raise CodebrimError(f"no darknet found; build {UPSTREAM} and name it with --darknet, or use --engine torch")
        darknet = probe_darknet(path, _get_gpu_index(options))
        _validate_device(darknet, options)
        logger.info("Engine: darknet at %s, as asked", path)
        if not darknet.cuda:
            logger.warning("This darknet has no CUDA: it is very slow, and never updates batch-norm biases")
        return darknet
    reason = "as asked" if options.engine == "torch" else needs_torch
    reason = reason or (f"--device is {options.device}" if options.device in ("cpu", "mps") else None)
    path = None if reason else find_darknet(options.darknet)
    if path:
        try:
            darknet = probe_darknet(path, _get_gpu_index(options))
            if darknet.cuda:
                logger.info("Engine: darknet, since %s is a working CUDA build", path)
                return darknet
            reason = f"{path} was built without CUDA"
        except CodebrimError as error:
            reason = str(error)
    logger.info("Engine: built-in PyTorch (%s)", reason or "no darknet was found")
    return None
