"""`darkserve.create_app`, alone and inside another FastAPI application, on a real uvicorn."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

import darkserve
from darkserve.formats import loader
from tests.serve import rigged
from tests.serve.running import RED, labels, refusal, until


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("DARKSERVE_API_KEY", raising=False)


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            with httpx.Client(base_url=url, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_it_works_when_mounted_under_a_prefix(served_cfgs, key):
    inner = darkserve.create_app(served_cfgs["colours"], served_cfgs["hues"], device="reference", api_key=key)
    app = FastAPI(lifespan=lambda _: inner.router.lifespan_context(inner))
    app.get("/own")(lambda: "the parent's")
    app.mount("/vision", inner)
    with serving(app) as client:
        assert client.get("/own").json() == "the parent's"
        assert refusal(client.post("/vision/detect", content=RED)) == (401, "unauthorized")
        for path in "/", "/readyz", "/docs", "/docs/", "/static/icon.svg", "/static/swagger-ui/swagger-ui.css":
            assert client.get(f"/vision{path}").status_code == 200
        assert "<title>darkserve</title>" in client.get("/vision", follow_redirects=True).text
        assert client.get("/vision/openapi.json").json()["servers"] == [{"url": "/vision"}]
        assert client.post("/vision/v1/vision/detection", files={"image": RED}, data={"api_key": key}).json()["count"]

        client.headers["Authorization"] = f"Bearer {key}"
        assert labels(client.post("/vision/detect/", content=RED)) == ["red"]
        assert len(client.post("/vision/classify?model=hues&top=2", files={"file": RED}).json()["classes"]) == 2
        assert client.get("/vision/v2/models/hues/ready").json()["ready"]
        assert refusal(client.post("/vision/detect?nms=2", content=RED)) == (400, "bad_option")
        assert refusal(client.get("/vision/own")) == (404, "not_found")
        assert 'requests_total{model="colours",route="/detect",status="200"} 1.0' in client.get("/vision/metrics").text


def test_it_can_start_again_and_leaves_no_thread(served_cfgs):
    app = darkserve.create_app(served_cfgs["colours"], device="reference", max_body=len(RED) + 1000)
    assert isinstance(app, FastAPI)
    threads = set(threading.enumerate())
    for _ in range(2):
        with serving(app) as client:
            assert labels(client.post("/detect", content=RED)) == ["red"]
            assert refusal(client.post("/detect", content=RED + bytes(1001))) == (413, "too_large")
        until(lambda: set(threading.enumerate()) <= threads)


def test_a_parent_that_does_not_start_it_is_told_how(served_cfgs):
    app = FastAPI()
    app.mount("/vision", darkserve.create_app(served_cfgs["colours"], device="reference"))
    with serving(app) as client:
        for reply in client.post("/vision/detect", content=RED), client.get("/vision/healthz"):
            assert refusal(reply) == (503, "not_ready")
            assert "lifespan_context" in reply.text


def test_the_key_comes_from_the_environment_too(served_cfgs, monkeypatch):
    monkeypatch.setenv("DARKSERVE_API_KEY", "k")
    with serving(darkserve.create_app(served_cfgs["colours"], device="reference", api_key=None)) as client:
        assert refusal(client.get("/models")) == (401, "unauthorized")


def test_a_broken_model_stops_the_start(detector_cfg):
    detector_cfg.with_suffix(".weights").write_bytes(bytes(100))
    app = darkserve.create_app(detector_cfg, device="reference")
    with pytest.raises(darkserve.ModelError, match="weights"):
        asyncio.run(app.router.lifespan_context(app).__aenter__())


def test_a_lost_device_fails_the_health_check_and_spares_the_program(served_cfgs, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(loader, "open_engine", rigged.RiggedEngine)
    monkeypatch.setattr(rigged, "LOST", threading.Event())
    with serving(darkserve.create_app(served_cfgs["colours"], device="reference")) as client:
        assert client.post("/detect", content=rigged.image_that("loses the device")).status_code in (500, 503)
        until(lambda: client.get("/healthz").status_code == 503)
        until(lambda: client.get("/readyz").status_code == 503)
        assert refusal(client.post("/detect", content=RED)) == (503, "not_ready")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_bdy": "1MB"}, "Did you mean 'max_body'"),
        ({"max_body": "5"}, "--max-body takes a size"),
        ({"queue_size": 0}, "queue_size: .* greater than or equal to 1"),
        ({"half": True, "precision": "int8"}, "--half means fp16"),
        ({"port": 80}, "takes no port"),
        ({"device": "cuda:0,1"}, "one device"),
        ({"default_model": "absent"}, "the models are codes"),
        ({"api_key": ""}, "api_key"),
    ],
)
def test_a_bad_setting_is_refused_at_once(flags, message):
    with pytest.raises(darkserve.OptionError, match=message):
        darkserve.create_app(**flags)
