"""A real server with a cameras file, and a camera in which a test moves one red object."""

import time
from contextlib import ExitStack

from tests.cameras.streams import PART, http_server
from tests.networks import CELL, encoded, scene, write_detector
from tests.serve.running import Server, until

COLUMNS = 16
SHAPES = "zones.yard = [[0.7, 0.5], [1, 0.5], [1, 1], [0.7, 1]]\nlines.door = [[0.5, 0], [0.5, 1]]\n"


def write_wide_detector(folder):
    """Its boxes are three cells wide, so an object that moves by one cell keeps its track."""
    cfg = write_detector(folder, size=(COLUMNS * CELL, 4 * CELL))
    cfg.write_text(cfg.read_text().replace(f"anchors={CELL},", f"anchors={3 * CELL},"))
    return cfg


class Stage(ExitStack):
    """An MJPEG camera. The object is in `column`, or nowhere. While `is_on` is false, it answers 404."""

    def __init__(self):
        super().__init__()
        self.column, self.is_on = None, True
        cells = {None: {}} | {column: {(column, 2): "red"} for column in range(COLUMNS)}
        self._jpegs = {k: encoded(scene(v, (512, 288), (COLUMNS, 4)), "JPEG", quality=95) for k, v in cells.items()}
        self.url = self.enter_context(http_server(self._reply))
        self.callback(setattr, self, "is_on", False)

    def _reply(self, request):
        request.send_response(200 if self.is_on else 404)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        while self.is_on:
            jpeg = self._jpegs[self.column]
            request.wfile.write(PART % {b"length": len(jpeg), b"jpeg": jpeg})
            time.sleep(1 / 25)


class Site(ExitStack):
    """Its one camera is `gate`. `more` follows its url and shapes in the file."""

    def __init__(self, folder, more="", arguments=(), **settings):
        super().__init__()
        self.stage = self.enter_context(Stage())
        self.file = folder / "site.toml"
        self.file.write_text(f"[cameras.gate]\nurl = '{self.stage.url}'\n{SHAPES}{more}")
        model = write_wide_detector(folder / "colours")
        self.server = self.enter_context(Server(model, *arguments, "--cameras", self.file, **settings))
        self.wait_frames(30)  # what is there at the start gives no alert

    def gate(self):
        return self.server.get("/streams").json()["streams"][0]

    def alerts(self, after=0):
        return self.server.get("/alerts", params={"after": after}).json()["alerts"]

    def wait_frames(self, count):
        first = self.gate()["frames"]
        until(lambda: self.gate()["frames"] >= first + count)

    def walk(self, *columns):
        for column in columns:
            self.stage.column = column
            self.wait_frames(3)
