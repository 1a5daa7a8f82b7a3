import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import huggingface_hub
import pytest

from codebrim_tools.storage import download
from codebrim_tools.system.errors import CodebrimError


@pytest.fixture
def url(tmp_path, monkeypatch):
    """The URL of tmp_path/model.bin on a local server."""
    monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/model.bin"
        server.shutdown()


def test_only_a_download_with_the_pinned_checksum_is_cached(tmp_path, monkeypatch, url):
    monkeypatch.setitem(download.SHA256_CHECKSUMS, "model.bin", hashlib.sha256(b"weights").hexdigest())
    with pytest.raises(CodebrimError, match=r"failed \(404"):
        download.download_file(url, str)
    (tmp_path / "model.bin").write_bytes(b"corrupt")
    with pytest.raises(CodebrimError, match="SHA256"):
        download.download_file(url, str)
    assert not list((tmp_path / "cache/weights").iterdir())
    (tmp_path / "model.bin").write_bytes(b"weights")
    assert download.download_file(url, str).read_bytes() == b"weights"


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEBRIM_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)


def test_a_failed_hub_download_reports_the_root_cause(monkeypatch, empty_caches):
    def fail_download(*_):
        raise FileNotFoundError("not in the local cache") from OSError("certificate verify failed\nDetails")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(CodebrimError, match=r"failed \(certificate verify failed\).*model\.safetensors$"):
        download.fetch_hub_weights("owner/model")


def test_a_hub_download_with_another_checksum_is_deleted(tmp_path, monkeypatch, empty_caches):
    (blob_path := tmp_path / "content").write_bytes(b"corrupt")
    (tmp_path / "link").symlink_to(blob_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: tmp_path / "link")
    with pytest.raises(CodebrimError, match="SHA256"):
        download.fetch_hub_weights("timm/vgg16.tv_in1k")
    assert not blob_path.exists()
