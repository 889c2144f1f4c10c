"""darkserve's own routes, on a real server."""

import base64
import hashlib
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve.cli.bench_url import bench_url
from darkserve.errors import DarkserveError
from darkserve.system.version import VERSION
from tests.networks import encoded, scene
from tests.serve.running import RED, labels, refusal

WHITE = encoded(scene({(1, 2): "white", (3, 0): (0, 200, 0)}))


def without_timing(reply):
    assert reply.status_code == 200, reply.text
    fields = reply.json()
    timing = fields.pop("timing_ms")
    assert list(timing) == ["decode", "queue", "infer"]
    assert min(timing.values()) >= 0
    return fields


def test_the_reply(server, served_cfgs):
    weights = served_cfgs["colours"].with_suffix(".weights").read_bytes()
    assert without_timing(server.detect(encoded(scene(size=(128, 64))))) == {
        "model": "colours",
        "model_version": hashlib.sha256(weights).hexdigest()[:12],
        "device": "cpu",
        "precision": "fp32",
        "width": 128,
        "height": 64,
        "truncated": False,
        "detections": [
            {
                "label": "red",
                "class_id": 0,
                "confidence": pytest.approx(0.96, abs=0.02),
                "box": {"x1": 32, "y1": 32, "x2": 64, "y2": 48},
            }
        ],
    }


@pytest.mark.parametrize(
    "request_",
    [
        {"files": {"image": ("a.png", RED, "image/png")}},
        {"files": {"file": ("a.txt", RED, "text/plain")}},
        {"files": {"image": (None, RED)}},
        {"content": RED, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},  # curl --data-binary
        {"content": RED, "headers": {"Content-Type": "image/jpeg"}},
        {"content": RED, "headers": {"Content-Type": "multipart/form-data"}},
        {"content": [RED[:50], RED[50:]]},
        {"files": {"image": RED + bytes(1_000_000)}},
    ],
)
def test_ways_to_send_an_image(server, request_):
    assert without_timing(server.post("/detect", **request_)) == without_timing(server.detect())


def test_concurrent_requests_each_get_what_the_library_gives(server, served_cfgs):
    random, cases = np.random.default_rng(0), []
    choices = [{}, {"threshold": 0.9}, {"agnostic": True}, {"classes": "green,2"}, {"max_detections": 1}, {"nms": 0}]
    choices += [{"letterbox": True}, {"tile": "auto"}, {"threshold": 0}, {"hier_thresh": 0.1}]
    for k in range(30):
        cells = {tuple(cell): tuple(random.integers(0, 256, 3)) for cell in random.integers(0, 4, (5, 2))}
        image = encoded(scene(cells, tuple(random.integers(20, 200, 2))), ["JPEG", "PNG", "WEBP"][k % 3])
        cases.append((image, choices[k % len(choices)]))
    futures = [server.detect_soon(image, **options) for image, options in cases]
    with darkserve.load(served_cfgs["colours"], device="cpu") as model:
        expected = [model.detect(image, **options).to_dict() for image, options in cases]
    assert sum(len(fields["detections"]) for fields in expected) > 30
    assert [without_timing(future.result()) for future in futures] == expected


def test_options_in_the_form_and_the_query_together(server):
    reply = server.post("/detect?classes=sofa", files={"image": WHITE}, data={"model": "room", "classes": "2"})
    assert sorted(labels(reply)) == ['caf\xe9 "\\', "sofa"]


def test_an_image_that_is_text_is_not_taken_for_base64(server):
    assert labels(server.detect("\n".join(map(str, ["P3", 64, 64, 255, *scene().ravel()])).encode())) == ["red"]


def test_classify(server):
    fields = without_timing(
        server.post("/classify?model=hues&top=2", content=encoded(np.full((9, 9, 3), [0, 128, 255], np.uint8)))
    )
    assert [(row["label"], row["class_id"]) for row in fields["classes"]] == [("blue", 2), ("green", 1)]
    assert fields["classes"][0]["confidence"] == pytest.approx(np.exp(4) / np.exp([0, 4 * 128 / 255, 4]).sum(), 1e-4)


def test_darknets_format(server):
    (frame,) = server.post("/detect?format=darknet", files={"image": ("a b.png", RED)}).json()
    (found,) = frame["objects"]
    assert (frame["filename"], found["name"]) == ("a b.png", "red")
    assert found["relative_coordinates"] == {"center_x": 0.375, "center_y": 0.625, "width": 0.25, "height": 0.25}


def test_drawn_boxes(server):
    pixels = scene(size=(400, 400))
    drawn, plain = (server.detect(encoded(pixels), format="jpeg", threshold=least) for least in (0.25, 1))
    assert drawn.headers["Content-Type"] == "image/jpeg"
    drawn, plain = (np.asarray(Image.open(io.BytesIO(reply.content)), int) for reply in (drawn, plain))
    assert np.abs(plain - pixels).mean() < 1
    assert np.abs(drawn - plain)[297:302, 110:190].max() > 50  # the box's lower edge
    assert np.abs(drawn - plain)[330:].max() == 0
    assert refusal(server.detect(encoded(np.zeros((1, 70_000, 3), np.uint8)), format="jpeg")) == (400, "bad_option")


BASE64 = base64.b64encode(RED).decode()
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n' + RED


@pytest.mark.parametrize(
    ("target", "request_", "status", "code", "cause"),
    [
        ("/detect", {"content": b""}, 400, "bad_image", "empty"),
        ("/detect", {"content": b"/etc/hostname"}, 400, "bad_image", "not an image"),
        ("/detect", {"content": encoded(scene(), "JPEG")[:-40]}, 400, "bad_image", "cut off"),
        ("/detect", {"json": {"image": BASE64}}, 400, "bad_image", "--data-binary"),
        ("/detect", {"content": BASE64}, 400, "bad_image", "--data-binary"),
        ("/detect", {"content": f"data:image/png;base64,{BASE64}"}, 400, "bad_image", "--data-binary"),
        ("/detect", {"data": {"image": BASE64}}, 400, "bad_image", "--data-binary"),
        ("/detect", {"files": {"image": (None, BASE64)}}, 400, "bad_image", "--data-binary"),
        ("/detect", {"files": {"photo": RED}}, 400, "bad_image", "photo"),
        ("/detect", {"files": {"image": RED, "file": RED}}, 400, "bad_image", "2 images"),
        ("/detect", {"content": PART, "headers": FORM}, 400, "bad_image", "cut off"),
        ("/detect", {"content": b"--other\r\n", "headers": FORM}, 400, "bad_image", "damaged"),
        (
            "/detect",
            {"content": PART, "headers": {"Content-Type": "multipart/form-data"}},
            400,
            "bad_image",
            "boundary",
        ),
        ("/detect", {"files": {"image": RED, "other": RED}}, 400, "bad_option", "other"),
        ("/detect", {"files": [("a", b"")] * 40}, 400, "bad_option", "32 fields"),
        ("/detect", {"files": {"image": RED}, "data": {"classes": "a" * 70_000}}, 400, "bad_option", "longer"),
        ("/detect?treshold=0.5", {"content": RED}, 400, "bad_option", "threshold"),
        ("/detect?threshold=50", {"content": RED}, 400, "bad_option", "0 to 1"),
        ("/detect?threshold=nan", {"content": RED}, 400, "bad_option", "0 to 1"),
        ("/detect?nms=0.1&nms=0.2", {"content": RED}, 400, "bad_option", "twice"),
        ("/detect?classes=rde", {"content": RED}, 400, "bad_option", "red"),
        ("/detect?format=xml", {"content": RED}, 400, "bad_option", "jpeg"),
        ("/detect?top=3", {"content": RED}, 400, "bad_option", "top"),
        ("/classify?model=hues&top=0", {"content": RED}, 400, "bad_option", "top"),
        ("/classify?model=hues&nms=0.5", {"content": RED}, 400, "bad_option", "nms"),
        ("/detect?model=hues", {"content": RED}, 400, "wrong_task", "/classify"),
        ("/classify", {"content": RED}, 400, "wrong_task", "/detect"),
        ("/detect?model=colors", {"content": RED}, 404, "unknown_model", "colours"),
        ("/detect?model=../room", {"content": RED}, 404, "unknown_model", "../room"),
        ("/predict", {"content": RED}, 404, "not_found", "/docs"),
        ("/models", {}, 405, "method_not_allowed", "/docs"),
    ],
)
def test_refusals(server, target, request_, status, code, cause):
    reply = server.post(target, **request_)
    assert refusal(reply) == (status, code)
    assert cause in reply.json()["error"]["message"]
    assert reply.headers["X-Request-ID"]


def test_models_and_probes(server):
    models = server.models()
    assert models["hues"] | {"model_version": ""} == {
        "name": "hues",
        "model_version": "",
        "task": "classify",
        "input": [3, 32, 32],
        "labels": ["red", "green", "blue"],
        "device": "cpu",
        "precision": "fp32",
        "threshold": None,
        "then": None,
        "state": "ready",
        "default": False,
        "error": None,
    }
    assert [name for name, model in models.items() if model["default"]] == ["colours"]
    assert models["colours"]["threshold"] == 0.25
    assert server.get("/readyz").json() == {"status": "ready", "device": "cpu", "precision": "fp32"}


@pytest.mark.parametrize("path", ["/", "/healthz", "/readyz/", "/models", "/v2/health/ready", "/static/sample.jpg"])
def test_head_is_answered_as_get_is(server, path):
    head, get = server.client.head(path), server.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-length"] == get.headers["content-length"]


def test_a_route_may_end_in_a_slash(server, locked_server):
    assert labels(server.post("/detect/?threshold=0.3", content=RED)) == ["red"]
    assert server.post("/v1/vision/detection/", files={"image": RED}).json()["success"]
    assert [refusal(server.get(path)) for path in ("/static/", "/healthz//")] == [(404, "not_found")] * 2
    assert locked_server.get("/healthz/").status_code == 200
    assert refusal(locked_server.post("/detect/", content=RED)) == (401, "unauthorized")


def test_request_ids(server):
    assert server.get("/models", headers={"X-Request-ID": "mine-17"}).headers["X-Request-ID"] == "mine-17"
    server.get("/v2", headers={"X-Request-ID": "mine-18"})
    server.wait_for_log(r"\[mine-18\] GET /v2 200")
    given = {
        server.get("/", headers={"X-Request-ID": odd}).headers["X-Request-ID"] for odd in ("a b", "<b>", "x" * 200)
    }
    assert [len(request_id) for request_id in given] == [16] * 3


def test_a_client_cannot_forge_a_line_of_the_log(server):
    server.get("/a%0Aforged%1B[2J")
    server.wait_for_log(r"/a\\nforged\\x1b")


def test_metrics_count_every_worker(server):
    def counts():
        return np.array(
            [
                server.metric("requests_total", route="/detect", status="200"),
                server.metric("stage_seconds_count", model="room", stage="infer"),
                server.metric("batch_size_sum", model="room"),
            ]
        )

    before = counts()
    assert all(labels(server.detect(model="room")) for _ in range(20))
    assert list(counts() - before) == [20] * 3


def test_the_key(locked_server, key):
    for path in "/healthz", "/readyz", "/docs", "/openapi.json", "/":
        assert locked_server.get(path).status_code == 200
    for header in "", "Bearer", f"Bearer {key}x", f"Basic {key}", key, b"Bearer \xff":
        for method, path in ("POST", "/detect"), ("GET", "/models"), ("GET", "/metrics"), ("GET", "/nowhere"):
            reply = locked_server.client.request(method, path, headers={"Authorization": header})
            assert refusal(reply) == (401, "unauthorized")
    assert labels(locked_server.post("/detect", content=RED, headers={"Authorization": f"bearer {key}"})) == ["sofa"]
    assert key not in locked_server.log


def test_the_log_and_the_metrics_name_the_client_and_the_model(server):
    def counts():
        return np.array([server.metric("requests_total", model=name) for name in ("room", "absent")])

    before = counts()
    for name in "room", "absent":
        server.post("/detect", files={"image": RED}, data={"model": name}, headers={"X-Request-ID": f"for-{name}"})
    server.wait_for_log(r"\[for-room] POST /detect 200 [\d.]+ ms client=127.0.0.1 model=room\n")
    server.wait_for_log(r"\[for-absent] POST /detect 404 unknown_model [\d.]+ ms client=127.0.0.1 model=-\n")
    assert list(counts() - before) == [1, 0]  # a client's own words never become a label
    assert server.metric("request_seconds_count", model="room") >= 1
    assert server.metric("info", version=VERSION) == 1


def test_the_log_as_json(locked_server):
    locked_server.get("/models", headers={"X-Request-ID": "json-1"})
    locked_server.wait_for_log("json-1")
    (line,) = [line for line in map(json.loads, locked_server.log.splitlines()) if line.get("request_id") == "json-1"]
    assert (line["method"], line["path"], line["status"]) == ("GET", "/models", 401)
    assert (line["client"], line["model"]) == ("127.0.0.1", None)


def test_static_files_stay_in_their_folder(server):
    assert server.get("/static/index.html").text == server.get("/").text
    for path in "/static/%2e%2e/app.py", "/static/%00", "/static/" + "x" * 5000:
        assert refusal(server.get(path)) == (404, "not_found")


def test_bench_url(server, tmp_path):
    before = server.metric("requests_total", route="/detect", status="200")
    command = [sys.executable, "-m", "darkserve", "bench", "--url", server.url, "--seconds", "0.3", "--json"]
    figures = json.loads(subprocess.run([*command, "--connections", "3"], capture_output=True, check=True).stdout)
    assert figures["statuses"] == {"200": server.metric("requests_total", route="/detect", status="200") - before - 1}
    assert figures["requests_per_s"] == pytest.approx(figures["requests"] / figures["seconds"], rel=0.01)
    assert 0 < figures["p50_ms"] <= figures["p99_ms"] <= figures["max_ms"]
    with pytest.raises(DarkserveError, match="unknown_model"):
        bench_url(f"{server.url}/detect?model=none", None, 1, 0.1)
