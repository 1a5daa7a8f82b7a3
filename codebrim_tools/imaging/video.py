"""Frames of a video, by presentation timestamp. Times are in seconds from the start, rounded to milliseconds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from codebrim_tools.imaging.file_types import VIDEO_SUFFIXES
from codebrim_tools.storage.sources import DirectorySource, FileRef
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import UnreadableImageError

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's messages would duplicate UnreadableImageError

_DECODING_TIME_SUFFIXES = (".avi", ".divx", ".asf", ".wmv")  # their timestamps include the decoder's delay
_MAX_DURATION_ERROR = 1.0  # seconds by which the stated duration of a complete video may exceed its last timestamp


def is_video(file: FileRef) -> bool:
    return file.name.lower().endswith(VIDEO_SUFFIXES)


@contextmanager
def _open_video(file: FileRef, decodes: bool = True) -> Iterator[Any]:
    """Without `decodes`, the capture only reads packets."""
    import cv2

    if not isinstance(file.source, DirectorySource):
        raise UnreadableImageError(f"{file}: a video is not read inside a zip; unpack it")
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    path, parameters = os.fsencode(os.path.abspath(str(file))), [] if decodes else [cv2.CAP_PROP_FORMAT, -1]
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, parameters)  # type: ignore[call-overload]
    try:
        if not (capture.isOpened() and capture.get(cv2.CAP_PROP_FPS) > 0):
            raise UnreadableImageError(f"{file}: empty, cut off, or not a video that FFmpeg reads")
        yield capture
    finally:
        capture.release()


def _grab_timestamps(capture: Any) -> Iterator[float]:
    """Grab each remaining frame or packet, and yield its timestamp: 0 if it has none."""
    import cv2

    while capture.grab():
        yield capture.get(cv2.CAP_PROP_POS_MSEC) / 1000


def list_frame_times(file: FileRef, interval_seconds: float) -> list[float]:
    """The time of the frame nearest to each multiple of `interval_seconds`, without repeats.

    For a truncated file, the last time has no frame, so that `read_frame` reports the truncation.
    """
    import cv2

    with _open_video(file, decodes=False) as capture:
        stated_count, frame_rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        packet_times = np.fromiter(_grab_timestamps(capture), float)
    if not len(times := np.unique(packet_times[packet_times >= 0])):  # an edit list hides those before 0
        raise UnreadableImageError(f"{file}: holds no video frame")
    frame_numbers = times * frame_rate
    is_on_grid = np.abs(frame_numbers - frame_numbers.round()).max() < 0.1
    if len(times) == 1:  # an elementary stream has no timestamps
        times = np.arange(len(packet_times)) / frame_rate
    elif is_on_grid and frame_numbers[-1] < len(packet_times):  # a constant rate; MPEG omits some timestamps
        times = np.arange(round(frame_numbers[-1]) + 1) / frame_rate
    targets = np.arange(0, times[-1] + 0.499 * np.diff(times[-2:]).min(initial=1 / frame_rate), interval_seconds)
    indices = np.unique(np.interp(targets, times, np.arange(len(times))).round(6).round().astype(int))
    missing_time = np.ceil((times[-1] + _MAX_DURATION_ERROR) / interval_seconds) * interval_seconds
    is_truncated = len(packet_times) < stated_count and missing_time < stated_count / frame_rate
    return np.round([*times[indices], *[missing_time] * int(is_truncated)], 3).tolist()


def _seek_before(capture: Any, timestamp: float) -> float | None:
    """Grab a frame at or before `timestamp` and return its timestamp; None if only reading from the start finds one.

    OpenCV seeks by counting frames at the average rate, which overshoots if the rate is variable.
    """
    import cv2

    margin = 0.0
    while margin < timestamp:
        capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * (timestamp - margin))
        if 0 < (actual := next(_grab_timestamps(capture), 0)) <= timestamp:
            return actual
        margin = 2 * margin + 0.25
    return None


def _decode_until(capture: Any, timestamp: float, actual: float) -> Array | None:
    """Decode on from the grabbed frame, which is at `actual`, to the first one at or after `timestamp`."""
    import cv2

    timestamps, frame_duration = _grab_timestamps(capture), 1 / capture.get(cv2.CAP_PROP_FPS)
    while actual < timestamp:
        if (following := next(timestamps, None)) is None:
            return None
        actual = following or actual + frame_duration
    is_read, frame = capture.retrieve()
    return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) if is_read else None


def read_frame(file: FileRef, seconds: float) -> Array:
    """The upright RGB frame at `seconds`, one of `list_frame_times`."""
    with _open_video(file) as capture:
        first_timestamp = next(_grab_timestamps(capture), 0)
        target = seconds + first_timestamp * file.name.lower().endswith(_DECODING_TIME_SUFFIXES)
        earliest, latest = target - 0.00051, target + 0.00051  # `seconds` is rounded
        actual = first_timestamp if first_timestamp >= earliest else _seek_before(capture, latest)
        frame = None if actual is None else _decode_until(capture, earliest, actual)
    if actual is None:
        with _open_video(file) as capture:
            frame = _decode_until(capture, earliest, next(_grab_timestamps(capture), 0))
    if frame is None:
        raise UnreadableImageError(f"{file}: has no readable frame at {seconds:g} s; it is cut off or damaged")
    return frame
