"""Numbers the alerts of all cameras, keeps the newest, and passes each to the receivers."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from darkserve.streams.alerts.alert import Alert
from darkserve.streams.alerts.delivery import Delivery, Message, Receiver
from darkserve.streams.alerts.settings import AlertSettings
from darkserve.streams.alerts.snapshots import SnapshotFolder
from darkserve.system.terminal import printable

log = logging.getLogger(__name__)

MOST_KEPT = 1000
DISK_SECONDS = 2.0  # for which alerts wait for their snapshot
LAST_SECONDS = 2.0  # for what still waits for a receiver at the end


@dataclass(eq=False)
class _Pending:
    """One frame's alerts, which wait for their snapshot or for those before them."""

    alerts: list[dict[str, Any]]
    jpeg: bytes | None  # until it is written
    deadline: float


class AlertService:
    """Any thread may call it. `publish` waits for no disk and no receiver."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._last_id = time.time_ns() // 1000  # so that ids rise across restarts, and JavaScript still holds them
        self._kept: deque[dict[str, Any]] = deque(maxlen=MOST_KEPT)
        self._pending: deque[_Pending] = deque()
        self._deliveries: dict[str, Delivery] = {}
        self._folder: SnapshotFolder | None = None
        self._disk_is_slow = False
        self._closed = False
        threading.Thread(target=self._write_snapshots, daemon=True, name="snapshots").start()

    def configure(self, settings: AlertSettings) -> None:
        """A receiver that stays keeps its queue, also where its address changes."""
        with self._changed:
            if settings.snapshots != (self._folder and self._folder.path):
                self._folder = SnapshotFolder(settings.snapshots) if settings.snapshots else None
            for name, address in ("webhook", settings.webhook), ("mqtt", settings.mqtt):
                delivery = self._deliveries.get(name)
                if address and not delivery:
                    self._deliveries[name] = Delivery(name, _receiver(name, address))
                elif address and delivery and address != delivery.address:
                    delivery.redirect(_receiver(name, address))
                elif delivery and not address:
                    del self._deliveries[name]
                    delivery.stop(-math.inf)
                    delivery.join()

    def publish(self, alerts: Sequence[Alert], jpeg: bytes | None = None) -> None:
        """`jpeg` is the picture of their frame. It is saved if the settings name a folder.

        Call it every second, even with no alerts, since it also sends on those whose snapshot is overdue.
        """
        with self._changed:
            numbered = [{"id": self._last_id + k, **alert.to_dict()} for k, alert in enumerate(alerts, 1)]
            self._last_id += len(numbered)
            if numbered:
                picture = jpeg if self._folder else None
                self._pending.append(_Pending(numbered, picture, time.monotonic() + DISK_SECONDS))
            self._release(time.monotonic())

    def after(self, alert_id: int = 0) -> list[dict[str, Any]]:
        """Of the newest thousand, those with a greater id, oldest first."""
        with self._changed:
            return [alert for alert in self._kept if alert["id"] > alert_id]

    def snapshot(self, alert_id: int) -> bytes | None:
        """The JPEG of one of the newest thousand; None if it has none, or the file is gone."""
        with self._changed:
            path = next((alert.get("snapshot") for alert in self._kept if alert["id"] == alert_id), None)
        try:
            return Path(path).read_bytes() if path else None
        except OSError:
            return None

    def status(self) -> list[dict[str, Any]]:
        """For each receiver: how many alerts wait, were sent and were lost, and its fault."""
        with self._changed:
            return [delivery.status() for delivery in self._deliveries.values()]

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, DISK_SECONDS)
            self._release(math.inf)
            self._closed = True
            self._changed.notify_all()
            deliveries = list(self._deliveries.values())
        for delivery in deliveries:
            delivery.stop(time.monotonic() + LAST_SECONDS)
        for delivery in deliveries:
            delivery.join()

    def _release(self, now: float) -> None:
        """Sends on the alerts that have their snapshot, need none, or have waited too long for it."""
        had_pending = bool(self._pending)
        while self._pending and (not self._pending[0].jpeg or self._pending[0].deadline <= now):
            pending = self._pending.popleft()
            if pending.jpeg and not self._disk_is_slow:
                log.error("The disk is too slow for snapshots, so some alerts go out with none")
                self._disk_is_slow = True
            for alert in pending.alerts:
                self._kept.append(alert)
                message = Message(alert["camera"], alert["type"], orjson.dumps(alert))
                for delivery in self._deliveries.values():
                    delivery.put(message)
        if had_pending:
            self._changed.notify_all()

    def _write_snapshots(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closed)
                if self._closed:
                    return
                pending = self._pending[0]
                pending.deadline = time.monotonic() + DISK_SECONDS  # or under load each would expire as it is written
                folder = self._folder
            first = pending.alerts[0]
            path = (
                folder and pending.jpeg and folder.save(pending.jpeg, first["camera"], first["timestamp"], first["id"])
            )
            with self._changed:
                if path and pending in self._pending:
                    for alert in pending.alerts:
                        alert["snapshot"] = printable(str(path))
                    self._disk_is_slow &= len(self._pending) > 1
                pending.jpeg = None
                self._release(time.monotonic())


def _receiver(name: str, address: str) -> Receiver:
    """Each needs an extra."""
    if name == "mqtt":
        from darkserve.streams.alerts.mqtt import Broker

        return Broker(address)
    from darkserve.streams.alerts.webhook import Webhook

    return Webhook(address)
