"""The live view's routes, and who may use them."""

import ipaddress
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from darkserve.api import pages
from darkserve.api.middleware import RequestMiddleware, error_reply
from darkserve.options import parse_count
from darkserve.serve.errors import NotReadyError
from darkserve.serve.metrics import Metrics, Scrape
from darkserve.serve.settings import HttpSettings
from darkserve.system.terminal import printable
from darkserve.view.feeds import Feeds

PAGE = Path(__file__).with_name("page")
_LIVE = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # nginx would hold a stream back
_OTHER_HOST = "With no key, the view answers only at localhost or a loopback address. Set DARKSERVE_API_KEY"


class ViewApp:
    """An ASGI application."""

    def __init__(self, feeds: Feeds, settings: HttpSettings, metrics: Metrics) -> None:
        self._feeds, self.settings, self.metrics = feeds, settings, metrics
        self.routes = [
            Route("/", lambda _: pages.page_response(PAGE / "index.html")),
            Route("/streams", self._streams),
            Route("/streams/{id}.jpg", self._jpeg),
            Route("/streams/{id}.mjpg", self._mjpeg),
            Route("/events", self._events),
            Route("/metrics", self._metrics),
            Route("/healthz", self._healthz),
            Mount("/static/view", StaticFiles(directory=PAGE)),
            Mount("/static", StaticFiles(directory=pages.PAGE)),
        ]
        self._app = RequestMiddleware(Router(self.routes, redirect_slashes=False, default=_no_route), self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (error_reply("/", refusal, "")[0] if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        # Any web page can point its own name at 127.0.0.1, and could then read the pictures.
        if not self.settings.api_key and not _names_loopback(request):
            return HTTPException(403, _OTHER_HOST)
        if request.method not in ("GET", "HEAD"):
            return HTTPException(405, "The live view takes only GET", {"Allow": "GET, HEAD"})
        return None

    def _rows(self) -> list[dict]:
        return [
            {
                "id": index,
                "source": printable(status.source),
                "state": status.state,
                "decoder": status.decoder,
                "fps": self._feeds.fps(index),
                "frames": status.frames,
                "dropped": status.dropped,
                "error": (error := status.error) and printable(error),
            }
            for index, status in enumerate(self._feeds.statuses())
        ]

    def _stream_and_width(self, request: Request) -> tuple[int, int | None]:
        ids, width = list(map(str, range(len(self._feeds.statuses())))), request.query_params.get("width")
        if request.path_params["id"] not in ids:
            raise HTTPException(404, "There is no such stream. /streams lists them")
        return int(request.path_params["id"]), None if width is None else parse_count("width", width)

    async def _healthz(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _streams(self, request: Request) -> Response:
        return JSONResponse({"streams": self._rows()}, headers=_LIVE)

    async def _jpeg(self, request: Request) -> Response:
        stream, width = self._stream_and_width(request)
        if not (snapshot := self._feeds.feed(stream).newest):
            raise NotReadyError("This stream has given no frame yet")
        return Response(await snapshot.jpeg(width), headers=_LIVE, media_type="image/jpeg")

    async def _mjpeg(self, request: Request) -> Response:
        stream, width = self._stream_and_width(request)

        async def parts() -> AsyncGenerator[bytes]:
            yield b"--frame"
            async for snapshot in self._feeds.snapshots(stream):
                jpeg = await snapshot.jpeg(width)
                # The boundary follows at once, since a browser shows a part only when it has ended.
                yield b"\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n--frame" % (len(jpeg), jpeg)
            yield b"--"  # with a line end after it, FFmpeg would report damage

        return _endless(request, parts(), "multipart/x-mixed-replace; boundary=frame")

    async def _events(self, request: Request) -> Response:
        return _endless(request, self._feeds.lines(), "application/x-ndjson")

    def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(Scrape([self.metrics], self._stream_metrics())), media_type=CONTENT_TYPE_LATEST)

    def _stream_metrics(self) -> Iterator[Metric]:
        rows = [row | {"live": row["state"] == "live"} for row in self._rows()]
        for kind, name, text in (
            (CounterMetricFamily, "frames", "Frames that have run"),
            (CounterMetricFamily, "dropped", "Frames dropped for lack of time, or by --fps"),
            (GaugeMetricFamily, "fps", "Frames run in a second"),
            (GaugeMetricFamily, "live", "1 while the source gives frames"),
        ):
            family = kind(f"darkserve_stream_{name}", text, labels=("id", "source"))
            for row in rows:
                family.add_metric((str(row["id"]), row["source"]), row[name])
            yield family


def _endless(request: Request, body: AsyncGenerator[str | bytes], media_type: str) -> Response:
    async def unsubscribe() -> None:  # at once when the viewer leaves, not when the collector runs
        await body.aclose()

    return StreamingResponse(
        () if request.method == "HEAD" else body, 200, _LIVE, media_type, BackgroundTask(unsubscribe)
    )


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, "There is no such route. Try /, /streams, /streams/0.mjpg, /streams/0.jpg or /events")


def _names_loopback(request: Request) -> bool:
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
