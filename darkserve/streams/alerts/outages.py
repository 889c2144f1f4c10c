"""Says when a camera has gone down, and when it is back. A quick reconnection or restart is neither."""

from collections.abc import Iterable, Mapping

from darkserve.streams.alerts.alert import Alert

DOWN_SECONDS = 5.0  # for a camera that has a fault
STARTING_SECONDS = 60.0  # for one that has none, as while its model loads or it waits for a key frame


class Outages:
    def __init__(self, down: Iterable[str] = ()) -> None:
        """`down` are the cameras that the receivers take to be down."""
        self._not_live_since: dict[str, float] = {}
        self.down = set(down)

    def update(self, cameras: Mapping[str, tuple[bool, str | None]], now: float, timestamp: float) -> list[Alert]:
        """`cameras` says of each whether it is live, and its fault. `now` is a time of `time.monotonic`."""
        self._not_live_since = {
            name: self._not_live_since.get(name, now) for name, (is_live, _) in cameras.items() if not is_live
        }
        self.down &= cameras.keys()
        alerts = []
        for name, (is_live, error) in cameras.items():
            if is_live and name in self.down:
                self.down.remove(name)
                alerts.append(Alert("camera_up", name, timestamp))
            if is_live or name in self.down:
                continue
            if now - self._not_live_since[name] >= (DOWN_SECONDS if error else STARTING_SECONDS):
                self.down.add(name)
                alerts.append(Alert("camera_down", name, timestamp, error=error))
        return alerts
