"""A detector on disk: .cfg, .weights and .names, whichever engine trained it."""

from dataclasses import dataclass
from pathlib import Path

from codebrim_tools.darknet_cfg.graph import Graph, build_graph
from codebrim_tools.darknet_cfg.text import Section, format_cfg, parse_cfg
from codebrim_tools.darknet_cfg.weights import Weights, read_weights
from codebrim_tools.storage.files import compute_digest, compute_file_digest
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.system.errors import CodebrimError


@dataclass(frozen=True)
class DarknetModel:
    sections: list[Section]
    graph: Graph
    weights: Weights
    classes: tuple[str, ...]
    digest: str  # of the cfg and the weights


def _require_file(path: Path, flag: str) -> FileRef:
    if not path.is_file():
        raise CodebrimError(f"{path}: no such file; put it there, or name another with {flag}")
    return FileRef.from_path(path)


def read_cfg(path: Path, flag: str = "--cfg") -> list[Section]:
    return parse_cfg(_require_file(path, flag).read_text(), str(path))


def read_model(weights: Path, cfg: Path | None = None, names: Path | None = None) -> DarknetModel:
    """`cfg` and `names` default to the files of the same stem beside `weights`."""
    if not weights.is_file():
        raise CodebrimError(f"{weights}: no such run directory or .weights file; check the path")
    cfg = cfg or weights.with_suffix(".cfg")
    return build_model(read_cfg(cfg), weights, names, str(cfg))


def build_model(
    sections: list[Section], weights: Path, names: Path | None = None, cfg: str = "the cfg"
) -> DarknetModel:
    """The model of the parsed cfg `sections`. `cfg` names it in error messages."""
    graph, names = build_graph(sections), names or weights.with_suffix(".names")
    classes = tuple(_require_file(names, "--names").read_class_names())
    if len(set(classes)) != len(classes) or len(classes) != graph.classes:
        raise CodebrimError(f"{names}: {len(set(classes))} different names, but {cfg} has {graph.classes} classes")
    digest = compute_digest((format_cfg(sections) + compute_file_digest(weights)).encode())
    return DarknetModel(sections, graph, read_weights(weights, graph), classes, digest)
