"""One camera in an engine: each frame is decoded, run and tracked, and then given to the zones and viewers."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from darkserve.errors import DarkserveError
from darkserve.media.video.status import SourceStatus
from darkserve.options import DetectOptions
from darkserve.redaction import redact
from darkserve.results import Detections
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.serve.engine.camera_models import CameraModels
from darkserve.serve.metrics import Metrics
from darkserve.streams.alerts import Alert
from darkserve.streams.cameras import batch_interval
from darkserve.streams.cameras_file import CameraConfig
from darkserve.streams.feeds import Feed, LineFeed, StreamState
from darkserve.streams.json_lines import json_line
from darkserve.streams.layout_drawing import draw_layout
from darkserve.streams.live_stream import LiveStream
from darkserve.streams.pictures import PictureResult, Skipped
from darkserve.streams.sinks.drawings import Recorder
from darkserve.streams.snapshot import Snapshot
from darkserve.streams.tracking import Tracker, with_low_scores
from darkserve.streams.turns import DecodingTurns, FrameSlot
from darkserve.streams.zones import ZoneMonitor
from darkserve.system.heap import expect_large_blocks

if TYPE_CHECKING:  # they need PyAV
    from darkserve.media.video.frames import VideoFrame
    from darkserve.media.video.gpu_decoding import GpuDecoding

log = logging.getLogger(__name__)

STUCK_SECONDS = 45  # with no frame, as when its recording waits for a disk. A silent camera is noticed sooner.
# A camera decodes ahead meanwhile, so it loses nothing. With 0.01, 128 cameras took about a quarter more CPU time.
LONGEST_BATCH_INTERVAL = 0.025


@dataclass
class CameraContext:
    """What the cameras of one engine share."""

    models: CameraModels
    metrics: Metrics
    on_alerts: Callable[[list[Alert], Snapshot], None]
    events: LineFeed = field(default_factory=LineFeed)
    decoding: DecodingTurns = field(default_factory=DecodingTurns)
    gpu: "GpuDecoding | None" = None
    total: int = 1  # cameras, in all the engines


class _Prepared(NamedTuple):
    """How frames run, until a model is reloaded or the number of cameras changes."""

    basis: tuple[object, ...]
    options: DetectOptions
    stream: LiveStream[None]


class ServedCamera:
    def __init__(self, config: CameraConfig, context: CameraContext, earlier: StreamState | None) -> None:
        """Its totals carry on from `earlier`."""
        from darkserve.media.video.camera import Camera

        self.config = config
        self.feed = Feed()
        self._context = context
        self._status = SourceStatus(config.source, name=config.name)
        self._earlier = earlier or StreamState(config.source)
        self._status.frames = self._earlier.frames
        self._status.dropped = self._earlier.dropped
        self._zones = ZoneMonitor(config.name, config.layout, self._earlier.counts)
        self._recorder = Recorder(config.record, config.name, context.total) if config.record else None
        self._prepared: _Prepared | None = None
        self._slot = FrameSlot()
        self._connection = 0  # of the frame that runs. The next may come from a new one meanwhile.
        self._fault: str | None = None  # why the last frame did not run
        gpu = None if config.decode == "cpu" else context.gpu
        if gpu and config.decode == "gpu":
            gpu = gpu.as_required()
        self._camera: Camera = Camera(config.url, self._status, config.fps, context.total, gpu, config.connection)
        self._thread = threading.Thread(target=self._follow, name="camera", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._camera.close()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    @property
    def has_stopped(self) -> bool:
        return not self._thread.is_alive()

    def state(self) -> StreamState:
        state = self.feed.state(self._status)._replace(model=self.config.model, counts=self._zones.counts())
        is_stuck = (state.age or 0) > STUCK_SECONDS + 1 / (self.config.fps or 1)
        if state.state == "live" and (self._fault or is_stuck or not self.feed.newest):  # frames come, but do not run
            error = self._fault or ("its frames have stopped running" if is_stuck else None)
            state = state._replace(state="connecting", fps=0.0, error=error)
        return state._replace(last_frame_at=state.last_frame_at or self._earlier.last_frame_at)

    def _follow(self) -> None:
        try:
            while self._camera.wait_for_packets():
                self._slot.wait_to_decode()
                frame = self._context.decoding.next_frame(self._camera)
                if frame:
                    self._try_frame(frame)
        finally:
            self._slot.wait_until_free()
            self.feed.newest = None
            self._prepared = None  # it refers back to this camera, whose frames would then wait for the collector
            if self._recorder:
                self._recorder.close()

    def _try_frame(self, frame: "VideoFrame") -> None:
        """A fault costs one frame of one camera."""
        self._slot.acquire()
        self._connection = self._status.connections
        try:
            stream = self._prepare().stream
        except Exception as error:
            self._end_frame(error)
            return
        try:
            stream.run(frame, self._end_frame)
        except Exception as error:
            self._note_outcome(error)

    def _end_frame(self, outcome: Skipped | Exception | None) -> None:
        self._note_outcome(outcome)
        self._slot.release()

    def _note_outcome(self, outcome: Skipped | Exception | None) -> None:
        if isinstance(outcome, DarkserveError):
            self._note_fault(str(outcome))
        elif isinstance(outcome, Exception):
            self._note_fault(redact(repr(outcome)), bug=outcome)
        else:
            self._note_fault(outcome.why if outcome else None)

    def _note_fault(self, why: str | None, bug: Exception | None = None) -> None:
        if why and why != self._fault and self._status.state != "ended":
            log.error("%s: its frames are dropped: %s", self.config.name, why, exc_info=bug)
        self._fault = why

    def _prepare(self) -> _Prepared:
        models = self._context.models
        name = self.config.model or ""
        old = self._prepared
        basis = models.version(name), models.version(old.options.then if old else None), self._context.total
        if old and old.basis == basis:
            return old
        runner = models.runner(name)
        runner.require("detect")
        options = runner.defaults.updated(self.config.options)
        if old and old.options == options:  # objects keep their ids through new weights
            tracker = old.stream.tracker
        else:
            tracker = Tracker(options)
            self._zones = ZoneMonitor(self.config.name, self.config.layout, self._zones.counts())
        second = models.runner(options.then) if options.then else None
        stream = LiveStream(
            input=0,
            status=self._status,
            builder=RequestBuilder(runner, with_low_scores(options), second=second),
            begin=partial(models.begin, name),
            batch_interval=batch_interval(runner, options, self._context.total, LONGEST_BATCH_INTERVAL),
            turn=models.turn(runner),
            tracker=tracker,
            output=self._take,
            output_is_quick=not self._recorder,
        )
        self._prepared = _Prepared(basis, options, stream)
        return self._prepared

    def _take(self, answer: PictureResult[Detections]) -> None:
        context = self._context
        picture = answer.picture
        found = answer.result
        alerts = []
        overlay = None
        if self.config.layout:
            alerts = self._zones.update(found, picture.seconds, picture.timestamp, self._connection)
            overlay = partial(_draw_zones, self.config, self._zones)
        snapshot = Snapshot(found, answer.rgb, picture.pixel_aspect, overlay)
        self.feed.put(snapshot, time.monotonic())
        if alerts:
            context.on_alerts(alerts, snapshot)
        if context.events.has_readers:
            context.events.put(json_line(answer, self.config.name) + "\n")
        for stage, milliseconds in answer.timing_ms.items():
            context.metrics.record("stage_seconds", found.model, stage, value=milliseconds / 1000)
        if self._recorder:
            expect_large_blocks()
            self._recorder.write(picture, lambda: answer.rgb().copy(), found)  # the viewers' pixels stay undrawn


def _draw_zones(config: CameraConfig, zones: ZoneMonitor, pixels: np.ndarray) -> None:
    draw_layout(pixels, config.layout, zones.counts())
