"""/docs, in a browser that can reach nothing but the server."""

import pytest
from playwright.sync_api import expect

from tests.serve.running import RED


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_an_image_is_posted_with_no_internet(page, server, path):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(server.url + path)
    operation = page.locator("#operations-darkserve-detect")
    operation.locator(".opblock-summary-control").click()
    operation.locator("input[type=file]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": RED})
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text('"label": "red"')
    assert f"{server.url}/detect" in asked  # with no option that would override the model's own
    assert all(url.startswith((server.url, "data:")) for url in asked)
