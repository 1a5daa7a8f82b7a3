"""The logger and the progress bars."""

import logging
from typing import Any

logger = logging.getLogger("codebrim_tools")


def create_progress_bar(description: str, total: float, **options: Any) -> Any:
    from tqdm import tqdm

    return tqdm(desc=description, total=total, disable=None, leave=False, dynamic_ncols=True, **options)
