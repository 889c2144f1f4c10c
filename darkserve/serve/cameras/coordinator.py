"""Keeps the engines' cameras in step with the file, and passes their alerts and lines on."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from darkserve.errors import OptionError
from darkserve.serve.cameras.engine_link import EngineLink
from darkserve.serve.cameras.file_watch import FileWatch
from darkserve.serve.cameras.plan import Plan
from darkserve.serve.cameras.registry import Registry
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.camera_messages import (
    Alerts,
    Assignment,
    Check,
    Confirmation,
    Hello,
    Lines,
    Listening,
    Refused,
    Report,
)
from darkserve.serve.ipc.link import Link
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.supervisor import Stoppable
from darkserve.streams.alerts import AlertService
from darkserve.streams.alerts.outages import Outages
from darkserve.streams.cameras_file import CameraConfig, CamerasFile
from darkserve.system.outputs import output_folder

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
STOP_SECONDS = 5  # for the cameras to complete their recordings
_TICK_SECONDS = 0.05


class Coordinator:
    """The cameras run on without it. One that replaces it takes over the plan from shared memory."""

    def __init__(self, shared: SharedState) -> None:
        assert shared.settings.cameras
        self.should_exit = False
        self.has_started = False
        self.stops_with: Stoppable = self  # such as the HTTP server of the same process
        self._shared = shared
        self._path = shared.settings.cameras
        self._watch = FileWatch(self._path)
        self._engines = [EngineLink(slot, self._take) for slot in shared.all_engines]
        self._alerts = AlertService()
        self._outages = Outages(shared.cameras_down.read() or ())
        self._registry = Registry(self._engines, self._alerts)
        self._workers: dict[asyncio.Task[None], Link] = {}
        self._listeners: set[Link] = set()  # the workers that have readers of /events

    def reload(self) -> None:
        """Reads the file again, though it looks the same. A signal handler may call it."""
        self._watch.read_now()

    def run(self, on_ready: Callable[[], object]) -> None:
        """Until `should_exit`. A file that is refused at the first start is an OptionError."""
        try:
            asyncio.run(self._run(on_ready))
        finally:
            self._alerts.close()

    async def _run(self, on_ready: Callable[[], object]) -> None:
        channel = self._shared.coordinator_channel
        loop = asyncio.get_running_loop()
        loop.add_reader(channel.server_end, lambda: self._welcome(channel.accept()))
        try:
            await self._serve(on_ready)
        finally:
            loop.remove_reader(channel.server_end)  # or the workers that it drops would connect again

    async def _serve(self, on_ready: Callable[[], object]) -> None:
        earlier = self._shared.camera_plan.read()
        if earlier:
            self._adopt(earlier)
        following = asyncio.create_task(self._follow_file(on_ready))
        tasks = [following, asyncio.create_task(self._keep_watch())]
        tasks += [asyncio.create_task(engine.stay_connected()) for engine in self._engines]
        while not (self.should_exit or self.stops_with.should_exit):
            failed, _ = await asyncio.wait(tasks, timeout=2 * _TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in failed:
                task.result()
        following.cancel()
        await self._stop_cameras()

    def _welcome(self, accepted: tuple[int, socket.socket] | None) -> None:
        assert accepted

        def on_message(message: Listening) -> None:
            self._set_listening(link, message.anybody)

        def on_gone(task: asyncio.Task[None]) -> None:
            del self._workers[task]
            self._set_listening(link, False)

        link = Link("The worker", on_message, self._registry.answer)
        task = asyncio.create_task(link.run(accepted[1]))
        self._workers[task] = link
        task.add_done_callback(on_gone)

    def _set_listening(self, worker: Link, anybody: bool) -> None:
        if anybody:
            self._listeners.add(worker)
        else:
            self._listeners.discard(worker)
        for engine in self._engines:
            if engine.hello:
                engine.send(Listening(bool(self._listeners)))

    def _take(self, engine: EngineLink, message: Hello | Report | Alerts | Lines) -> None:
        match message:
            case Lines():
                for worker in self._listeners:
                    if worker.can_send:
                        worker.send(message)
            case Report(states):
                self._registry.take_report(engine, states)
            case Alerts(alerts, jpeg, state):
                self._registry.take_report(engine, {alerts[0].camera: state} if state else {})
                self._alerts.publish(alerts, jpeg)
                engine.send(Confirmation())
            case Hello():
                engine.send(Listening(bool(self._listeners)))
                self._assign(engine)

    async def _keep_watch(self) -> None:
        while True:
            self._shared.coordinator_heartbeat.beat()
            self._report_outages()
            self._want_engines()
            await asyncio.sleep(POLL_SECONDS)

    def _report_outages(self) -> None:
        health = {name: self._registry.health(name) for name in self._registry.plan.cameras}
        self._alerts.publish(self._outages.update(health, time.monotonic(), time.time()))
        self._shared.cameras_down.write(self._outages.down)

    def _want_engines(self) -> None:
        """The supervisor starts and ends the engines that run only cameras, as this says."""
        planned = {camera.engine for camera in self._registry.plan.cameras.values()}
        for index, engine in enumerate(self._engines):
            if engine.slot.cameras_only:
                engine.slot.want(index in planned or bool(engine.running))

    async def _follow_file(self, on_ready: Callable[[], object]) -> None:
        while not all(engine.hello for engine in self._engines[: len(self._shared.settings.devices)]):
            await asyncio.sleep(_TICK_SECONDS)
        while True:
            if self._watch.is_due():
                await self._read_file()
            if not self.has_started and self._registry.plan.alerts is not None:
                self.has_started = True
                on_ready()
            await asyncio.sleep(POLL_SECONDS)

    async def _read_file(self) -> None:
        """Takes all of the file, or none of it."""
        try:
            file = await asyncio.to_thread(CamerasFile, self._path)
            if self._watch.changed_while_read():
                return
            if file.is_blank and self._registry.plan.cameras:  # as a save to a full disk leaves it
                raise OptionError(f"{self._path}, line 1: the file is empty. To run no camera, write [cameras] in it")
            configs = [await self._checked(file, config) for config in file.cameras.values()]
            _make_folders(file)
        except NotReadyError:  # no engine can check it just now
            self._watch.read_now()
            return
        except OptionError as error:
            self._refuse(error)
            return
        if self._registry.file_error:
            log.info("%s is good again", self._path)
        self._registry.file_error = None
        plan = self._registry.plan.updated(configs, file.alerts, *self._usable_engines())
        if plan != self._registry.plan:
            log.info("%s: %s", self._path, _describe_change(self._registry.plan, plan))
            self._shared.camera_plan.write(plan)
            self._adopt(plan)

    def _refuse(self, error: OptionError) -> None:
        if self._registry.plan.alerts is None:
            raise error
        if str(error) != self._registry.file_error:
            log.error("The cameras stay as they were: %s", error)
        self._registry.file_error = str(error)
        self._watch.read_later()

    async def _checked(self, file: CamerasFile, config: CameraConfig) -> CameraConfig:
        """With its model's name. Only an engine knows the models' labels."""
        engine = next((each for each in self._engines if each.is_up and not each.slot.cameras_only), None)
        if not engine:
            raise NotReadyError
        answer = await engine.call(Check(config), None)
        if isinstance(answer, Refused):
            with file.blaming_key(config.name, answer.key):
                raise OptionError(answer.why)
        return replace(config, model=answer)

    def _usable_engines(self) -> tuple[list[int], list[int]]:
        """Those that answer requests, and those that may be started for cameras alone."""
        room = {engine.slot.device: engine.room for engine in self._engines if engine.slot.rank == 0}
        shared = []
        dedicated = []
        for index, engine in enumerate(self._engines):
            if not engine.slot.cameras_only:
                shared.append(index)
            elif engine.slot.rank <= room[engine.slot.device]:
                dedicated.append(index)
        return shared, dedicated

    def _adopt(self, plan: Plan) -> None:
        assert plan.alerts is not None
        self._registry.follow(plan)
        self._alerts.configure(plan.alerts)
        self._want_engines()
        for engine in self._engines:
            self._assign(engine)

    def _assign(self, engine: EngineLink) -> None:
        plan = self._registry.plan
        if not engine.hello or plan.alerts is None:
            return
        hosts = {name: self._engines[camera.engine] for name, camera in plan.cameras.items()}
        names = [name for name, host in hosts.items() if host is engine]
        assignment = Assignment(
            cameras={name: plan.cameras[name].config for name in names},
            earlier={name: self._registry.reported[name] for name in names},
            total=len(plan.cameras),
            engines=len({host for host in hosts.values() if host.slot.device == engine.slot.device}),
            snapshots=plan.alerts.snapshots is not None,
        )
        engine.send(assignment)

    async def _stop_cameras(self) -> None:
        self._registry.follow(self._registry.plan._replace(cameras={}))
        for engine in self._engines:
            self._assign(engine)
        end = time.monotonic() + STOP_SECONDS
        while any(engine.running and engine.is_up for engine in self._engines) and time.monotonic() < end:
            await asyncio.sleep(_TICK_SECONDS)


def _make_folders(file: CamerasFile) -> None:
    for name, config in file.cameras.items():
        if config.record:
            with file.blaming_key(name, "record"):
                try:
                    output_folder("record", config.record)
                except OSError as error:
                    raise OptionError(f"record: {config.record}: {error.strerror}") from None


def _describe_change(old: Plan, new: Plan) -> str:
    added = len(new.cameras.keys() - old.cameras.keys())
    removed = len(old.cameras.keys() - new.cameras.keys())
    changed = sum(camera != old.cameras.get(name, camera) for name, camera in new.cameras.items())
    count = len(new.cameras)
    return f"{count} camera{'s' * (count != 1)}: {added} added, {changed} changed, {removed} removed"
