"""Reading a served survey, and operating its page."""

import json
import urllib.error
import urllib.request

from playwright.sync_api import expect

from codebrim_tools.survey.opening import connect_store
from codebrim_tools.survey.reading import read_survey

MARKUP_TEXT = '=1+1 </script><img src=x onerror="window.hacked=1">'
MARKUP_NAME = "girder/<script>é #1.jpg"
IMAGE_SIZE = 1200, 900
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def send_request(url, body=None, **headers):
    """Returns the status and the content. It uses no proxy."""
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def read_stored_survey(directory):
    with connect_store(directory) as store:
        return read_survey(store)


def read_items(directory):
    return {number: item for number, (_, item) in read_stored_survey(directory).items_by_number.items()}


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_view(page, name):
    get_button(page.get_by_role("navigation", name="Views"), name).click()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_finding(page, number):
    expect(page.locator("#finding-title")).to_have_text(f"No. {number}")


def wait_until_saved(page):
    expect(page.locator("#save-state")).to_have_text("Saved")


def show_whole_image(page):
    """Returns a function from a pixel of the image to its position in the window."""
    get_button(page, "Whole image").click()
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    frame, (width, height) = page.locator(".host").bounding_box(), IMAGE_SIZE
    zoom = min(frame["width"] / width, frame["height"] / height)
    center_x, center_y = frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2
    return lambda x, y: (center_x + zoom * (x - width / 2), center_y + zoom * (y - height / 2))


def drag_mouse(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def drag_finger(page, start, end, last_event="touchEnd"):
    session = page.context.new_cdp_session(page)
    middle = [(first + second) / 2 for first, second in zip(start, end, strict=True)]
    for event, (x, y) in (("touchStart", start), ("touchMove", middle), ("touchMove", end)):
        session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": [{"x": x, "y": y}]})
    page.wait_for_timeout(200)  # lifting a moving finger starts a fling, and Chromium drops the tap that stops it
    session.send("Input.dispatchTouchEvent", {"type": last_event, "touchPoints": []})
