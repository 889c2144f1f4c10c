"""What the page says and does while its server starts, stops, hangs or changes."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.networks import write_classifier, write_detector
from tests.page.driving import PHONE, expect_labels, pick
from tests.serve.running import Server, until


def expect_state(page, badge, notice=None):
    expect(page.locator("#server")).to_contain_text(badge)
    if notice:
        expect(page.get_by_role("alert")).to_contain_text(notice)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    else:
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_photo_waits_for_a_server_that_is_starting_or_gone(page, detector_cfg):
    with Server(detector_cfg, rigged=True, env={"RIG_SLOW_WARM": "1"}, wait=False) as server:
        server.wait_until_listening()
        page.goto(server.url)
        expect_state(page, "Not ready", "starting")
        pick(page)
        (server.folder / "warm").touch()
        expect_labels(page, "red", "green")
        expect_state(page, "Ready")
    page.get_by_label("Threshold").fill("0.4")
    page.get_by_role("button", name="Sample").click()
    expect_state(page, "No connection", "cannot be reached")
    with Server(write_detector(detector_cfg.parent, "other", labels="xyz"), "--port", server.port):
        expect_labels(page, "x", "y")
        expect_state(page, "Ready")


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_an_idle_page_notices_a_hung_or_stopped_server(page, detector_cfg):
    with Server(detector_cfg) as server:
        page.goto(server.url)
        pick(page)
        expect_labels(page, "red", "green")
        page.locator("#json").scroll_into_view_if_needed()
        expect(page.locator("header")).not_to_be_in_viewport()
        os.killpg(server.process.pid, signal.SIGSTOP)
        expect_state(page, "No connection", "does not answer")
        os.killpg(server.process.pid, signal.SIGCONT)
        expect_state(page, "Ready")
    expect_state(page, "No connection", "cannot be reached")


def test_an_idle_page_notices_a_hung_engine(page, detector_cfg):
    with Server(detector_cfg, rigged=True, env={"RIG_PATIENCE": "2"}) as server:
        page.goto(server.url)
        expect_state(page, "Ready")
        with server.stalled(executors=1):
            expect_state(page, "Not ready", "recovering")
        expect_state(page, "Ready")


def test_an_idle_page_follows_the_servers_models(page, tmp_path):
    write_detector(tmp_path / "first")
    with Server("--models", tmp_path, "--watch") as server:
        page.goto(server.url)
        pick(page)
        expect_labels(page, "red", "green")
        write_detector(tmp_path / "second")
        write_detector(tmp_path / "first", labels="xyz")
        expect(page.locator("#model option")).to_have_text(["first", "second"])
        expect_labels(page, "x", "y")


def check_now(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_the_picked_model_and_the_camera_outlast_a_restart(page, tmp_path):
    models = write_detector(tmp_path / "colours"), write_classifier(tmp_path / "hues")
    posted = []
    page.on("request", lambda request: request.method == "POST" and posted.append(request.url))
    page.context.grant_permissions(["camera"])
    with Server(*models) as server:
        page.goto(server.url)
        page.get_by_label("Model").select_option("hues")
        page.get_by_role("button", name="Camera").click()
        expect(page.locator("#summary")).to_have_text("Likeliest classes")
    with Server(*models, "--port", server.port, rigged=True, env={"RIG_SLOW_WARM": "1"}, wait=False) as server:
        server.wait_until_listening()
        until(lambda: server.get("/models").status_code != 503)
        assert server.states() == {"colours": "loading", "hues": "loading"}
        check_now(page)
        expect(page.locator("#model option:checked")).to_have_text("hues (loading)")
        expect(page.locator("#summary")).to_contain_text("Waiting for the model")
        (server.folder / "warm").touch()
        server.wait_until_ready()
        check_now(page)
        expect(page.locator("#summary")).to_have_text("Likeliest classes")
        expect(page.get_by_role("button", name="Stop camera")).to_be_visible()
    assert {url.split("/")[-1] for url in posted} == {"classify?model=hues"}


@pytest.mark.parametrize("names", [[], ["colours"]], ids=["empty", "partial"])
def test_a_gap_in_the_list_of_models_does_not_lose_the_picked_one(home, server, names):
    home.get_by_label("Model").select_option("hues")
    pick(home)
    expect(home.locator("#summary")).to_have_text("Likeliest classes")
    fewer = {"models": [server.models()[name] for name in names]}
    home.route("**/models", lambda route: route.fulfill(json=fewer))
    check_now(home)
    if names:
        expect(home.get_by_text("The server does not have hues just now")).to_be_visible()
    else:
        expect(home.locator("#model option")).to_have_text(["hues (not served)"])
    home.unroute("**/models")
    check_now(home)
    expect(home.locator("#model option")).to_have_count(3)
    expect(home.get_by_label("Model")).to_have_value("hues")
    expect(home.locator("#summary")).to_have_text("Likeliest classes")


def as_a_proxy(status):
    return lambda route: route.fulfill(status=status, content_type="text/html", body=f"<h1>{status}</h1>")


@pytest.mark.parametrize("status", [502, 503, 504])
def test_a_photo_is_sent_again_after_a_proxys_error(home, status):
    home.route("**/detect?*", as_a_proxy(status), times=1)
    pick(home)
    expect_labels(home, "red", "green")
    expect_state(home, "Ready")


def test_a_proxy_with_no_server_behind_it_is_no_connection(home):
    home.route("**/*", as_a_proxy(502))
    pick(home)
    expect_state(home, "No connection", "cannot be reached")
    home.unroute("**/*")
    expect_labels(home, "red", "green")
    expect_state(home, "Ready")


@pytest.mark.parametrize(
    "refuse", [as_a_proxy(413), lambda route: route.abort("connectionreset")], ids=["413", "reset"]
)
def test_a_photo_that_a_proxy_never_takes_is_given_up(home, refuse):
    home.route("**/detect?*", refuse)
    pick(home)
    expect_state(home, "Ready", "too large")
