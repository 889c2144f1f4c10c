"""deploy/ray-serve.yaml on a real Ray cluster, with up to two replicas on the CPU."""

import ipaddress
import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest
import yaml

from tests import networks
from tests.scaling.cluster import Cluster
from tests.serve.rigged import image_that
from tests.serve.running import RED, ROOT, Server, alive, labels, refusal, until

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason='Needs the ray extra: pip install ".[ray]"')

KEY = "s3cret"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicated")
    return [networks.write_detector(folder / "colours"), networks.write_classifier(folder / "hues")]


@pytest.fixture(scope="module")
def cluster(models):
    [command] = re.findall(r"^(sed .*) > ray-cpu.yaml", (ROOT / "docs/scaling.md").read_text(), re.MULTILINE)
    config = yaml.safe_load(subprocess.check_output(command, shell=True, cwd=ROOT))
    [application] = config["applications"]
    [deployment] = application["deployments"]
    application["runtime_env"]["env_vars"].update(DARKSERVE_MODEL=" ".join(map(str, models)), DARKSERVE_API_KEY=KEY)
    rig = {"env_vars": {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/scaling/rig'}"}}
    deployment["ray_actor_options"].update(runtime_env=rig)
    deployment["autoscaling_config"].update(
        max_replicas=2, target_ongoing_requests=0.01, upscale_delay_s=0, look_back_period_s=2, metrics_interval_s=0.5
    )
    with Cluster(config) as cluster:
        cluster.client.headers.update(AUTHORIZED)
        yield cluster


def two_replicas(cluster):
    """The config starts one, and it is these requests that make Ray add the second."""

    def ask(headers):
        for reply in [cluster.threads.submit(cluster.post, "/detect", content=RED, headers=headers) for _ in range(4)]:
            assert labels(reply.result()) == ["red"]

    return cluster.ask_two_replicas(ask)


def comparable(reply):
    body = reply.json()
    body.pop("timing_ms", None)
    return reply.status_code, body


def test_both_replicas_answer_as_the_plain_server_does(cluster, models):
    images = [networks.encoded(networks.scene({(k % 4, k // 4): (255, 40 * k, 0), (3, 3): "white"})) for k in range(7)]
    requests = [
        *(("/detect", {"content": image}) for image in images),
        ("/detect", {"files": {"image": images[6]}, "data": {"classes": "green", "threshold": "0.5"}}),
        ("/classify?model=hues&top=2", {"content": RED}),
        ("/detect?model=nothing", {"content": RED}),
        ("/detect", {"content": b"text"}),
    ]
    with Server(*models, "--device", "cpu") as plain:
        expected = [comparable(plain.post(path, **request)) for path, request in requests]
    assert [status for status, _ in expected] == [200] * 9 + [404, 400]

    def ask(headers):
        replies = [cluster.threads.submit(cluster.post, path, headers=headers, **request) for path, request in requests]
        assert [comparable(reply.result()) for reply in replies] == expected

    two_replicas(cluster)
    cluster.ask_two_replicas(ask)


def test_the_key_the_request_id_and_the_page_pass_through(cluster):
    assert refusal(cluster.post("/detect", content=RED, headers={"Authorization": "Bearer no"})) == (
        401,
        "unauthorized",
    )
    assert cluster.post("/detect", content=RED, headers={"X-Request-ID": "mine"}).headers["X-Request-ID"] == "mine"
    assert "<title>darkserve</title>" in cluster.get("/").text


def test_service_goes_on_when_a_replica_is_killed_and_it_is_replaced(cluster):
    victim, survivor = two_replicas(cluster)
    victim.kill()
    until(lambda: not alive(victim))
    assert [labels(cluster.detect()) for _ in range(20)] == [["red"]] * 20
    assert survivor in two_replicas(cluster)


def test_a_replica_that_loses_its_device_gets_no_more_requests(cluster):
    replicas = two_replicas(cluster)
    assert cluster.detect(image_that("loses the device")).status_code in (500, 503)
    until(lambda: not all(map(alive, replicas)))
    assert [labels(cluster.detect()) for _ in range(20)] == [["red"]] * 20


def test_a_replica_refuses_cameras(tmp_path):
    start = "import asyncio, darkserve.ray_serve as app; asyncio.run(app.Replica().__serve_build_asgi_app__())"
    variables = {**os.environ, "DARKSERVE_CAMERAS": str(tmp_path / "cameras.toml")}
    done = subprocess.run([sys.executable, "-c", start], env=variables, cwd=ROOT, capture_output=True, text=True)
    assert "OptionError: Each replica would run every camera" in done.stderr


def test_the_cluster_stays_on_loopback(cluster):
    addresses = set()
    for process in cluster.children:
        with suppress(psutil.NoSuchProcess):
            addresses |= {end.ip for socket in process.net_connections() for end in (socket.laddr, socket.raddr) if end}
    assert {ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses} == {True}
