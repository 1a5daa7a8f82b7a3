"""Watching a training: TensorBoard event files and a user's callback."""

import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

TENSORBOARD_DIRECTORY = "tensorboard"


@dataclass(frozen=True)
class TrainingEvent:
    path: Path  # the run or classifier directory
    step: int  # a detector's iteration, or a classifier's epoch
    metrics: dict[str, float]  # by TensorBoard tag, as `train/loss` and `val/map`


TrainingCallback = Callable[[TrainingEvent], object]


def _encode_record(event: Event) -> bytes:
    """TFRecord framing: the length and the data, each followed by its checksum."""
    data = event.SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


class TrainingMonitor:
    """Reports the metrics of the training in `directory`, which starts or resumes after `completed_step`.

    It writes in the caller's thread: SummaryWriter's own thread blocks the training forever once a write has failed.
    """

    def __init__(self, directory: Path, completed_step: int, callback: TrainingCallback | None) -> None:
        self._directory, self._callback = directory, callback
        self._path = directory / TENSORBOARD_DIRECTORY / f"events.out.tfevents.{time.time_ns()}"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # At a START event, TensorBoard discards what an interrupted training logged after its last checkpoint.
        start = Event(step=completed_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._append_events([Event(file_version="brain.Event:2"), start])

    def _append_events(self, events: list[Event]) -> None:
        with self._path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                file.write(_encode_record(event))

    def report_metrics(self, metrics_by_step: dict[int, dict[str, float]]) -> None:
        events = []
        for step, metrics in metrics_by_step.items():
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
            events.append(Event(step=step, summary=Summary(value=values)))
        self._append_events(events)
        if self._callback:
            for step, metrics in metrics_by_step.items():
                self._callback(TrainingEvent(self._directory, step, metrics))
