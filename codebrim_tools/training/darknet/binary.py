"""Finding the user's darknet, and identifying its fork."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace

from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.training.darknet.log import TrainingLog, strip_escapes

UPSTREAM = "https://github.com/hank-ai/darknet or https://github.com/AlexeyAB/darknet"
_MIN_HANK_AI_VERSION = 5


@dataclass(frozen=True)
class Darknet:
    """A working build of AlexeyAB's or hank-ai's darknet."""

    path: str
    cuda: bool
    opencv: bool
    gpu_index: int = 0  # the CUDA device that it initializes, and trains on unless `-gpus` lists others
    is_hank_ai: bool = False


def find_darknet(option: str | None) -> str | None:
    """`--darknet`, else $DARKNET, else PATH. A configured path must exist."""
    configured_path = option or os.environ.get("DARKNET")
    program = os.path.expanduser(configured_path or "darknet")
    path = shutil.which(os.path.join(program, "darknet") if configured_path and os.path.isdir(program) else program)
    if configured_path and not path:
        raise CodebrimError(f"{configured_path}: no such program; point --darknet or $DARKNET at a build of {UPSTREAM}")
    return os.path.abspath(path) if path else None


def parse_build_info(path: str, status: int, output: str) -> Darknet:
    """Identify a build by the exit `status` and the `output` of `darknet version`."""
    output = strip_escapes(output)
    if status or "CUDA Error" in output:
        parsed_output = TrainingLog()
        parsed_output.feed(output + "\n")
        match = re.search(".*(CUDA Error|error while loading).*", output)
        cause = parsed_output.error_message or (match[0].strip() if match else parsed_output.last_line)
        cause = cause or f"exit status {status}"
        raise CodebrimError(f"{path}: does not start ({cause}); check its libraries and the NVIDIA driver")
    if match := re.search(r"Darknet\s+[Vv](\d+)", output):
        if int(match[1]) < _MIN_HANK_AI_VERSION:
            raise CodebrimError(
                f"{path}: is version {match[1]} of hank-ai's darknet; build version {_MIN_HANK_AI_VERSION} or later"
            )
        return Darknet(path, "compiled to use the CPU" not in output, opencv=True, is_hank_ai=True)
    cuda = "CUDA-version" in output
    if cuda or "GPU isn't used" in output:
        return Darknet(path, cuda, "OpenCV version" in output)
    if "Not an option" in output:
        raise CodebrimError(
            f"{path}: this is the 2018 darknet that Debian ships, which misreads YOLOv4 cfgs (mish, route groups, "
            f"scale_x_y) and cannot save the checkpoints; build {UPSTREAM}"
        )
    raise CodebrimError(f"{path}: does not answer like darknet; point --darknet at a build of {UPSTREAM}")


def probe_darknet(path: str, gpu_index: int = 0) -> Darknet:
    # With no argument a CUDA build prints its usage before it touches the GPU.
    with tempfile.TemporaryDirectory() as directory:
        try:
            command = [path, "version", "-i", str(gpu_index)]
            result = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CodebrimError(f"{path}: does not start ({error})") from error
    darknet = parse_build_info(path, result.returncode, (result.stdout + result.stderr).decode(errors="replace"))
    return replace(darknet, gpu_index=gpu_index)
