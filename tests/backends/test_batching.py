"""Dynamic batching, and the default device of a job."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import write_image

from codebrim_tools.backends.batching import DynamicBatcher
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.inference import device_selection
from codebrim_tools.inference.detector import Detector
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.storage.sources import FileRef


def test_concurrent_callers_share_batches_of_one_size():
    batches, is_running, may_finish = [], threading.Event(), threading.Event()

    def run_batch(rows):
        batches.append(rows.tolist())
        is_running.set()
        may_finish.wait(10)
        return [rows * 10]

    batcher = DynamicBatcher(run_batch, 4)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(batcher, np.array([0]))]
        is_running.wait(10)
        futures += [pool.submit(batcher, np.array([index, index + 1])) for index in (1, 3, 5)]
        while len(batcher._pending) < 6:
            may_finish.wait(0.001)
        may_finish.set()
        assert [future.result()[0].tolist() for future in futures] == [[0], [10, 20], [30, 40], [50, 60]]
    assert [(len(batch), len(set(batch))) for batch in batches] == [(4, 1), (4, 4), (4, 2)]


def test_an_error_reaches_the_caller_and_later_batches_still_run():
    batcher = DynamicBatcher(lambda rows: [np.array([1 // int(row) for row in rows])], 2)
    with pytest.raises(ZeroDivisionError):
        batcher(np.array([1, 0]))
    assert batcher(np.array([1, 2, 1]))[0].tolist() == [1, 0, 1]


def test_operation_count_equals_darknets():
    """darknet prints `Total BFLOPS 6.910` for yolov4-tiny with 80 classes, which includes 0.003 of pooling."""
    graph = build_graph(generate_cfg("yolov4-tiny", 80, 416))
    assert 2 * device_selection.count_macs(graph) == pytest.approx(6.907e9, rel=1e-3)


@pytest.mark.parametrize(
    ("image_size", "image_count", "core_count", "requested", "expected"),
    [
        ((64, 64), 1142, 16, None, "cpu"),
        ((64, 64), 1142, 2, None, None),
        ((64, 64), 100, 2, None, "cpu"),
        ((640, 640), 100, 2, None, None),
        ((64, 64), 0, 2, None, "cpu"),
        ((64, 64), 1, 2, "cuda", "cuda"),
    ],
    ids=["many cores", "few cores", "few images", "tiles", "no images", "requested device"],
)
def test_only_a_large_job_defaults_to_the_gpu(
    tmp_path, monkeypatch, image_size, image_count, core_count, requested, expected
):
    monkeypatch.setattr(device_selection, "may_have_gpu", lambda: True)
    monkeypatch.setattr(device_selection, "count_cores", lambda: core_count)
    predictor = Predictor(("Crack",), Detector(build_graph(generate_cfg("yolov4-tiny", 1, 416)), None), [0.5], tile=128)
    write_image(path := Path(tmp_path, "a.jpg"), image_size)
    loaded = device_selection.load_for_job(
        lambda options: replace(predictor, identity=options.device),
        InferenceOptions(device=requested),
        [FileRef.from_path(path)] * image_count,
    )
    assert loaded.identity == expected
