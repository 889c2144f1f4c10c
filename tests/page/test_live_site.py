"""The live view of a server that has cameras, zones and alerts."""

import tomllib

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.alerts.gate import GateSite
from tests.alerts.receivers import free_port
from tests.page.driving import HOSTILE, PHONE

DESKTOP = {"viewport": {"width": 1280, "height": 800}}


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    alerts = f"snapshots = 'shots'\nwebhook = 'http://127.0.0.1:{free_port()}/'\n"
    with GateSite(folder, alerts, HOSTILE) as site:
        yield site


@pytest.fixture
def live(page, site):
    page.goto(f"{site.url}/live")
    expect(page.locator(".tile img").first).to_be_visible()
    yield page
    site.write(site.cameras, site.more)


def test_alerts_are_listed_with_their_snapshots_and_children(live, site):
    expect(live.locator(".tile h2")).to_have_text("gate")
    site.walk(*range(6, 13))
    expect(live.locator(".what")).to_have_text(["gate: red entered yard", "gate: red crossed door, going in"])
    expect(live.locator(".detail").first).to_contain_text(f"%, with {HOSTILE} ")
    expect(live.locator(".counts")).to_have_text("yard: 1 inside, 1 entered door: 1 in, 0 out")
    expect(live.locator("#receivers")).to_contain_text("The webhook fails: Connection refused. Alerts waiting: 2.")
    expect(live.locator("#alert-list img")).to_have_count(2)
    live.get_by_role("button", name="Enlarge the snapshot of gate: red entered yard").click()
    assert live.locator("#large img").bounding_box()["width"] > 1000
    expect(live.locator("#editor")).to_be_hidden()
    live.keyboard.press("Escape")
    expect(live.locator("#alert-list img")).to_have_count(2)


def draw(page, kind, *points):
    page.get_by_role("button", name=f"Draw a {kind}").click()
    box = page.locator("#large").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(16 / 9, abs=0.01)  # the picture fills it
    for x, y in points:
        page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"], delay=60)


@pytest.mark.parametrize("page", [DESKTOP, PHONE], ids=["desktop", "phone"], indirect=True)
def test_clicks_give_toml_that_the_server_takes(live, site):
    live.get_by_role("button", name="Enlarge gate").click()
    draw(live, "zone", (0.1, 0.2), (0.4, 0.2), (0.9, 0.9))
    live.get_by_role("button", name="Undo").click()
    expect(live.get_by_role("button", name="Copy")).to_be_disabled()
    draw(live, "line", (0.25, 0.005), (0.3, 0.995))
    line = live.locator("#toml").text_content()
    draw(live, "zone", (0.1, 0.2), (0.4, 0.2), (0.005, 0.8))
    live.get_by_label("Name").fill('my "shed"')
    live.get_by_role("button", name="Copy").click()
    zone = live.evaluate("getSelection().toString()")
    table = tomllib.loads(f"{line}\n{zone}")
    assert np.ravel(table["lines"]["line"]) == pytest.approx([0.25, 0, 0.3, 1], abs=0.006)
    assert np.ravel(table["zones"]['my "shed"']) == pytest.approx([0.1, 0.2, 0.4, 0.2, 0, 0.8], abs=0.006)
    live.keyboard.press("Escape")
    site.write(site.cameras, f"{line}\n{zone}\n{site.more}")
    expect(live.locator(".counts")).to_contain_text('my "shed": 0 inside')


def test_a_bad_file_shows_its_line_and_a_dead_camera_its_fault(live, site):
    site.write(site.cameras, f"fsp = 5\n{site.more}")
    expect(live.locator("#file-error")).to_contain_text("line 4: unknown key")
    expect(live.locator("#server")).to_have_text("1 of 1 live")
    site.write({"attic": f"rtsp://127.0.0.1:{free_port()}/main"} | site.cameras, site.more)
    expect(live.locator("#file-error")).to_be_hidden()
    expect(live.locator(".tile h2")).to_have_text(["attic", "gate"])
    expect(live.locator(".tile .notice").first).to_contain_text("check the port, and that the camera is on")
