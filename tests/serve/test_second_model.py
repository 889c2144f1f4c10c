"""Two stages in a real server: darkserve.toml, a device with room for one model, faults, and clients that leave."""

import pytest

from tests import networks
from tests.networks import detector_arrays, encoded, scene, write_weights
from tests.serve.rigged import CUES
from tests.serve.running import RED, Server, labels, refusal, until
from tests.serve.test_models import budget_for, most_resident, version_of


def crop_that(cue):
    """With no margin, its one crop gives the cue, and the whole image does not."""
    pixels = scene()
    pixels[32, 16] = CUES[cue]
    return encoded(pixels)


def children(reply):
    assert labels(reply) == ["red"]
    return {child["label"] for child in reply.json()["detections"][0]["children"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    networks.write_detector(folder / "first").with_name("darkserve.toml").write_text(
        "then = '../second'\nthen_margin = 0"
    )
    networks.write_detector(folder / "second", labels="rgb")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--default-model", "first", "--watch", "--gpu-memory", budget_for(1), "--deadline", 3
    with Server("--models", folder, *flags, workers=1, rigged=True, env={"RIG_CONCURRENCY": "1"}) as server:
        yield server


def test_two_models_that_do_not_fit_together_take_turns(server):
    futures = [server.detect_soon() for _ in range(32)]
    assert [children(future.result()) for future in futures] == [{"r"}] * 32
    assert most_resident(server) == 1
    assert [server.metric("batch_size_sum", model=name) for name in ("first", "second")] == [32, 32]


def test_a_default_second_model_is_turned_off_or_reported_where_it_cannot_run(server):
    assert {name: model["then"] for name, model in server.models().items()} == {"first": "second", "second": None}
    assert "children" not in server.detect(then="off").json()["detections"][0]
    assert "has a second model of its own" in server.detect(model="second", then="first").json()["error"]["message"]
    assert refusal(server.detect(format="darknet")) == (400, "bad_option")
    assert server.detect(format="darknet", then="off").status_code == 200
    reply = server.post("/v1/vision/detection", files={"image": RED}).json()
    assert reply["count"] == 1
    assert reply["warnings"] == ["DeepStack replies cannot hold a second model's results, so second did not run"]


def test_a_failure_of_the_second_model_is_that_requests_error(server):
    reply = server.detect(crop_that("gives no number"))
    assert reply.status_code >= 400 and "not finite" in reply.json()["error"]["message"]
    assert children(server.detect()) == {"r"}


def test_the_deadline_and_a_client_that_leaves_hold_in_the_second_stage(server):
    gate = server.folder / "stalls"
    gate.touch()
    try:
        late = server.detect_soon(crop_that("stalls"))
        until(lambda: "stalled" in server.journal)
        sent = server.journal.count("sent")
        with server.begin_upload(f"Content-Length: {len(RED)}", RED):
            server.wait_until_queued(sent + 1)
        assert refusal(late.result()) == (504, "deadline")
        until(lambda: server.journal.count("cancelled") == 2)
        batches = len(server.batches())
    finally:
        gate.unlink()
    assert children(server.detect()) == {"r"}
    assert len(server.batches()) == batches + 2


def test_a_reload_of_the_second_model_under_load(server, folder):
    weights = write_weights(folder / "new", *detector_arrays(order=(1, 2, 0))).rename(folder / "second/colours.weights")
    with server.under_load(2) as replies:
        until(lambda: server.models()["second"]["model_version"] == version_of(weights))
    assert all(children(reply) in ({"r"}, {"b"}) for reply in replies)
    assert children(server.detect()) == {"b"}
