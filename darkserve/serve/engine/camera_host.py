"""An engine's cameras, as the coordinator assigns them, and what the engine tells it of them."""

import asyncio
import logging
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from darkserve.engines.choose import gpu_index
from darkserve.serve.engine.camera_models import CameraModels
from darkserve.serve.engine.served_camera import CameraContext, ServedCamera
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.camera_messages import (
    Alerts,
    Assignment,
    Check,
    Confirmation,
    Hello,
    Lines,
    Listening,
    Query,
    Report,
)
from darkserve.serve.ipc.link import Link
from darkserve.serve.ipc.state import EngineSlot
from darkserve.streams.alerts import Alert
from darkserve.streams.snapshot import Snapshot
from darkserve.system.heap import trim_heap
from darkserve.system.wakeup import Wakeup

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.2
GATHER_SECONDS = 0.01  # the lines of one batch go in one message
STOP_SECONDS = 5
SNAPSHOT_WIDTH = 1280
MOST_WAITING_ALERTS = 10_000  # frames that gave some, while the coordinator is away
MOST_WAITING_SNAPSHOTS = 32  # each holds a frame, which may be one of a decoder's few
_DRAWING_THREADS = 2  # however many watch, drawing leaves most of the engine to the cameras


class CameraHost:
    """Its event loop runs while a coordinator is connected. The cameras have threads, and run on without one."""

    def __init__(self, slot: EngineSlot, models: CameraModels) -> None:
        self._channel = slot.camera_channel
        self._link = Link("The cameras' coordinator", self._take, self._answer)
        self._context = CameraContext(models, slot.metrics, self._queue_alerts)
        self._cameras: dict[str, ServedCamera] = {}
        self._stopping: list[ServedCamera] = []
        self._snapshots = False
        self._alerts: deque[tuple[list[Alert], Snapshot | None]] = deque()
        self._unconfirmed: deque[tuple[list[Alert], bytes | None]] = deque()  # the link's buffer bounds it
        self._new_alerts = Wakeup()
        self._is_losing = False  # alerts or their snapshots
        self._sending_lines: asyncio.Task[None] | None = None

    def run(self, room: int) -> None:
        """Until the channel is closed. `room` is as in `Hello`."""
        with asyncio.Runner() as runner:
            runner.get_loop().set_default_executor(ThreadPoolExecutor(_DRAWING_THREADS, "draw"))
            for _, connection in self._channel.connections():
                runner.run(self._serve(connection, room))
        for name in list(self._cameras):
            self._stop(name)
        for camera in self._stopping:
            camera.join(STOP_SECONDS)

    async def _serve(self, connection: socket.socket, room: int) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._report_often()), group.create_task(self._send_alerts())]
            await self._link.run(connection, Hello(room))
            self._listen(False)
            for task in tasks:
                task.cancel()

    def _take(self, message: Assignment | Confirmation | Listening) -> None:
        match message:
            case Assignment():
                self._follow(message)
            case Confirmation():
                self._unconfirmed.popleft()
            case Listening(anybody):
                self._listen(anybody)

    async def _answer(self, question: Check | Query) -> object:
        if isinstance(question, Check):
            return await asyncio.to_thread(self._context.models.check, question.config)
        name, width, after = question.arguments
        if name not in self._cameras:
            raise NotReadyError("This camera is starting")
        return await self._cameras[name].feed.next_jpeg(width, after)

    def _follow(self, assignment: Assignment) -> None:
        self._snapshots = assignment.snapshots
        self._context.total = max(1, assignment.total)
        if any(config.decode != "cpu" for config in assignment.cameras.values()):
            self._share_decoders(assignment.engines)
        outdated = [name for name, camera in self._cameras.items() if camera.config != assignment.cameras.get(name)]
        for name in outdated:
            self._stop(name)
        for name, config in assignment.cameras.items():
            if name not in self._cameras:
                earlier = None if name in outdated else assignment.earlier[name]
                self._cameras[name] = ServedCamera(config, self._context, earlier)
        self._report()

    def _share_decoders(self, engines: int) -> None:
        from darkserve.media.video.gpu_decoding import GpuDecoding

        context = self._context
        device = context.models.device
        if context.gpu:
            context.gpu.share_among(engines)
        elif device.startswith("cuda"):
            context.gpu = GpuDecoding(gpu_index(device), processes=engines)

    def _stop(self, name: str) -> None:
        camera = self._cameras.pop(name)
        camera.stop()
        self._stopping.append(camera)

    async def _report_often(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if any(camera.has_stopped for camera in self._stopping):
                self._stopping = [camera for camera in self._stopping if not camera.has_stopped]
                trim_heap()
            self._report()

    def _report(self) -> None:
        if self._link.can_send:
            cameras = [*self._stopping, *self._cameras.values()]
            self._link.send(Report({camera.config.name: camera.state() for camera in cameras}))

    def _queue_alerts(self, alerts: list[Alert], snapshot: Snapshot) -> None:
        """On a batch's thread or a camera's, so it must not wait."""
        waiting = len(self._alerts)
        if waiting >= MOST_WAITING_ALERTS:
            log.error("%d alerts are lost, since the cameras' coordinator takes none", len(alerts))
            return
        is_losing = self._snapshots and waiting >= MOST_WAITING_SNAPSHOTS
        if is_losing and not self._is_losing:
            log.warning("Alerts come faster than their snapshots can be drawn, so some have none")
        self._is_losing = is_losing or (self._is_losing and waiting > 0)
        self._alerts.append((alerts, snapshot if self._snapshots and not is_losing else None))
        self._new_alerts.notify()

    async def _send_alerts(self) -> None:
        """First those that the last coordinator did not confirm. One that hung may have read none of them."""
        for alerts, jpeg in list(self._unconfirmed):
            await self._send_when_possible(alerts, jpeg)
        while True:
            await self._new_alerts.wait_for(lambda: self._alerts)
            await self._send_oldest_alerts()

    async def _send_oldest_alerts(self) -> None:
        alerts, snapshot = self._alerts[0]
        jpeg = await snapshot.jpeg(SNAPSHOT_WIDTH) if snapshot else None
        await self._send_when_possible(alerts, jpeg)
        self._alerts.popleft()
        self._unconfirmed.append((alerts, jpeg))

    async def _send_when_possible(self, alerts: list[Alert], jpeg: bytes | None) -> None:
        while not self._link.can_send:
            await asyncio.sleep(REPORT_SECONDS)
        camera = self._cameras.get(alerts[0].camera)
        self._link.send(Alerts(alerts, jpeg, camera.state() if camera else None))

    def _listen(self, anybody: bool) -> None:
        if anybody and not self._sending_lines:
            self._sending_lines = asyncio.create_task(self._send_lines())
        elif self._sending_lines and not anybody:
            self._sending_lines.cancel()
            self._sending_lines = None

    async def _send_lines(self) -> None:
        async with aclosing(self._context.events.read()) as texts:
            async for text in texts:
                if self._link.can_send:
                    self._link.send(Lines(text))
                await asyncio.sleep(GATHER_SECONDS)
