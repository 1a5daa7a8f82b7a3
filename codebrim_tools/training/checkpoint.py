"""The checkpoint type of both detector engines."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Checkpoint:
    """A complete weights file, with the (iteration, loss) points since the previous checkpoint."""

    iteration: int
    weights: Path
    losses: list[tuple[int, float]]
    is_final: bool
