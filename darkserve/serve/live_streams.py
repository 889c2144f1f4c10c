"""What the streams' routes need: of the server's cameras, or of the sources of `detect --view`."""

from collections.abc import AsyncGenerator, Iterator
from typing import Any, Protocol

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from darkserve.serve.errors import NotFoundError, NotReadyError
from darkserve.streams.feeds import NextJpeg, StreamState


class LiveStreams(Protocol):
    """A `stream` is an id or a name, as it stands in a route."""

    async def overview(self) -> dict[str, Any]:
        """The reply of /streams."""

    async def jpeg(self, stream: str, width: int | None) -> bytes:
        """The newest frame, drawn. A camera that is down has none."""

    async def next_jpeg(self, stream: str, width: int | None, after: int) -> NextJpeg:
        """As `Feed.next_jpeg`."""

    def lines(self) -> AsyncGenerator[str]:
        """Those of /events, several at a time."""


def no_such_stream() -> NotFoundError:
    return NotFoundError("There is no such stream. /streams lists them")


def require_picture(state: StreamState) -> None:
    """The last frame of a camera that is down would pass for the present."""
    if state.age is None:
        raise NotReadyError("This stream has given no frame yet")
    if state.state == "connecting":
        raise NotReadyError(f"This stream is down. Its last frame came {state.age:.0f} s ago")


def stream_metrics(overview: dict[str, Any]) -> Iterator[Metric]:
    rows = [row | {"live": row["state"] == "live"} for row in overview["streams"]]
    labels = ("id", "source", "camera") if "receivers" in overview else ("id", "source")
    for kind, name, text in (
        (CounterMetricFamily, "frames", "Frames that have run"),
        (CounterMetricFamily, "dropped", "Frames dropped for lack of time, or by the limit on the rate"),
        (GaugeMetricFamily, "fps", "Frames run in a second"),
        (GaugeMetricFamily, "live", "1 while the source gives frames"),
    ):
        family = kind(f"darkserve_stream_{name}", text, labels=labels)
        for row in rows:
            family.add_metric((str(row["id"]), row["source"], row["name"])[: len(labels)], row[name])
        yield family
    if "receivers" in overview:
        yield from _server_metrics(overview)


def _server_metrics(overview: dict[str, Any]) -> Iterator[Metric]:
    refused = overview["file_error"] is not None
    yield GaugeMetricFamily("darkserve_cameras_file_refused", "1 while the cameras file is refused", refused)
    for kind, name, text in (
        (CounterMetricFamily, "sent", "Alerts that a receiver has taken"),
        (CounterMetricFamily, "lost", "Alerts that a receiver will never get"),
        (GaugeMetricFamily, "waiting", "Alerts in a receiver's queue"),
    ):
        family = kind(f"darkserve_alerts_{name}", text, labels=("receiver",))
        for receiver in overview["receivers"]:
            family.add_metric((receiver["receiver"],), receiver[name])
        yield family
