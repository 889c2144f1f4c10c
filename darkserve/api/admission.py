"""Admission: the one place where a request with an image gets its memory and its place in a queue, or a 429."""

from typing import Protocol

from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from darkserve.api.image_route import ADMITTED_KEY, AdmittedRequest, ImageRoute
from darkserve.api.multipart import declares_form
from darkserve.api.upload import Upload
from darkserve.serve.errors import OverloadedError
from darkserve.serve.worker.lease import RequestLease
from darkserve.serve.worker.worker import Worker

QUEUE_FULL = "This model's queue (--queue-size) is full. Try again soon"


class Service(Protocol):
    @property
    def worker(self) -> Worker: ...
    @property
    def routes(self) -> list[BaseRoute]: ...


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        routes = [route for route in service.routes if isinstance(route, APIRoute)]
        self._post_routes = [route for route in routes if "POST" in (route.methods or ())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = self._match(scope)
        if not match:
            return await self._app(scope, receive, send)
        route, upload = match
        scope["route"] = route  # for the metrics of a refusal
        worker = self._service.worker
        _refuse_unread(route, upload, worker)
        with worker.lease() as lease:
            scope[ADMITTED_KEY] = await _admit(route, upload, worker, lease, receive)
            await self._app(scope, receive, send)

    def _match(self, scope: Scope) -> tuple[ImageRoute, Upload] | None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return None
        for route in self._post_routes:
            match = route.path_regex.match(scope["path"])
            if match:
                return (route, Upload(scope, match.groupdict())) if isinstance(route, ImageRoute) else None
        return None


def _refuse_unread(route: ImageRoute, upload: Upload, worker: Worker) -> None:
    """Refuses before the body if the model is known and its queue is full. That keeps an overload cheap."""
    models = worker.engines.models
    name = route.requested_model(upload)
    if not name and route.form_names_model and len(models) > 1 and declares_form(upload.content_type):
        return
    model = models.get(name or worker.engines.default_model or "")
    if model and worker.queue_depth(model) >= worker.settings.queue_size:
        upload.context.model = model.name
        raise OverloadedError(QUEUE_FULL)


async def _admit(
    route: ImageRoute, upload: Upload, worker: Worker, lease: RequestLease, receive: Receive
) -> AdmittedRequest:
    """Reads the body and then takes the place, so that slow uploads cannot fill the queue."""
    await upload.read(receive, worker, lease)
    route.check_key(upload, worker.settings.api_key)
    model, version = worker.engines.find(route.requested_model(upload))
    upload.context.model = model.name
    if not lease.join_queue(model.queue):
        raise OverloadedError(QUEUE_FULL)
    return AdmittedRequest(upload, model.name, version, worker, lease, receive)
