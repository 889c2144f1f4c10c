"""A real server with a cameras file, and a camera in which a test moves one red object."""

import time
from contextlib import ExitStack

from tests.cameras.streams import PART, http_server
from tests.networks import CELL, encoded, scene, write_classifier, write_detector
from tests.serve.running import until
from tests.site.running import Site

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


class GateSite(Site):
    """Its one camera, `gate`, has a zone, a line and a second model whose best class is `label`."""

    def __init__(self, folder, alerts, label="red", **settings):
        self.stage = Stage()
        self.cameras = {"gate": {"url": self.stage.url, "then": "hues"}}
        self.more = f"{SHAPES}[alerts]\n{alerts}"
        models = write_wide_detector(folder / "colours"), write_classifier(folder / "hues", labels=(label, "g", "b"))
        super().__init__(folder, self.cameras, *models, more=self.more, **settings)

    def __enter__(self):
        super().__enter__()
        self.wait_frames(30)  # what is there at the start gives no alert
        return self

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.stage.close()

    def gate(self):
        return until(lambda: self.streams().get("gate"))

    def wait_frames(self, count):
        first = self.gate()["frames"]
        until(lambda: self.gate()["frames"] >= first + count)

    def walk(self, *columns):
        for column in columns:
            self.stage.column = column
            self.wait_frames(3)
