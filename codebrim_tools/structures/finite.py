"""The check that every network's outputs pass before they become scores."""

from collections.abc import Iterable

import numpy as np

from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import NonFiniteOutputError


def build_non_finite_error(network: str, image_name: str) -> NonFiniteOutputError:
    return NonFiniteOutputError(
        f"{image_name}: not inspected, since the {network}'s outputs are NaN or infinite; "
        "use --device cpu if a GPU overflowed, or else replace the model"
    )


def require_finite_outputs(outputs: Iterable[Array], network: str, image_name: str) -> None:
    """Raise NonFiniteOutputError for NaN or infinity, which a threshold would otherwise turn into "no defect"."""
    if not all(np.isfinite(output).all() for output in outputs):
        raise build_non_finite_error(network, image_name)
