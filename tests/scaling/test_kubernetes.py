"""deploy/kubernetes.yaml against Kubernetes' schema, and against the server that it starts."""

import re

import kubernetes_validate
import typer
import yaml

from darkserve.cli.serve import serve
from tests.serve.running import ROOT, Server, refusal

DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]
VARIABLES = {variable["name"]: variable.get("value", "a secret") for variable in CONTAINER["env"]}


def test_the_manifest_fits_the_schema_and_its_service_finds_the_pods():
    for document in (DEPLOYMENT, SERVICE):
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]
    assert SERVICE["spec"]["ports"][0]["targetPort"] == CONTAINER["ports"][0]["name"]
    assert POD["spec"]["enableServiceLinks"] is False


def test_a_pod_fits_the_smallest_node_with_a_gpu():
    """Kubernetes keeps part of a node's 4 cores and 16 GB, and its own pods ask for more."""
    requests = CONTAINER["resources"]["requests"]
    assert int(requests["cpu"]) <= 3
    assert int(requests["memory"].removesuffix("Gi")) <= 10


def test_the_images_cache_is_on_a_volume_that_its_user_can_write():
    dockerfile = (ROOT / "Dockerfile").read_text()
    [mount], [volume] = CONTAINER["volumeMounts"], POD["spec"]["volumes"]
    assert (mount["name"], mount["mountPath"]) == (volume["name"], re.search(r"XDG_CACHE_HOME=(\S+)", dockerfile)[1])
    assert POD["spec"]["securityContext"]["fsGroup"] == int(re.search(r"USER (\d+)", dockerfile)[1])


def test_the_server_knows_every_variable_under_deploy():
    app = typer.Typer()
    app.command()(serve)
    known = {parameter.envvar for parameter in typer.main.get_command(app).params} | {"DARKSERVE_API_KEY"}
    [ray_application] = yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())["applications"]
    assert VARIABLES.keys() | ray_application["runtime_env"]["env_vars"].keys() <= known


def test_the_probes_pass_without_the_key():
    with Server(env={**VARIABLES, "DARKSERVE_DEVICE": "cpu"}) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
        assert refusal(server.detect()) == (401, "unauthorized")
