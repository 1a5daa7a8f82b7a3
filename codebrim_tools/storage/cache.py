"""The cache directory."""

import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from codebrim_tools.storage.files import compute_digest
from codebrim_tools.system.errors import CodebrimError


def get_cache_directory(name: str) -> Path:
    """A writable subdirectory of the cache, which only its owner can read. All of it may be deleted between commands.

    If the cache is read-only or full, this is a temporary directory with links to the files that the cache holds.
    """
    from platformdirs.unix import Unix  # the documented location is ~/.cache on every platform

    directory = Path(os.environ.get("CODEBRIM_CACHE") or Unix("codebrim-tools").user_cache_dir) / name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"\0")
    except OSError:
        fallback = Path(_get_temporary_cache().name, compute_digest(os.fsencode(directory)))
        with suppress(OSError):  # the fallback exists already, or the cache cannot be listed
            fallback.mkdir()
            for path in directory.absolute().iterdir():
                (fallback / path.name).symlink_to(path)
        return fallback
    return directory


def create_temporary_array(shape: tuple[int, ...], dtype: Any) -> Any:
    """An array in an unnamed file, so it need not fit in memory and a kill leaves nothing.

    The file is in the cache, or in the system's temporary directory if the cache has too little free space.
    """
    import numpy as np

    cache_directory, byte_count = get_cache_directory("scratch"), int(np.prod(shape)) * np.dtype(dtype).itemsize
    for directory in (cache_directory, tempfile.gettempdir()):
        if byte_count <= shutil.disk_usage(directory).free:  # writing to a mapped file on a full disk ends the process
            with tempfile.TemporaryFile(dir=directory) as file:
                return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
    raise CodebrimError(f"{cache_directory}: {byte_count / 1e9:.1f} GB are needed; free them, or set $CODEBRIM_CACHE")


@cache
def _get_temporary_cache() -> "tempfile.TemporaryDirectory[str]":
    """Deleted when the process exits."""
    return tempfile.TemporaryDirectory(prefix="codebrim-tools-", ignore_cleanup_errors=True)
