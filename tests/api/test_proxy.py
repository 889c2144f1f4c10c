"""--allow-origin and --root-path."""

import pytest

from darkserve.errors import OptionError
from darkserve.serve.setting_values import parse_origins, parse_root_path
from tests.serve.running import RED, Server, labels, refusal

ALLOWED = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def proxied(served_cfgs, key):
    flags = "--allow-origin", "https://App.example/", "--allow-origin", "http://localhost:3000", "--root-path", "v1/"
    with Server(served_cfgs["colours"], *flags, env={"DARKSERVE_API_KEY": key}) as server:
        yield server


def test_only_the_named_origins_may_read_replies(proxied, server, key):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (
        ("https://app.example", True),
        ("http://localhost:3000", True),
        ("http://app.example", False),
    ):
        preflight = proxied.client.options("/detect", headers={"Origin": origin, **asking})
        answer = proxied.post("/detect", content=RED, headers={"Origin": origin, "Authorization": f"Bearer {key}"})
        refused = proxied.post("/detect", content=RED, headers={"Origin": origin})
        assert [reply.status_code for reply in (preflight, answer, refused)] == [200 if allowed else 400, 200, 401]
        assert {reply.headers.get(ALLOWED) for reply in (preflight, answer, refused)} == {origin if allowed else None}
    assert "X-Request-ID" in answer.headers["Access-Control-Expose-Headers"]
    assert ALLOWED not in server.post("/detect", content=RED, headers={"Origin": "https://app.example"}).headers


@pytest.mark.parametrize("kept", ["", "/v1"])  # this prefix also begins DeepStack's routes
def test_a_proxy_may_strip_the_prefix_or_keep_it(proxied, key, kept):
    for path in "/", "/docs", "/readyz", "/static/icon.svg":
        assert proxied.get(kept + path).status_code == 200
    assert proxied.get(f"{kept}/openapi.json").json()["servers"] == [{"url": "/v1"}]
    assert (
        refusal(proxied.post(f"{kept}/detect", content=RED))
        == refusal(proxied.get(f"{kept}/metrics"))
        == (401, "unauthorized")
    )
    assert labels(proxied.post(f"{kept}/detect", content=RED, headers={"Authorization": f"Bearer {key}"})) == ["red"]
    assert proxied.post(f"{kept}/v1/vision/detection", files={"image": RED}, data={"api_key": key}).json()["count"] == 1


def test_the_bare_prefix_leads_to_the_page(proxied):
    assert proxied.get("/v1").headers["Location"] == "/v1/"


def test_the_flags_as_people_type_them():
    assert parse_origins(["https://a.example:443, http://[::1]:80/", "*"]) == ("https://a.example", "http://[::1]", "*")
    assert [parse_root_path(text) for text in ("", "/", "a", "/a/b.c/")] == ["", "", "/a", "/a/b.c"]
    for origin in "example.com", "https://example.com/app", "https://*.example.com", "null":
        with pytest.raises(OptionError, match="--allow-origin"):
            parse_origins([origin])
    for path in "https://example.com/a", "//a", "/a b", "/..":
        with pytest.raises(OptionError, match="--root-path"):
            parse_root_path(path)
