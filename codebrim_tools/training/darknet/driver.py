"""Training with darknet. It sees only generated, relative names, in a dedicated directory."""

import copy
import math
import shutil
import signal
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.schedule import list_checkpoint_iterations
from codebrim_tools.darknet_cfg.text import Section, format_cfg
from codebrim_tools.darknet_cfg.weights import compute_file_size
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import create_progress_bar, logger
from codebrim_tools.training.checkpoint import Checkpoint
from codebrim_tools.training.darknet.binary import UPSTREAM, Darknet
from codebrim_tools.training.darknet.log import TrainingLog
from codebrim_tools.training.darknet.process import run_process

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class DarknetTrainingConfig:
    darknet: Darknet
    sections: list[Section]
    images: list[str]  # training images below the run's data/, each with its labels beside it
    gpus: str | None


class _Driver:
    def __init__(self, config: DarknetTrainingConfig, run: RunDirectory, last_iteration: int) -> None:
        self.config, self.run, self.last_iteration = config, run, last_iteration
        self.sections = copy.deepcopy(config.sections)
        if config.gpus and not config.darknet.is_hank_ai:  # AlexeyAB's multiplies `learning_rate` by the GPU count
            net = self.sections[0]
            net.set_options(learning_rate=net.get_number("learning_rate", 0.001) / len(config.gpus.split(",")))
        self.directory, self.log_path = run.path / "darknet", run.path / "darknet.log"
        self.iterations = self.sections[0].get_int("max_batches")
        self.planned = list_checkpoint_iterations(self.iterations)
        self.interval = math.gcd(*self.planned[:-1]) or self.iterations
        graph = build_graph(self.sections)
        self.weights_size, self.class_count = compute_file_size(graph), graph.classes
        self.losses: dict[int, float] = {}

    def make_error(self, cause: str) -> CodebrimError:
        return CodebrimError(f"darknet {cause} (its output is in {self.log_path})")

    def collect_checkpoints(self, logged_iteration: int) -> Iterator[Checkpoint]:
        """Yield the complete files that are planned, and delete the others. darknet writes in place, unchecked."""
        paths = {path.stem.removeprefix("net_"): path for path in self.directory.glob("net_*.weights")}
        saved = {int(name): path for name, path in paths.items() if name.isdecimal() and int(name) < self.iterations}
        saved |= {self.iterations: paths["final"]} if "final" in paths else {}
        for iteration, path in sorted(saved.items()):
            if iteration > logged_iteration or path.stat().st_size != self.weights_size:
                break
            # Several GPUs advance the counter in strides, so a save can fall just beside a planned iteration.
            tolerance = self.interval // 2
            target = min((i for i in self.planned if i > self.last_iteration + tolerance), default=self.iterations)
            is_final = iteration == self.iterations
            if not is_final and (target == self.iterations or iteration < target - tolerance):
                path.unlink()
                continue
            checkpoint_path = path.replace(self.run.checkpoints / f"{iteration}.weights")
            losses = [point for point in sorted(self.losses.items()) if self.last_iteration < point[0] <= iteration]
            self.last_iteration = iteration
            yield Checkpoint(iteration, checkpoint_path, losses, is_final)

    def recover_checkpoints(self) -> Iterator[Checkpoint]:
        """darknet runs ahead of scoring, so a killed run can leave checkpoints that were never scored."""
        previous_log = TrainingLog()
        if self.log_path.exists():
            previous_log.feed(self.log_path.read_text(errors="replace"))
        self.losses = previous_log.losses
        for path in self.run.checkpoints.glob("*.weights"):
            if path.stem.isdecimal() and int(path.stem) > self.last_iteration:
                self.directory.mkdir(exist_ok=True)
                name = "final" if int(path.stem) == self.iterations else path.stem
                path.replace(self.directory / f"net_{name}.weights")
        yield from self.collect_checkpoints(max(previous_log.losses, default=0))

    def prepare_command(self) -> list[str]:
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(mode=0o700)
        (self.directory / "net.cfg").write_text(format_cfg(self.sections))
        image_list = "".join(f"../data/{image}\n" for image in self.config.images)
        (self.directory / "train.txt").write_text(image_list, newline="\n")
        # `savelast` must not be under `saveweights`, or darknet writes a second copy each time.
        intervals = f"saveweights={self.interval}\nsavelast={self.interval}\n"
        (self.directory / "net.names").write_text("".join(f"class{index}\n" for index in range(self.class_count)))
        (self.directory / "net.data").write_text(f"train=train.txt\nnames=net.names\nbackup=.\n{intervals}")
        # Scoring deletes checkpoints as it goes; darknet has read this one by the time there is a later one.
        weights, darknet = f"../checkpoints/{self.last_iteration}.weights", self.config.darknet
        flags = ["-dont_show", "-i", str(darknet.gpu_index), *(["-gpus", self.config.gpus] if self.config.gpus else [])]
        if darknet.is_hank_ai:  # it ignores the intervals in net.data
            flags += ["--save-weights", str(self.interval), "--nocolour"]
        return [darknet.path, "detector", "train", "net.data", "net.cfg", weights, *flags]

    def run_attempt(self) -> Generator[Checkpoint, None, bool]:
        """Run darknet once. Returns whether it ran out of GPU memory."""
        log = TrainingLog()
        self.log_path.touch()
        progress_bar = create_progress_bar("darknet", self.iterations, initial=self.last_iteration)
        with progress_bar, self.log_path.open(errors="replace") as output:
            output.seek(0, 2)
            with run_process(self.prepare_command(), self.directory, self.log_path) as process:
                status = None
                while status is None:
                    time.sleep(_POLL_SECONDS)
                    status = process.poll()
                    log.feed(output.read() + ("" if status is None else "\n"))
                    if log.losses and not (log.saves_checkpoints or self.config.darknet.is_hank_ai):
                        raise self.make_error(f"is too old to save checkpoints; build a current {UPSTREAM}")
                    if log.failure and not log.failure.startswith("reached"):
                        raise self.make_error(log.failure)
                    self.losses |= log.losses
                    if log.iteration:
                        progress_bar.set_postfix_str(f"loss {log.losses[log.iteration]:.2f}", refresh=False)
                        progress_bar.update(min(log.iteration, self.iterations) - progress_bar.n)
                    yield from self.collect_checkpoints(log.iteration)
                    if log.failure:  # the checkpoints from before a NaN are valid
                        raise self.make_error(log.failure)
                    is_running = self.last_iteration < self.iterations  # the final checkpoint deletes the directory
                    if is_running and shutil.disk_usage(self.directory).free < self.weights_size:
                        raise self.make_error("has no disk space left for a checkpoint; free some, then use --resume")
        if self.last_iteration == self.iterations or log.out_of_memory:
            return self.last_iteration < self.iterations
        if status == -signal.SIGABRT and log.error_message:  # how hank-ai's exits after any fatal error
            raise self.make_error(f"failed: {log.error_message}")
        if status < 0:
            raise self.make_error(f"was ended by {signal.Signals(-status).name}; use --resume to go on")
        if status:
            raise self.make_error(f"ended with status {status}: {log.error_message or log.last_line}")
        if log.iteration < self.iterations:
            raise self.make_error(f"ended after {len(log.losses)} iterations, short of iteration {self.iterations}")
        raise self.make_error("left a half-written checkpoint; check the free disk space, then use --resume")

    def increase_subdivisions(self) -> None:
        net = self.sections[0]
        batch, subdivisions = net.get_int("batch"), net.get_int("subdivisions", 1)
        # darknet would silently shrink a batch that its subdivisions do not divide.
        next_count = next((count for count in range(subdivisions + 1, batch + 1) if batch % count == 0), None)
        if next_count is None:
            raise self.make_error("ran out of GPU memory even with one image per pass; use a smaller --size or --model")
        logger.warning("darknet ran out of GPU memory; trying again with subdivisions=%d", next_count)
        net.set_options(subdivisions=next_count)


def iter_checkpoints(config: DarknetTrainingConfig, run: RunDirectory, last_iteration: int) -> Iterator[Checkpoint]:
    """Resume from the checkpoint at `last_iteration`, yielding complete checkpoints while darknet runs."""
    driver = _Driver(config, run, last_iteration)
    yield from driver.recover_checkpoints()
    while driver.last_iteration < driver.iterations and (yield from driver.run_attempt()):
        driver.increase_subdivisions()
