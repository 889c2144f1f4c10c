"""What FastAPI cannot know when it writes the OpenAPI document from the routes."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from darkserve.api.kserve import ANY_VERSION
from darkserve.api.middleware import needs_key
from darkserve.options import ClassifyOptions, DetectOptions

Document = dict[str, Any]


def correct(document: Document, has_key: bool) -> None:
    """Changes FastAPI's document in place."""
    for name in "HTTPValidationError", "ValidationError":
        document["components"]["schemas"].pop(name, None)
    if has_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operation in _operations(document):
        operation["responses"].pop("422", None)  # a bad option is a 400
        if has_key and needs_key(path):
            operation["security"] = [{"key": []}]
        else:
            operation["responses"].pop("401", None)
        for parameter in operation.get("parameters", ()):
            _move_default_to_description(parameter)


def _move_default_to_description(parameter: Document) -> None:
    """Swagger UI and generated clients would send a default, and so override the one in a model's darkserve.toml."""
    options = DetectOptions.describe() | ClassifyOptions.describe()
    parameter["schema"].pop("default", None)
    option = options.get(parameter["name"])
    if option:
        parameter["description"] = f"{option.help} Default: {option.default}, unless the model has its own."


def as_served(document: Document, prefix: str, model: str) -> Document:
    """A copy with the address and the examples with which /docs works as it stands."""
    served = deepcopy(document)
    served["servers"] = [{"url": prefix or "/"}]
    examples = {"model": model, "version": ANY_VERSION, "stream": "0", "alert": "0"}
    for _, operation in _operations(served):
        for parameter in operation.get("parameters", ()):
            if parameter["in"] == "path":
                parameter["example"] = examples[parameter["name"]]
    return served


def _operations(document: Document) -> Iterator[tuple[str, Document]]:
    for path, methods in document["paths"].items():
        for operation in methods.values():
            yield path, operation
