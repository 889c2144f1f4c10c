"""The routes of streams and their alerts. They only read, so no request can name an address."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from darkserve.api import pages, schemas
from darkserve.api.context import CurrentWorker, may_see_streams
from darkserve.api.errors import error_responses
from darkserve.api.routers import make_router
from darkserve.api.stream_schemas import AlertList, StreamList
from darkserve.errors import DarkserveError
from darkserve.options import parse_count, refusal
from darkserve.serve.errors import NotFoundError
from darkserve.serve.live_streams import LiveStreams

LIVE_PAGE = pages.PAGE / "live" / "index.html"
_LIVE = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # nginx would hold a stream back
_MJPEG = "multipart/x-mixed-replace; boundary=frame"
_NDJSON = "application/x-ndjson"
_LONGEST_ALERT_ID = 20  # digits
_OTHER_HOST = "With no key, streams are shown only at localhost or a loopback address. Set DARKSERVE_API_KEY"


async def require_loopback(request: Request) -> None:
    if not may_see_streams(request):
        raise HTTPException(403, _OTHER_HOST)


async def _streams_of(request: Request) -> LiveStreams:
    return request.app.streams


async def _width(
    width: Annotated[
        str | None, Query(description="The most pixels across.", json_schema_extra={"type": "integer"})
    ] = None,
) -> int | None:
    return None if width is None else parse_count("width", width)


Streams = Annotated[LiveStreams, Depends(_streams_of)]
Stream = Annotated[str, Path(description="Its id, or its name.")]
Width = Annotated[int | None, Depends(_width)]

router = make_router("Streams", dependencies=[Depends(require_loopback)])
alerts = make_router("Streams", dependencies=[Depends(require_loopback)])


def _get(on: APIRouter, path: str, reply: dict[str, Any], *statuses: int) -> Callable[[Any], Any]:
    """Adds a GET route, and a HEAD route that the document leaves out."""

    def add(endpoint: Any) -> Any:
        responses = {200: reply, **error_responses(schemas.ErrorReply, 401, 403, 503, *statuses)}
        kind = JSONResponse if "model" in reply else Response
        on.add_api_route(path, endpoint, methods=["GET"], response_class=kind, responses=responses)
        on.add_api_route(path, endpoint, methods=["HEAD"], include_in_schema=False)
        return endpoint

    return add


def _content(media_type: str) -> dict[str, Any]:
    return {"content": {media_type: {}}}


@router.api_route("/live", methods=["GET", "HEAD"], include_in_schema=False)
async def live_page() -> FileResponse:
    return pages.page_response(LIVE_PAGE)


@_get(router, "/streams", {"model": StreamList})
async def list_streams(streams: Streams) -> Response:
    """Each stream's state, rate and counts."""
    return JSONResponse(await streams.overview(), headers=_LIVE)


@_get(router, "/streams/{stream}.jpg", _content("image/jpeg"), 400, 404)
async def stream_jpeg(streams: Streams, stream: Stream, width: Width) -> Response:
    """The newest frame, with its boxes. A camera that is down gets a 503."""
    return Response(await streams.jpeg(stream, width), headers=_LIVE, media_type="image/jpeg")


@_get(router, "/streams/{stream}.mjpg", _content(_MJPEG), 400, 404)
async def stream_mjpeg(request: Request, streams: Streams, stream: Stream, width: Width) -> Response:
    """The frames with their boxes, without end."""
    first = await streams.next_jpeg(stream, width, 0)  # here, a refusal can still be the reply

    async def parts() -> AsyncGenerator[bytes]:
        yield b"--frame"
        frame = first
        with suppress(DarkserveError):  # the camera has been removed, or the server stops
            while not frame.ended:
                if frame.data:  # the boundary follows at once, since a browser shows a part only when it has ended
                    part = b"\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n--frame"
                    yield part % (len(frame.data), frame.data)
                frame = await streams.next_jpeg(stream, width, frame.serial)
        yield b"--"  # with a line end after it, FFmpeg would report damage

    return _endless(request, parts(), _MJPEG)


@_get(router, "/events", _content(_NDJSON))
async def stream_events(request: Request, streams: Streams) -> Response:
    """A line of JSON for each frame of each stream, without end."""
    return _endless(request, streams.lines(), _NDJSON)


@_get(alerts, "/alerts", {"model": AlertList}, 400)
async def list_alerts(
    worker: CurrentWorker, after: Annotated[str, Query(description="Only those with a higher id.")] = "0"
) -> Response:
    """The newest thousand alerts, oldest first."""
    if not _is_alert_id(after):
        raise refusal("after", "an alert's id", after)
    return JSONResponse({"alerts": await worker.cameras.alerts(int(after))}, headers=_LIVE)


@_get(alerts, "/alerts/{alert}.jpg", _content("image/jpeg"), 404)
async def alert_snapshot(worker: CurrentWorker, alert: Annotated[str, Path(description="Its id.")]) -> Response:
    """An alert's snapshot."""
    jpeg = await worker.cameras.snapshot(int(alert)) if _is_alert_id(alert) else None
    if jpeg is None:
        raise NotFoundError("There is no snapshot of such an alert")
    return Response(jpeg, headers=_LIVE, media_type="image/jpeg")


def _is_alert_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _LONGEST_ALERT_ID


def _endless(request: Request, body: AsyncGenerator[str | bytes], media_type: str) -> Response:
    async def unsubscribe() -> None:  # at once when the viewer leaves, not when the collector runs
        await body.aclose()

    content = () if request.method == "HEAD" else body
    return StreamingResponse(content, 200, _LIVE, media_type, BackgroundTask(unsubscribe))
