"""What the cameras' coordinator tells the engines and the HTTP workers, and what they tell it."""

from typing import Any, NamedTuple

from darkserve.streams.alerts import Alert
from darkserve.streams.cameras_file import CameraConfig
from darkserve.streams.feeds import StreamState


class Hello(NamedTuple):
    """An engine has loaded its models, and takes cameras."""

    room: int  # for so many engines on its device that run only cameras


class Check(NamedTuple):
    """Asks an engine whether it can run a camera. The answer is its model's name, or a `Refused`."""

    config: CameraConfig


class Refused(NamedTuple):
    key: str  # of the camera's table
    why: str


class Assignment(NamedTuple):
    """All the cameras that an engine is to run. It restarts only those that have changed."""

    cameras: dict[str, CameraConfig]  # by name, each with its model's name
    earlier: dict[str, StreamState]  # whose totals a camera that starts carries on
    total: int  # cameras, in all the engines
    engines: int  # that have cameras on this device
    snapshots: bool  # alerts have pictures


class Report(NamedTuple):
    """All of an engine's cameras, by name, with any that are still stopping."""

    states: dict[str, StreamState]


class Alerts(NamedTuple):
    """Those of one frame."""

    alerts: list[Alert]
    jpeg: bytes | None
    state: StreamState | None  # of their camera, so that its counts are never behind its alerts


class Confirmation(NamedTuple):
    """The coordinator has taken the oldest `Alerts` that it had not confirmed."""


class Listening(NamedTuple):
    """Whether anybody reads /events. Lines are made only then."""

    anybody: bool


class Lines(NamedTuple):
    text: str


class Query(NamedTuple):
    """A worker's call of a method of `LiveStreams`. The coordinator passes `picture` on to the camera's engine."""

    method: str
    arguments: tuple[Any, ...] = ()
