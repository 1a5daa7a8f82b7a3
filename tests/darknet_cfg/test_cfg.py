"""Generated cfgs, weights files, and starting weights."""

import http.server
import threading
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from builders import SMALL_CFG

from codebrim_tools.api import CodebrimError
from codebrim_tools.darknet_cfg import initialization
from codebrim_tools.darknet_cfg.anchors import fit_anchors
from codebrim_tools.darknet_cfg.architectures import ARCHITECTURES, generate_cfg, get_default_anchors
from codebrim_tools.darknet_cfg.graph import Shortcut, build_graph
from codebrim_tools.darknet_cfg.schedule import list_checkpoint_iterations, set_schedule
from codebrim_tools.darknet_cfg.text import format_cfg, parse_cfg
from codebrim_tools.darknet_cfg.weights import compute_file_size, encode_weights, read_weights
from codebrim_tools.modeling.yolo import YoloNetwork
from codebrim_tools.storage.download import fetch_hub_weights


@pytest.mark.parametrize(
    ("name", "classes", "size", "heads"),
    [
        ("yolov4", 5, 256_102_140, [139, 150, 161]),
        ("yolov4", 80, 257_717_640, [139, 150, 161]),
        ("yolov4-tiny", 5, 23_558_276, [30, 37]),
        ("yolov4-tiny", 80, 24_251_276, [30, 37]),
    ],
)
def test_upstreams_sizes_and_layer_order(name, classes, size, heads):
    graph = build_graph(parse_cfg(format_cfg(generate_cfg(name, classes, 416))))
    assert compute_file_size(graph) == size
    assert [head.inputs[0] + 1 for head in graph.heads] == heads


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("activation=mish", "activation=gelu", "gelu"),
        ("[yolo]", "[region]", "region"),
        ("stride=2", "dilation=2", "dilation"),
        ("filters=8", "filters=eight", "not a number"),
        ("[yolo]\nmask=0", "[route]\nlayers=-9\n[yolo]\nmask=0", "earlier layers"),
    ],
)
def test_an_unsupported_value_is_an_error_that_names_its_line(old, new, cause):
    cfg = SMALL_CFG.replace(old, new, 1)
    line = cfg[: cfg.index(new)].count("\n") + 1 + ("route" in new)
    with pytest.raises(CodebrimError, match=f"my.cfg, line {line}: .*{cause}"):
        build_graph(parse_cfg(cfg, "my.cfg"))


def test_a_cfg_is_read_as_darknet_reads_it():
    unformatted = (
        SMALL_CFG.replace("\n", " \r\n# note\n").replace("=", " = ").replace("classes = 5", "classes=5\nclasses=9")
    )
    assert build_graph(parse_cfg(unformatted)) == build_graph(parse_cfg(SMALL_CFG))


def test_the_schedule_fits_the_run():
    sections = parse_cfg(
        SMALL_CFG.replace("[net]", "[net]\nburn_in=1000\nmax_batches=500500").replace(
            "pad=1", "pad=1\nstopbackward=800"
        )
    )
    set_schedule(sections, 1500)
    assert (sections[0].get_int("burn_in"), sections[0].get_numbers("steps")) == (100, [1200, 1350])
    assert sections[1].get_int("stopbackward") == 2
    sections[0].set_options(burn_in=1000)
    set_schedule(sections, 1500)
    assert sections[0].get_int("burn_in") == 1000
    assert list_checkpoint_iterations(1500) == [300, 500, 700, 900, 1100, 1300, 1500]
    assert all(
        5 <= len(iterations := list_checkpoint_iterations(n)) <= 10 and iterations[-1] == n for n in range(25, 9000, 7)
    )


def test_a_cosine_schedule_is_kept_and_fitted():
    sections = parse_cfg(SMALL_CFG.replace("[net]", "[net]\npolicy=sgdr"))
    set_schedule(sections, 1500)
    assert (sections[0].options["policy"], sections[0].get_int("sgdr_cycle")) == ("sgdr", 1650)


def test_anchors_are_fitted_only_if_the_iou_improves():
    defaults = get_default_anchors("yolov4-tiny", 416)
    assert fit_anchors(np.repeat(defaults, 20, 0), defaults) == defaults
    bars = np.random.default_rng(0).uniform([150, 8], [400, 20], (300, 2))
    assert all(width > 7 * height for width, height in fit_anchors(bars, defaults))


def test_real_weights_are_written_back_byte_for_byte(shared_data):
    root = shared_data / "darknet-parity"
    graph = build_graph(parse_cfg((root / "model.cfg").read_text()))
    assert (
        encode_weights(read_weights(root / "model.weights", graph))[20:] == (root / "model.weights").read_bytes()[20:]
    )


def test_resnet18_in_darknet_layers_computes_what_timm_does():
    graph = build_graph(generate_cfg("yolov4-resnet18", 1, 448))
    path = fetch_hub_weights(ARCHITECTURES["yolov4-resnet18"].pretrained_source)
    last = [index for index, layer in enumerate(graph.layers) if isinstance(layer, Shortcut)][1]
    # A head after the first stage reads its output; the borders differ, since darknet pads with black.
    stage = replace(graph, layers=(*graph.layers[: last + 1], replace(graph.heads[0], inputs=(last,))))
    weights = initialization.convert_resnet_weights(path, graph)
    image = torch.rand(1, 3, 128, 128)
    reference = timm.create_model(
        "resnet18", pretrained=True, pretrained_cfg_overlay={"file": str(path)}, features_only=True
    )
    mean, std = (
        torch.tensor(values)[:, None, None] for values in (initialization.IMAGENET_MEAN, initialization.IMAGENET_STD)
    )
    with torch.no_grad():
        actual, expected = YoloNetwork(stage, weights).eval()(image)[0], reference.eval()((image - mean) / std)[1]
    assert torch.allclose(actual[..., 7:-7, 7:-7], expected[..., 7:-7, 7:-7], atol=1e-3)
    assert len(weights) == 20


def test_full_weights_for_other_classes_load_without_their_heads(tmp_path):
    coco, graph = (build_graph(generate_cfg("yolov4-tiny", classes, 416)) for classes in (80, 5))
    weights = initialization.create_random_weights(coco, 0)
    (tmp_path / "w").write_bytes(encode_weights(weights))
    loaded = initialization.read_partial_weights(tmp_path / "w", graph, "yolov4-tiny")
    assert weights.keys() - loaded.keys() == {29, 36}
    assert (loaded[35].kernel == weights[35].kernel).all()


@pytest.fixture
def weights_server(monkeypatch, tmp_path):
    """A local server in place of upstream's. Gives its settings, with the requests that it has had."""
    graph = build_graph(generate_cfg("yolov4-tiny", 5, 416))
    first = {index: weights for index, weights in initialization.create_random_weights(graph, 0).items() if index < 29}
    state = {"body": encode_weights(first), "status": 200, "missing": 0, "requests": 0, "graph": graph}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state["requests"] += 1
            self.send_response(state["status"])
            self.send_header("Content-Length", len(state["body"]) + state["missing"])
            self.end_headers()
            self.wfile.write(state["body"] if state["status"] == 200 else b"")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/yolov4-tiny.conv.29"
        monkeypatch.setitem(ARCHITECTURES, "yolov4-tiny", replace(ARCHITECTURES["yolov4-tiny"], pretrained_source=url))
        monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


def test_starting_weights_are_downloaded_once_and_announced(tmp_path, weights_server, synthetic_dataset, run_cli):
    status, _, errors = run_cli(
        "train", synthetic_dataset, "--out", tmp_path / "run", "--model", "yolov4-tiny", "--size", 32, "--iterations", 1
    )
    assert (status, "Downloading http://127.0.0.1" in errors) == (0, True)
    assert max(initialization.fetch_published_weights("yolov4-tiny", weights_server["graph"])) == 28
    assert weights_server["requests"] == 1


@pytest.mark.parametrize(
    "failure", [{"status": 404}, {"body": b"<html>Please sign in to continue</html>"}, {"missing": 1000}]
)
def test_a_failed_download_stops_the_run_and_says_where_the_file_goes(
    tmp_path, weights_server, synthetic_dataset, run_failing_command, failure
):
    weights_server |= failure
    message = run_failing_command("train", synthetic_dataset, "--out", tmp_path / "run", "--model", "yolov4-tiny")
    assert f"put it at {tmp_path / 'cache/weights/yolov4-tiny.conv.29'}" in message
    assert not (tmp_path / "run").exists()
    assert not list((tmp_path / "cache/weights").iterdir())
