"""Downloads of pretrained weights: the only connections that the toolkit opens, each of them logged."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from codebrim_tools.storage.cache import get_cache_directory
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger

_HUB_FILE = "model.safetensors"
# By file name in the cache. A checksum applies to downloads, and not to a file that the user supplies.
SHA256_CHECKSUMS = {
    "resnet18.tv_in1k.safetensors": "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    "efficientnet_lite0.ra_in1k.safetensors": ("96c33bc4ce15e6f834b0f7da41d4bae33547fff1e88e0ba1e812a148693d5dd4"),
    "vit_small_patch14_dinov2.lvd142m.safetensors": (
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
    ),
    "vgg16.tv_in1k.safetensors": "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
}


@contextmanager
def _report_download(url: str, path: Path, alternative: str = "") -> Iterator[None]:
    """Log the download of `url`, and convert its failure to a CodebrimError that states the root cause."""
    logger.info("Downloading %s", url)
    try:
        yield
    except Exception as error:  # the clients raise the errors of several HTTP libraries, each wrapping the last
        root: BaseException = error
        while not isinstance(root, CodebrimError) and (wrapped := root.__cause__ or root.__context__):
            root = wrapped
        cause = "it is not the weights file" if isinstance(root, CodebrimError) else str(root).partition("\n")[0]
        fix = f"fetch it yourself and put it at {path}{alternative}"
        raise CodebrimError(f"{url}: the download failed ({cause or type(root).__name__}); {fix}") from error


def download_file(url: str, validate: Callable[[Path], object]) -> Path:
    """The cached copy of `url`. A download is kept only if it is complete and passes its checksum and `validate`."""
    path = get_cache_directory("weights") / url.rpartition("/")[2]
    if not path.exists():
        import pooch

        pooch.get_logger().setLevel("WARNING")
        with (
            tempfile.TemporaryDirectory(dir=path.parent) as directory,
            _report_download(url, path, ", or pass --weights"),
        ):
            downloader = pooch.HTTPDownloader(timeout=60, chunk_size=1 << 20)
            download = Path(
                pooch.retrieve(url, SHA256_CHECKSUMS.get(path.name), path.name, directory, None, downloader)
            )
            validate(download)
            download.replace(path)
    return path


def fetch_hub_weights(repository: str) -> Path:
    """The safetensors file of a Hugging Face `repository`. No connection is opened once it is cached."""
    manual_path = get_cache_directory("weights") / f"{repository.rpartition('/')[2]}.safetensors"
    if manual_path.exists():
        return manual_path
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached_path := try_to_load_from_cache(repository, _HUB_FILE), str):
        return Path(cached_path)
    import pooch

    with _report_download(f"https://huggingface.co/{repository}/resolve/main/{_HUB_FILE}", manual_path):
        path = Path(hf_hub_download(repository, _HUB_FILE))
        if (expected := SHA256_CHECKSUMS.get(manual_path.name)) and (actual := pooch.file_hash(str(path))) != expected:
            path.resolve().unlink()  # or the next call would find it in the Hub's cache
            raise ValueError(f"its SHA256 hash is {actual}, expected {expected}")
    return path
