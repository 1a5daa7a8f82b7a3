"""The `[timm]` layer, on timm's tiny test models with random weights."""

from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch

from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import convert_resnet_weights, create_random_weights
from codebrim_tools.darknet_cfg.text import format_cfg, parse_cfg
from codebrim_tools.darknet_cfg.weights import encode_weights, read_weights
from codebrim_tools.modeling.timm_backbone import TimmBackbone, create_backbone_weights, describe_backbone
from codebrim_tools.modeling.yolo import YoloNetwork
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.training.options import TrainOptions, validate_train_options


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "test_mambaout"])
def test_network_survives_its_cfg_and_weights_files(tmp_path, name):
    graph = build_graph(parse_cfg(format_cfg(generate_cfg(describe_backbone(name), 2, 64))))
    network = YoloNetwork(graph, create_random_weights(graph, 0) | {0: create_backbone_weights(graph.backbone, 0)})
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    network(images)  # changes the batch norm statistics
    (tmp_path / "a.weights").write_bytes(encode_weights(network.export_weights()))
    heads = YoloNetwork(graph, read_weights(tmp_path / "a.weights", graph)).eval()(images)
    assert [head.shape[1:] for head in heads] == [head.shape for head in graph.heads]
    assert all(map(torch.equal, heads, network.eval()(images)))


def test_features_equal_those_of_the_timm_checkpoint(tmp_path):
    reference, layer = timm.create_model("test_resnet").eval(), describe_backbone("test_resnet")
    safetensors.torch.save_file(reference.state_dict(), path := tmp_path / "a.safetensors")
    backbone = TimmBackbone.from_weights(layer, create_backbone_weights(layer, 0, path)).eval()
    images, settings = torch.rand(1, 3, 64, 64), reference.pretrained_cfg
    mean, std = (torch.tensor(settings[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(backbone(images)[-1], reference.forward_features((images - mean) / std))
    with pytest.raises(CodebrimError, match="not timm weights for test_vit"):
        create_backbone_weights(describe_backbone("test_vit"), 0, path)


@pytest.mark.parametrize(
    ("model", "expected"),
    [("test_resnet", {"conv1", "bn1", "layer1"}), ("test_efficientnet", {"conv_stem", "bn1", "blocks"})],
)
def test_early_layers_are_frozen_with_their_statistics(model, expected):
    backbone = TimmBackbone(describe_backbone(model))
    backbone.freeze_layers(4)
    frozen = {name.split(".")[1] for name, parameter in backbone.named_parameters() if not parameter.requires_grad}
    assert frozen == expected
    norms = [module for module in backbone.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert [norm.training for norm in norms] == [norm.weight.requires_grad for norm in norms]
    assert norms[-1].training


@pytest.mark.parametrize("change", [{"layout": "0"}, {"name": "local-dir:models"}])
def test_layer_that_timm_does_not_have_is_refused(change):
    layer = describe_backbone("test_resnet")
    with pytest.raises(CodebrimError, match="timm"):
        TimmBackbone.from_weights(replace(layer, **change), create_backbone_weights(layer, 0))


def test_resnet34_is_written_as_darknet_layers(tmp_path):
    assert validate_train_options(TrainOptions(model="resnet34")).model == "yolov4-resnet34"
    reference, graph = (
        timm.create_model("resnet34", zero_init_last=False).eval(),
        build_graph(generate_cfg("yolov4-resnet34", 1, 64)),
    )
    safetensors.torch.save_file(reference.state_dict(), path := tmp_path / "a.safetensors")
    weights = convert_resnet_weights(path, graph)
    assert len(weights) == 36
    assert (weights[max(weights)].kernel == reference.layer4[2].conv2.weight.detach().numpy()).all()
