"""The OpenAPI document, against the programs that read it: Schemathesis and openapi-python-client."""

import importlib
import io
import subprocess
import sys

import pytest
import schemathesis
from fastapi import FastAPI
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from darkserve.api import schemas
from darkserve.api.server import make_server
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.settings import Settings
from darkserve.serve.worker.worker import Worker
from tests.serve.running import RED


def operations(server):
    paths = server.get("/openapi.json").json()["paths"]
    return {(method.upper(), path): operation for path in paths for method, operation in paths[path].items()}


def test_the_served_application_is_a_fastapi_one():
    worker = Worker(SharedState(Settings.parse({"workers": 0, "request_memory": "1MB"})), 0)
    assert isinstance(make_server(worker).config.app, FastAPI)


def test_every_reply_has_a_named_schema(server):
    for name, operation in operations(server).items():
        assert "422" not in operation["responses"]
        for status, reply in operation["responses"].items():
            if (name, status) != (("GET", "/metrics"), "200"):
                assert "#/components/schemas/" in str(reply["content"]["application/json"]["schema"]), (name, status)


def test_the_document_asks_for_the_key_just_where_the_server_does(server, locked_server):
    assert not any("security" in operation for operation in operations(server).values())
    for (method, path), operation in operations(locked_server).items():
        refused = locked_server.client.request(method, path.format(model="room", version=1)).status_code == 401
        assert refused == ("security" in operation) == ("401" in operation["responses"]), path
        assert refused == (path not in ("/healthz", "/readyz"))


def test_no_option_has_a_default_that_a_client_would_send(server):
    for path in "/detect", "/classify":
        parameters = operations(server)["POST", path]["parameters"]
        assert len(parameters) >= 3
        assert not any("default" in parameter["schema"] for parameter in parameters)


def test_schemathesis_passes_on_every_route(locked_server, key, tmp_path):
    """Generated bodies are never images and generated names never models, so those may be refused."""
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{locked_server.url}/openapi.json", "--seed", "0"]
    checks = ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]
    effort = ["--max-examples", "5", "--phases", "examples,coverage,fuzzing"]
    header = ["--header", f"Authorization: Bearer {key}"]
    done = subprocess.run([*command, *checks, *effort, *header], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert f"Tested: {len(operations(locked_server))}\n" in done.stdout


def test_any_options_with_a_real_image_give_a_documented_reply(server):
    """Generated bodies are never images, so the run above stops short of the engine."""
    operation, statuses = schemathesis.openapi.from_url(f"{server.url}/openapi.json")["/detect"]["POST"], []

    @settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(body=RED, media_type="application/octet-stream"))
    def post(case):
        for name in "model", "classes", "tile", "then":  # random text is refused before the rest is looked at
            if len(statuses) % 4:
                case.query.pop(name, None)
        reply = case.call()
        case.validate_response(reply, checks=[not_a_server_error, status_code_conformance, response_schema_conformance])
        statuses.append(reply.status_code)

    post()
    assert statuses.count(200) >= 30


@pytest.mark.parametrize(
    ("target", "schema"), [("/detect", schemas.DetectReply), ("/classify?model=hues", schemas.ClassifyReply)]
)
def test_a_reply_has_no_field_that_its_schema_lacks(server, target, schema):
    fields = server.post(target, content=RED).json()
    assert schema.model_validate(fields).model_dump(exclude_unset=True) == fields


def test_a_generated_client_detects(locked_server, key, tmp_path, monkeypatch):
    (tmp_path / "openapi.json").write_bytes(locked_server.get("/openapi.json").content)
    (tmp_path / "config.yaml").write_text("post_hooks: []")
    command = [sys.executable, "-m", "openapi_python_client", "generate", "--path", "openapi.json", "--meta", "none"]
    options = ["--config", "config.yaml", "--output-path", "generated"]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    modules = [path for path in tmp_path.glob("generated/api/*/*.py") if path.stem != "__init__"]
    assert {path.stem for path in modules} == {each["operationId"] for each in operations(locked_server).values()}

    monkeypatch.syspath_prepend(tmp_path)
    generated, models, types, detect, list_models = (
        importlib.import_module(f"generated{name}")
        for name in ("", ".models", ".types", ".api.darkserve.detect", ".api.darkserve.list_models")
    )
    with generated.AuthenticatedClient(locked_server.url, key, httpx_args={"trust_env": False}) as client:
        assert [model.name for model in list_models.sync(client=client).models] == ["room"]
        for body in types.File(io.BytesIO(RED)), models.ImageForm(image=types.File(io.BytesIO(RED), "red.png")):
            reply = detect.sync(client=client, body=body, threshold=0.5)
            assert [(found.label, found.box.x2 > found.box.x1) for found in reply.detections] == [("sofa", True)]
        assert detect.sync(client=client, body=types.File(io.BytesIO(b"text"))).error.code == "bad_image"


def test_the_forms_work_as_the_docs_fill_them(server):
    document = server.get("/openapi.json").json()
    named = document["components"]["schemas"]
    filled = {name: field["default"] for name, field in named["DeepStackForm"]["properties"].items() if name != "image"}
    for (method, path), operation in operations(server).items():
        examples = {each["name"]: each["example"] for each in operation.get("parameters", ()) if each["in"] == "path"}
        address = path.format(**examples)
        if "DeepStackForm" in str(operation):
            assert server.post(address, files={"image": RED}, data=filled).json()["count"] == 1
        elif "InferBody" in str(operation):
            assert server.post(address, json=named["InferBody"]["examples"][0]).status_code == 200
        elif "requestBody" not in operation:
            assert server.client.request(method, address).status_code == 200
