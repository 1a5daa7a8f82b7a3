import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from builders import SMALL_CFG, write_synthetic_dataset
from filelock import FileLock

from codebrim_tools import api
from codebrim_tools.cli.main import main
from codebrim_tools.storage.download import fetch_hub_weights

REAL_DARKNET = os.environ.pop("DARKNET", None)  # visible only through the `real_darknet` fixture


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers inherit these before they import a numerical library
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
    os.environ["PYTHONFAULTHANDLER"] = "1"  # for subprocesses; pytest's own plugin enables it in this process


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CODEBRIM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the reference data in ../shared/data")
    return path


@pytest.fixture(scope="session")
def real_darknet():
    if not REAL_DARKNET:
        pytest.skip("set $DARKNET to a build of AlexeyAB's darknet")
    return str(Path(REAL_DARKNET).resolve())


@pytest.fixture(scope="session")
def darknet_double(tmp_path_factory):
    path = tmp_path_factory.mktemp("bin") / "darknet"
    path.write_text(f"#!{sys.executable} -S\n" + Path(__file__).with_name("darknet_double.py").read_text())
    path.chmod(0o755)
    return str(path)


@pytest.fixture(params=["darknet_double", "real_darknet"])
def darknet(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process. Returns (status, stdout, stderr)."""

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_failing_command(run_cli):
    """Run a command that must end with one line of error and status 2. Returns that line."""

    def run_command(*arguments):
        status, _, stderr = run_cli(*arguments)
        lines = [line for line in stderr.splitlines() if line.startswith("error:")]
        assert status == 2, stderr
        assert lines == stderr.splitlines()[-1:]
        return lines[0]

    return run_command


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that builds a fixture path once for all xdist workers.

    $CODEBRIM_TEST_FIXTURES names a directory that keeps these paths across sessions; empty it to rebuild them.
    """
    base = tmp_path_factory.getbasetemp()
    default_root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = Path(os.environ.get("CODEBRIM_TEST_FIXTURES") or default_root / "fixtures").resolve()

    def build_path(key, name, build):
        directory, completion_marker = root / key, root / f"{key}.complete"
        with FileLock(root / f"{key}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # left by an interrupted build
                directory.mkdir()
                build(directory / name)
                completion_marker.touch()
        return directory / name

    return build_path


@pytest.fixture(scope="session")
def small_cfg(build_once):
    return build_once("small_cfg", "small.cfg", lambda path: path.write_text(SMALL_CFG))


@pytest.fixture(scope="session")
def synthetic_dataset(build_once):
    return build_once("synthetic_dataset", "My Drive/set 1 (é)", write_synthetic_dataset)


@pytest.fixture(scope="session")
def trained_run(build_once, synthetic_dataset, small_cfg):
    """A finished run of the built-in engine, without a verifier. Read-only."""

    def train_detector(run):
        options = api.TrainOptions(model=str(small_cfg), iterations=500, lr=0.01, device="cpu")
        api.train(synthetic_dataset, run, options)

    return build_once("trained_run", "run 1 (é)", train_detector)


@pytest.fixture(scope="session")
def verified_run(build_once, synthetic_dataset, trained_run):
    """`trained_run` with a verifier and a report, built without a network connection. Read-only."""

    def train_verifier(run):
        fetch_hub_weights("timm/vgg16.tv_in1k")
        shutil.copytree(trained_run, run)
        connection_attempts = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket.socket, "connect", lambda *arguments: connection_attempts.append(arguments))
            patch.setattr(socket, "getaddrinfo", lambda *arguments, **_: connection_attempts.append(arguments))
            status = main(["run", str(synthetic_dataset), "--out", str(run), "--resume", "--verifier-minutes", "0.05"])
        assert (status, connection_attempts) == (0, [])

    return build_once("verified_run", "verified", train_verifier)


@pytest.fixture
def release_files(tmp_path, monkeypatch):
    """Unpack the models and images of fixtures/f1eaa75 into the working directory, which is `tmp_path`."""
    shutil.unpack_archive(Path(__file__).parent / "fixtures/f1eaa75/files.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def survey(tmp_path, synthetic_dataset):
    for index, name in enumerate(["a.jpg", "deck/a.jpg", "=1+1.jpg", "<script>é.jpg"]):
        (tmp_path / "survey/deck").mkdir(parents=True, exist_ok=True)
        shutil.copy(synthetic_dataset / f"images/p{index:03d}.jpg", tmp_path / "survey" / name)
    return tmp_path / "survey"
