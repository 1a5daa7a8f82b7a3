import os
import shutil
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
from builders import write_image
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from predictor_double import SPALL_COLOR, install_predictor_double
from review_driver import MARKUP_NAME, MARKUP_TEXT

from codebrim_tools import api
from codebrim_tools.server.serving import start_server

OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
TIMEOUT_MS = 60_000


def render_surface(width, seed):
    noise = np.random.default_rng(seed).normal(size=(900, width)).astype(np.float32)
    return np.dstack([np.clip(180 + 90 * cv2.GaussianBlur(noise, (0, 0), 4), 150, 210)] * 3).astype(np.uint8)


def write_survey(root):
    """Findings 1 and 4 are one crack, and 2, 3 and 5 are spalls. The girder has a crack that the model misses."""
    deck, girder = render_surface(1800, seed=0), render_surface(1200, seed=1)
    deck[399:401, 300:1700] //= 8
    deck[80:160, 100:200] = deck[650:850, 100:500] = girder[300:400, 400:800] = SPALL_COLOR
    girder[699:702, 200:900] = 5, 5, 255
    for index, (name, pixels) in enumerate([("deck/1.jpg", deck[:, :1200]), ("deck/2.jpg", deck[:, 600:])]):
        exif = Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48.0, 0.0, 0.0), 3: "E", 4: (11.0, 0.0, float(index))}
        write_image(root / "photos" / name, pixels=pixels, subsampling=0, exif=exif)
    write_image(root / "photos" / MARKUP_NAME, pixels=girder, subsampling=0)
    write_image(root / "photos/pier.jpg", pixels=render_surface(300, seed=2)[:200])
    with pytest.MonkeyPatch.context() as patch:
        install_predictor_double(patch)
        api.detect("starter", root / "photos", root / "out", structure=MARKUP_TEXT, inspector="Ana")


@pytest.fixture(scope="session")
def survey_template(tmp_path_factory):
    write_survey(root := tmp_path_factory.mktemp("review"))
    return root


@pytest.fixture
def directory(tmp_path, survey_template):
    return shutil.copytree(survey_template, tmp_path / "copy #1 é") / "out"


@pytest.fixture
def server(directory):
    with start_server(directory, port=0) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium or google-chrome on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*OFFLINE_FLAGS, "--disable-gpu"])


@pytest.fixture
def open_page(browser):
    """Opens a URL in a new profile, or `beside` another page.

    It fails the test on a script error, on a request to another host, and if a name has become markup.
    """
    contexts, errors = [], []

    def open_url(url, beside=None, **options):
        context = beside.context if beside else browser.new_context(reduced_motion="reduce", **options)
        contexts.append(context)
        page, hosts = context.new_page(), ("", urlsplit(url).netloc)
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: urlsplit(request.url).netloc in hosts or errors.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        page.get_by_role("main").wait_for()
        return page

    yield open_url
    for context in set(contexts):
        errors += [page.url for page in context.pages if page.locator("img[src=x]").count()]
        context.close()
    assert not errors
