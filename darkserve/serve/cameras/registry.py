"""What the coordinator knows of each camera. It answers the workers' queries."""

import asyncio
from collections.abc import Sequence
from typing import Any

from darkserve.serve.cameras.engine_link import EngineLink
from darkserve.serve.cameras.plan import Plan, PlannedCamera
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.camera_messages import Query
from darkserve.serve.live_streams import no_such_stream, require_picture
from darkserve.streams.alerts import AlertService
from darkserve.streams.feeds import NEXT_FRAME_SECONDS, NextJpeg, StreamState

PICTURE_SECONDS = 5


class Registry:
    def __init__(self, engines: Sequence[EngineLink], alerts: AlertService) -> None:
        self.plan = Plan({})
        self.file_error: str | None = None
        self.reported: dict[str, StreamState] = {}  # each planned camera's last state, by name
        self._engines = engines
        self._alerts = alerts

    def follow(self, plan: Plan) -> None:
        """A camera that is new or has changed starts from nothing."""
        kept = {name for name, camera in plan.cameras.items() if camera == self.plan.cameras.get(name)}
        self.reported = {
            name: self.reported[name] if name in kept else StreamState(camera.config.source, camera.config.model)
            for name, camera in plan.cameras.items()
        }
        self.plan = plan

    def take_report(self, engine: EngineLink, states: dict[str, StreamState]) -> None:
        for name, state in states.items():
            camera = self.plan.cameras.get(name)
            if camera and self._engines[camera.engine] is engine and state.state != "ended":
                self.reported[name] = state

    def state(self, name: str) -> StreamState:
        engine = self._engines[self.plan.cameras[name].engine]
        state = self.reported[name]
        return state if engine.runs(name) else state._replace(state="connecting", fps=0.0, error=engine.fault)

    def health(self, name: str) -> tuple[bool, str | None]:
        """Whether it is live, and its own fault. An engine's restart is none, nor is a reconnection's wait."""
        state = self.reported[name]
        if self._engines[self.plan.cameras[name].engine].runs(name):
            return state.state == "live", None if state.is_reconnecting else state.error
        return False, None

    async def answer(self, query: Query) -> object:
        return await getattr(self, query.method)(*query.arguments)

    async def overview(self) -> dict[str, Any]:
        rows = [self.state(name).row(camera.id, name) for name, camera in self.plan.cameras.items()]
        return {"streams": rows, "file_error": self.file_error, "receivers": self._alerts.status()}

    async def jpeg(self, stream: str, width: int | None) -> bytes:
        camera = self._find(stream)
        require_picture(self.state(camera.config.name))
        frame = await self._ask_engine(camera, width, 0)
        if not frame.data:
            raise NotReadyError("This stream has given no frame since it restarted")
        return frame.data

    async def next_jpeg(self, stream: str, width: int | None, after: int) -> NextJpeg:
        """A viewer stays through a restart of the camera or of its engine."""
        camera = self._find(stream)
        try:
            if self.state(camera.config.name).state == "live":
                return await self._ask_engine(camera, width, after)
        except NotReadyError:
            pass
        await asyncio.sleep(NEXT_FRAME_SECONDS)
        return NextJpeg(after)

    async def alerts(self, after: int) -> list[dict[str, Any]]:
        return self._alerts.after(after)

    async def snapshot(self, alert: int) -> bytes | None:
        return await asyncio.to_thread(self._alerts.snapshot, alert)

    async def _ask_engine(self, camera: PlannedCamera, width: int | None, after: int) -> NextJpeg:
        question = Query("next_jpeg", (camera.config.name, width, after))
        return await self._engines[camera.engine].call(question, PICTURE_SECONDS)

    def _find(self, stream: str) -> PlannedCamera:
        cameras = self.plan.cameras
        found = cameras.get(stream) or next((each for each in cameras.values() if str(each.id) == stream), None)
        if not found:
            raise no_such_stream()
        return found
