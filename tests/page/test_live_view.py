"""The live view in a browser."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from darkserve.api.live_view import LiveView
from tests.page.driving import HOSTILE, PHONE
from tests.serve.running import until
from tests.view.rig import SIZE, Rig, boxed_column

DESKTOP = {"viewport": {"width": 1280, "height": 800}}


@pytest.fixture
def rig(detector_cfg, request):
    with Rig(detector_cfg, key=getattr(request, "param", "")) as rig:
        yield rig


def expect_box(tile, column):
    until(lambda: boxed_column(tile.locator(".screen").screenshot()) == column)


@pytest.mark.parametrize("page", [DESKTOP, PHONE], ids=["desktop", "phone"], indirect=True)
def test_boxes_move_and_states_follow(page, rig):
    rig.statuses[1].source, rig.statuses[1].error = HOSTILE + "long" * 40, HOSTILE
    rig.show(0, 0)
    page.goto(rig.view.url)
    door, other = page.locator(".tile").nth(0), page.locator(".tile").nth(1)
    for column in 0, 2, 3:
        rig.show(0, column)
        expect_box(door, column)
    expect(page.locator(".state")).to_have_text(["Live", "Connecting"])
    expect(page.locator("#server")).to_have_text("1 of 2 live")
    expect(door.locator(".rate")).to_contain_text("fps · 4 run · 0 dropped")
    expect(other.locator("h2")).to_contain_text(HOSTILE)
    expect(other.locator(".notice")).to_have_text(HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    rig.close()
    expect(page.locator("#notice")).to_contain_text("The run has ended")
    expect(page.locator(".state")).to_have_text(["Unknown"] * 2)


def test_many_sources_all_play_and_only_those_on_the_screen_are_drawn(page, detector_cfg):
    with Rig(detector_cfg, [f"camera {number}" for number in range(40)]) as many:
        for number in range(40):
            many.show(number, 1)
        page.goto(many.view.url)
        expect_box(page.locator(".tile").nth(7), 1)  # more than a browser has connections
        assert many.conversions < 20
        expect_box(page.locator(".tile").nth(39), 1)


@pytest.mark.parametrize("rig", ["clé"], indirect=True)
def test_the_page_asks_for_the_key(page, rig):
    rig.show(0, 2)
    page.goto(rig.view.url)
    for key, hint in ("wrong", "asks for its key"), ("clé", "not this view's key"):
        expect(page.locator("#key-hint")).to_contain_text(hint)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect_box(page.locator(".tile").first, 2)
    expect(page.locator("#key-form")).to_be_hidden()


@contextmanager
def playing(rig):
    """Stream 0, at 20 frames a second."""
    stop = threading.Event()

    def play():
        while not stop.wait(0.05):
            rig.show(0, 1)

    with ThreadPoolExecutor() as pool:
        pool.submit(play)
        try:
            yield
        finally:
            stop.set()


@pytest.mark.parametrize("page", [DESKTOP, PHONE], ids=["desktop", "phone"], indirect=True)
def test_a_slow_click_enlarges_a_playing_picture_and_escape_ends_that(page, rig):
    with playing(rig):
        page.goto(rig.view.url)
        button = page.get_by_role("button", name="Enlarge rtsp://door/live")
        expect(page.get_by_role("button", name="Enlarge yard.mp4")).to_be_visible()
        expect(button.locator("img")).to_be_visible()
        small = button.bounding_box()
        button.hover()
        page.mouse.down()
        pressed = button.locator("img").get_attribute("src")
        expect(button.locator("img")).not_to_have_attribute("src", pressed)
        page.mouse.up()
        large = page.locator("#large")
        expect(large.locator("img")).to_have_js_property("naturalWidth", SIZE[0])
        assert large.bounding_box()["width"] > 1.9 * small["width"]
        expect(page.locator("#editor")).to_be_hidden()  # zones are for the server's cameras
        page.keyboard.press("Escape")
        expect(large).to_be_hidden()
        expect(button).to_be_focused()
        expect_box(page.locator(".tile").first, 1)


def test_a_stale_picture_says_its_age_and_the_dot_is_green_only_if_all_are_live(page, rig):
    def dot():
        colour = page.evaluate("getComputedStyle(document.getElementById('server'), '::before').backgroundColor")
        return [int(part) for part in re.findall(r"\d+", colour)]

    page.clock.install()
    rig.show(0)
    rig.show(1)
    page.goto(rig.view.url)
    expect(page.locator(".tile img")).to_have_count(2)
    dots = [dot()]
    for stream in 0, 1:
        rig.statuses[stream].state = "connecting"
        expect(page.locator("#server")).to_have_text(f"{1 - stream} of 2 live")
        dots.append(dot())
    assert [green > red for red, green, _ in dots] == [True, False, False] and dots[1] != dots[2]
    expect(page.locator(".age").first).to_have_text(re.compile(r"This picture is \d+ s old"))
    rig.close()
    expect(page.locator("#server")).to_have_text("No connection")
    page.clock.fast_forward("10:00")
    expect(page.locator(".age")).to_have_text(["This picture is 10 min old"] * 2)


@pytest.mark.parametrize("rig", ["key"], indirect=True)
def test_the_page_keeps_checking_while_it_asks_for_the_key(page, rig):
    page.goto(rig.view.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("half")
    with page.expect_response("**/healthz"):
        pass
    page.keyboard.type(" typed")
    expect(page.get_by_label("API key")).to_have_value("half typed")
    rig.close()
    expect(page.locator("#server")).to_have_text("No connection")
    with LiveView(rig.view.url.removeprefix("http://"), lambda: rig.statuses):  # now with no key
        expect(page.locator("#server")).to_have_text("0 of 2 live")
        expect(page.locator("#key-form")).to_be_hidden()
