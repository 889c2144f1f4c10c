"""The real server, with a cameras file."""

import json
from contextlib import contextmanager

from tests.serve.running import Server, until
from tests.view.rig import open_stream

RATE = 25


def toml_of(cameras, more=""):
    """`cameras` has each one's address, or its whole table."""
    tables = {name: {"url": table} if isinstance(table, str) else table for name, table in cameras.items()}
    lines = []
    for name, table in tables.items():
        lines += [f"[cameras.{name}]", *(f"{key} = {_value(value)}" for key, value in table.items())]
    return "\n".join([*lines, more])


def _value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_value(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


class Site(Server):
    def __init__(self, folder, cameras, *arguments, more="", workers=1, **settings):
        self.file = folder / "site.toml"
        self.write(cameras, more)
        super().__init__(*arguments, "--cameras", self.file, workers=workers, rigged=True, **settings)

    def write(self, cameras, more=""):
        draft = self.file.with_suffix(".new")
        draft.write_text(toml_of(cameras, more))
        draft.replace(self.file)

    def overview(self):
        return until(lambda: (reply := self.get("/streams")).is_success and reply.json())

    def streams(self):
        return {stream["name"]: stream for stream in self.overview()["streams"]}

    def wait_until_live(self, *names):
        """Until just those cameras are there, and all live."""
        wanted = dict.fromkeys(names, "live")

        def all_live():
            streams = self.streams()
            return {name: stream["state"] for name, stream in streams.items()} == wanted and streams

        return until(all_live)

    @contextmanager
    def events(self):
        with open_stream(self.url, "/events") as reply:
            yield map(json.loads, reply)

    def next_event(self, camera, wanted=lambda event: True):
        with self.events() as events:
            return next(event for event in events if event["camera"] == camera and wanted(event))

    def alerts(self, after=0):
        return self.get("/alerts", params={"after": after}).json()["alerts"]


def seen(event):
    return [detection["label"] for detection in event["detections"]]
