"""Batching, overload and limits. The rigged engine holds still while a test fills the queue."""

import socket
import struct
import zlib
from contextlib import ExitStack

import psutil
import pytest

from darkserve.api.kserve_tensors import JSON_LENGTH
from tests import networks
from tests.networks import encoded, scene
from tests.serve.rigged import CUES, image_that
from tests.serve.running import RED, Server, labels, posting, read_reply, refusal, until


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Their batches are told apart by the width of their input."""
    folder = tmp_path_factory.mktemp("models")
    return networks.write_detector(folder / "busy", "busy"), networks.write_detector(
        folder / "quiet", "quiet", (128, 64)
    )


@pytest.fixture(scope="module")
def shared_server(models):
    limits = "--max-batch", 4, "--queue-size", 12, "--max-body", "1MB", "--request-memory", "3MB"
    with Server(*models, *limits, workers=2, rigged=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    (shared_server.folder / "journal").write_text("")
    yield shared_server
    until(lambda: shared_server.metric("request_bytes") == shared_server.metric("queue_depth") == 0)


def test_requests_of_all_workers_share_batches_up_to_the_cap(server):
    with server.stalled():
        colours = ["red", "green", "blue"] * 3
        futures = [server.detect_soon(encoded(scene({(0, 1): colour}))) for colour in colours]
        server.wait_until_queued(11)
        assert server.metric("queue_depth", model="busy") == 11
    assert [labels(future.result()) for future in futures] == [[colour] for colour in colours]
    assert sorted(length for _, length in server.batches()[2:]) == [1, 4, 4]


def test_a_lone_request_does_not_wait_for_company(server):
    with server.stalled(executors=1):
        assert labels(server.detect()) == ["red"]


def test_a_full_queue_answers_429_and_leaves_other_models_their_turn(server):
    with server.stalled(executors=1, cue="stalls apart"):  # one executor does all the rest, so the order shows
        with server.stalled(executors=1):
            futures = [server.detect_soon() for _ in range(10)]
            server.wait_until_queued(12)
            for _ in range(6):  # whichever worker takes it
                reply = server.detect()
                assert refusal(reply) == (429, "overloaded")
                assert int(reply.headers["Retry-After"]) > 0
            with server.begin_upload("Content-Length: 1000") as connection:  # before any of the body is sent
                assert connection.recv(4096).startswith(b"HTTP/1.1 429")
            for path in "/v1/vision/detection", "/v1/vision/custom/busy", "/v2/models/busy/versions/1/infer":
                with server.begin_upload("Content-Length: 1000", path=path) as connection:
                    assert connection.recv(4096).startswith(b"HTTP/1.1 429")
            assert refusal(server.post("/detect", files={"image": RED})) == (429, "overloaded")
            assert server.post("/v1/vision/detection", files={"image": RED}).status_code == 429
            assert server.post("/v2/models/busy/infer", content=RED, headers={JSON_LENGTH: "0"}).status_code == 429
            futures.append(server.threads.submit(server.post, "/detect", files={"image": RED}, data={"model": "quiet"}))
            server.wait_until_queued(13)
        assert all(future.result().status_code == 200 for future in futures)
    assert server.batches()[2:] == [(128, 1), (64, 4), (64, 4), (64, 2)]


@pytest.mark.parametrize(("count", "target"), [(1, "/detect"), (1, "/%64etect"), (2, "/detect?model=busy")])
def test_a_form_that_can_mean_only_a_full_queue_is_refused_unread(models, count, target):
    headers = "Content-Type: multipart/form-data; boundary=B\r\nContent-Length: 1000"
    with (
        Server(*models[:count], "--queue-size", 1, rigged=True) as server,
        server.stalled(executors=1),
        server.begin_upload(headers, path=target) as connection,
    ):
        assert connection.recv(4096).startswith(b"HTTP/1.1 429")


def test_refusals_leave_a_connection_in_step(models):
    key, named = "Authorization: Bearer k", "X-Request-ID: mine"
    with (
        Server(*models, "--queue-size", 1, rigged=True, env={"DARKSERVE_API_KEY": "k"}) as server,
        socket.create_connection(("127.0.0.1", server.port)) as connection,
        connection.makefile("rb") as replies,
    ):
        server.client.headers["Authorization"] = "Bearer k"

        def exchange(*requests):
            connection.sendall(b"".join(requests))
            return [read_reply(replies) for _ in requests]

        with server.stalled(executors=1):
            refused = exchange(posting(key, named, body=bytes(500_000)), posting(key, named, target="/%64etect"))
            assert [(status, headers["x-request-id"]) for status, headers, _ in refused] == 2 * [(429, "mine")]
            pipelined = posting(key, target="/detect?model=quiet"), posting(key), posting(), posting(key)
            assert [status for status, _, _ in exchange(*pipelined)] == [200, 429, 401, 429]
            assert [exchange(request)[0][0] for request in (posting(), posting(key))] == [401, 429]
        until(lambda: server.metric("queue_depth") == 0)
        assert exchange(posting(key))[0][0] == 200
        assert server.metric("requests_total", route="/detect", status="429") == 5
        assert server.log.count("[mine] POST /detect 429 overloaded") == 2
        with server.stalled(executors=1):
            assert exchange(posting(key, "Connection: close"))[0][0] == 429
            assert replies.read() == b""


def test_of_requests_that_come_together_only_those_with_a_place_run(models):
    """Bad requests give their places back at once."""
    with Server(models[0], "--queue-size", 3, workers=0, rigged=True) as server, ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(10)]
        files = [stack.enter_context(each.makefile("rb")) for each in connections]
        process = psutil.Process(server.process.pid)
        for connection, file in zip(connections, files, strict=True):
            connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            assert read_reply(file)[0] == 200
        for request, statuses in (posting(target="/detect?nms=9"), [400] * 10), (posting(), [200] * 3 + [429] * 7):
            process.suspend()
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            for connection in connections:
                connection.sendall(request)
            process.resume()
            assert sorted(read_reply(file)[0] for file in files) == statuses
            until(lambda: server.metric("queue_depth") == server.metric("request_bytes") == 0)


def test_a_bad_request_in_a_batch_fails_alone(server):
    with server.stalled():
        futures = [server.detect_soon(image_that("meets a bug")), server.detect_soon(classes="mauve")]
        futures += [server.detect_soon(), server.detect_soon()]
        server.wait_until_queued(6)
    bug, slip, *others = (future.result() for future in futures)
    assert [labels(reply) for reply in others] == [["red"], ["red"]]
    assert refusal(slip) == (400, "bad_option")
    assert refusal(bug) == (500, "internal")
    assert "secret" not in bug.text
    assert "the secret cause" in server.log.split(bug.headers["X-Request-ID"], 1)[1]


def test_a_fault_of_the_model_fails_one_image_and_is_named(server):
    with server.stalled():
        futures = [server.detect_soon(image_that("gives no number")), server.detect_soon()]
        server.wait_until_queued(4)
    failed, other = (future.result() for future in futures)
    assert (refusal(failed), labels(other)) == ((500, "model_error"), ["red"])
    assert "not finite" in failed.text
    assert "Traceback" not in server.log.split("/detect failed: the output is not finite")[1]


def test_the_work_of_a_client_that_has_gone_is_dropped(server):
    dropped = server.metric("dropped_total")
    with server.stalled() as stalled:
        with server.begin_upload(f"Content-Length: {len(RED)}", RED):
            server.wait_until_queued(3)
        until(lambda: "cancelled" in server.journal)
    until(lambda: server.metric("dropped_total") == dropped + 1)
    assert [future.result().status_code for future in stalled] == [200, 200]
    assert len(server.batches()) == 2


def test_the_body_is_counted_as_it_arrives(server):
    with server.begin_upload("Content-Length: 1000001") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    with server.begin_upload("Transfer-Encoding: chunked", b"%x\r\n" % 2_000_000 + bytes(1_000_001)) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    assert refusal(server.detect(bytes(5_000_000))) == (413, "too_large")
    assert refusal(server.detect(bytes(1_000_000))) == (400, "bad_image")


def test_memory_in_flight_is_capped_over_all_workers(server):
    uploads = [server.begin_upload("Content-Length: 1000000", bytes(990_000)) for _ in range(3)]
    until(lambda: server.metric("request_bytes") == 3 * 990_000)
    assert refusal(server.detect()) == (429, "overloaded")
    for connection in uploads:
        connection.close()
    until(lambda: server.metric("request_bytes") == 0)
    assert labels(server.detect()) == ["red"]
    too_large = server.detect(encoded(scene(size=(1000, 1000))))
    assert refusal(too_large) == (413, "too_large")
    assert "--request-memory" in too_large.text


def test_deadlines_and_slow_uploads(models):
    with Server(models[0], "--deadline", 0.5, "--upload-timeout", 0.5, rigged=True) as server:
        with server.begin_upload(f"Content-Length: {len(RED)}", RED[:10]) as connection:
            assert server.get("/healthz").status_code == 200
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 408")
        assert b"upload_timeout" in reply

        with server.stalled() as running:
            assert refusal(server.detect()) == (504, "deadline")
            assert [refusal(future.result()) for future in running] == [(504, "deadline")] * 2
            assert server.metric("queue_depth") >= 2  # the engine is still reading their pixels
        until(lambda: server.metric("queue_depth") == server.metric("request_bytes") == 0)
        assert len(server.batches()) == 2


def black_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, row = zlib.compressobj(1), bytes(1 + -(-side // 8))
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def test_a_small_file_of_900_million_pixels_is_refused_under_a_memory_cap(models):
    with Server(models[0], "--request-memory", "200MB") as server:
        assert labels(server.detect(black_png(100))) == []
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().vms + 400 * 10**6  # less than that image takes at one byte a pixel
        process.rlimit(psutil.RLIMIT_AS, (cap, cap))
        for side, cause in (30_000, "100,000,000 pixels"), (10_001, "100,000,000 pixels"), (10_000, "--request-memory"):
            reply = server.detect(black_png(side))
            assert refusal(reply) == (413, "too_large")
            assert cause in reply.text
        assert labels(server.detect()) == ["red"]


def test_as_many_batches_run_at_once_as_the_engine_states(detector_cfg):
    with Server(detector_cfg, rigged=True, env={"RIG_CONCURRENCY": "3"}) as server:
        with server.stalled(executors=3) as running:
            backlog = [server.detect_soon() for _ in range(4)]
            server.wait_until_queued(7)
            assert len(server.batches()) == 3
        assert [labels(future.result()) for future in running + backlog] == [["red"]] * 7
        assert [size for _, size in server.batches()] == [1, 1, 1, 4]


def test_a_batch_too_large_for_the_device_is_split(models):
    with Server(models[0], rigged=True, env={"RIG_BATCH": "2"}) as server:
        with server.stalled():
            futures = [server.detect_soon() for _ in range(7)]
            server.wait_until_queued(9)
        assert [labels(future.result()) for future in futures] == [["red"]] * 7
        assert "out of memory" in server.journal
        assert labels(server.detect(encoded(scene({(15, 15): "red"}, (256, 256), (16, 16))), tile="auto")) == ["red"]
    with Server(models[0], rigged=True, env={"RIG_BATCH": "0"}) as server:
        assert refusal(server.detect()) == (503, "not_ready")


def test_tiles_run_a_batch_at_a_time_and_stop_when_their_client_leaves(server):
    large, dropped = scene(size=(256, 256)), server.metric("dropped_total")
    large[0, 0] = CUES["stalls"]
    gate, image = server.folder / "stalls", encoded(large)
    with server.stalled(executors=1, cue="stalls apart"):  # one executor does all the rest, so the order shows
        gate.touch()
        tiled = server.detect_soon(image, tile="auto")
        until(lambda: server.journal.count("stalled") == 2)
        plain = server.detect_soon()
        server.wait_until_queued(3)
        gate.unlink()
        assert (labels(plain.result()), tiled.result().status_code) == (["red"], 200)
        assert [length for _, length in server.batches()[1:]] == [4, 1, *[4] * 8, 1]  # the whole view, and 36 tiles

        gate.touch()
        with server.begin_upload(f"Content-Length: {len(image)}", image, "/detect?tile=auto"):
            until(lambda: server.journal.count("stalled") == 3)
        until(lambda: "cancelled" in server.journal)
        gate.unlink()
        until(lambda: server.metric("dropped_total") == dropped + 1)
    assert server.batches()[12:] == [(64, 4)]


def test_without_max_batch_the_largest_batch_that_fits_is_taken(models):
    with Server(models[0], rigged=True, env={"RIG_WARM_BATCH": "3"}) as server:
        assert "busy: the largest batch that fits on reference is 3" in server.log
        with server.stalled():
            futures = [server.detect_soon() for _ in range(7)]
            server.wait_until_queued(9)
        assert [labels(future.result()) for future in futures] == [["red"]] * 7
        assert sorted(length for _, length in server.batches()[2:]) == [1, 3, 3]
    with Server(models[0], "--max-batch", 4, rigged=True, env={"RIG_WARM_BATCH": "3"}, wait=False) as server:
        assert server.process.wait(60) == 2
        assert "Lower --max-batch" in server.log
