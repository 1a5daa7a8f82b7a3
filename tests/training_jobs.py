"""Short runs of the built-in training loop, without a run directory or checkpoint scoring."""

from dataclasses import replace
from pathlib import Path

from builders import SMALL_CFG

from codebrim_tools.backends.distributed import ProcessGroup
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import create_random_weights
from codebrim_tools.darknet_cfg.schedule import set_schedule
from codebrim_tools.darknet_cfg.text import parse_cfg, parse_options
from codebrim_tools.training.detector import trainer


def build_sections(net="", yolo="", first_layer=""):
    """SMALL_CFG, with the space-separated `key=value` pairs of each argument overriding that section's keys."""
    sections = parse_cfg(SMALL_CFG)
    for section, pairs in ((sections[0], net), (sections[-1], yolo), (sections[1], first_layer)):
        section.set_options(**parse_options(pairs))
    return sections


def build_config(sections, iterations=2, **changes):
    set_schedule(sections, iterations)
    graph = build_graph(sections)
    config = trainer.DetectorTrainingConfig(
        graph, create_random_weights(graph, 0), frozenset(), 8, 0.01, iterations, None, 0, sections=sections
    )
    return replace(config, **changes)


def run_training(config, data_directory, output_directory, state=None):
    """The path of each checkpoint."""
    samples = read_dataset(data_directory).samples[:8]
    Path(output_directory).mkdir(exist_ok=True)
    return [
        checkpoint.weights
        for checkpoint in trainer.iter_checkpoints(config, samples, output_directory, state, "cpu", ProcessGroup())
    ]
