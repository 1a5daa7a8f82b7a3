"""Reading darknet's console output. It exits 0 after most failures, so only its output reveals them."""

import math
import re
from dataclasses import dataclass, field

from codebrim_tools.system.hardware import GPU_OUT_OF_MEMORY_PATTERN

_ALEXEYAB_PROGRESS = re.compile(r"(?<![\d/.])(\d{1,12}): (\S+), (\S+) avg loss, \S+ rate")
_HANK_AI_PROGRESS = re.compile(r"^(\d{1,12}): loss=\s*(\S+), avg loss=\s*(\S+),")
_ESCAPES = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\x1b\][^\x07]*|\x07")  # colors, cursor movements and window titles
_IGNORED_LINE = re.compile(r"\s*(v3 \(|total_bbox|Loaded:|$)")
_FAILURE_PATTERNS = (
    (re.compile(r"Can't open label file[^:]*: (.*)"), "could not open the label file {}"),
    (re.compile(r"Failed to infer label file name[^:]*:?(.*)"), "found no label file for {}"),
    (re.compile(r"Cannot load image (.*)"), "could not load the image {}"),
    (re.compile(r"Wrong annotation: (.*)"), "refused a label: {}"),
    (re.compile(r"Couldn't open file: (.*)"), "could not open {}"),
    (re.compile(r'failed to open annotation file "(.*)"'), "could not open the label file {}"),
    (re.compile(r'(?:image filename does not exist:|failed to load image file) "(.*)"'), "could not load the image {}"),
)
_OUT_OF_MEMORY = re.compile(
    f"Try (to set|increasing) subdivisions|CUDA (memory allocation|malloc) failed|{GPU_OUT_OF_MEMORY_PATTERN}"
)
_BACKTRACE = re.compile(r"backtrace \(\d+ entries\)|\d+/\d+: ")


def strip_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def _parse_loss(text: str) -> float:
    """Microsoft's C runtime prints NaN as `-nan(ind)` or `-1.#IND`."""
    return math.nan if re.fullmatch(r"-?(nan\(\w*\)|1\.#\w+)", text) else float(text)


@dataclass
class TrainingLog:
    """The parsed output of one darknet process."""

    losses: dict[int, float] = field(default_factory=dict)  # darknet's running average, by iteration
    iteration: int = 0
    saves_checkpoints: bool = False
    out_of_memory: bool = False
    failure: str | None = None  # the first one
    error_message: str = ""  # of darknet's fatal error, if it reported one
    last_line: str = ""
    _partial_line: str = ""

    def feed(self, text: str) -> None:
        """Take the next chunk of output, which may end inside a line."""
        *lines, self._partial_line = re.split(r"[\r\n]", self._partial_line + text)
        for line in lines:
            if not _IGNORED_LINE.match(line) or "avg loss" in line:
                self._parse_line(strip_escapes(line).strip())

    def _parse_line(self, line: str) -> None:
        if match := _ALEXEYAB_PROGRESS.search(line) or _HANK_AI_PROGRESS.search(line):
            try:
                loss, average = map(_parse_loss, match.groups()[1:])
            except ValueError:  # stdout and stderr are interleaved within the line
                return
            if math.isfinite(loss + average):
                self.iteration = int(match[1])
                self.losses[self.iteration] = average
            elif not self.failure:
                self.failure = f"reached a loss of NaN at iteration {match[1]}; train again with a lower --lr"
            return
        self.saves_checkpoints |= "Weights are saved after:" in line
        self.out_of_memory |= bool(_OUT_OF_MEMORY.search(line))
        if "Darknet error location:" in self.last_line and not self.error_message:
            self.error_message = line.rsplit(": ", 1)[0]  # perror() appends the text of an unrelated errno
        if line.startswith("* Error message:") and not self.error_message:  # hank-ai's
            self.error_message = line.partition(":")[2].strip()
        if line and not _BACKTRACE.match(line):
            self.last_line = line
        for pattern, cause in _FAILURE_PATTERNS:
            if not self.failure and (match := pattern.search(line)):
                self.failure = cause.format(match[1].strip())
