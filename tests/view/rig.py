"""A real view, whose frames the test publishes."""

import http.client
import io
import json
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import httpx
import numpy as np
from PIL import Image

import darkserve
from darkserve.api.live_view import LiveView
from darkserve.media.drawing import class_colour
from darkserve.media.video.status import SourceStatus
from tests.cameras.streams import mjpeg_camera
from tests.cli.running import COMMAND
from tests.networks import scene

SIZE = (640, 360)


class Rig(ExitStack):
    def __init__(self, cfg, sources=("rtsp://door/live", "yard.mp4"), key=""):
        super().__init__()
        self.enter_context(mock.patch.dict("os.environ", DARKSERVE_API_KEY=key))
        self.model = self.enter_context(darkserve.load(cfg, device="cpu"))
        self.statuses = [SourceStatus(source) for source in sources]
        self.view = self.enter_context(LiveView("0", lambda: self.statuses))
        self.get = self.enter_context(httpx.Client(base_url=self.view.url, timeout=60, trust_env=False)).get
        self.conversions = self.lines = 0

    def show(self, stream, column=0, pixels=None, padding="", **more):
        """A frame with a red cell in that column of the third row."""
        frame, status = scene({(column, 2): "red"}, SIZE) if pixels is None else pixels, self.statuses[stream]
        status.state, status.frames = "live", status.frames + 1

        def convert():
            self.conversions += 1
            return frame

        def line():
            self.lines += 1
            return json.dumps({"frame": status.frames, "padding": padding})

        self.view.publish(stream, self.model.detect(frame), convert, line, {"infer": 2.0}, **more)


@contextmanager
def watching(cfg, *flags, cameras=1):
    """The real command, on cameras in which a red cell walks past a blue one. Yields a URL, it and its output."""
    pictures = [scene({(0, 0): "blue", (k // 7, 2): (220, 0, 0)}, SIZE) for k in range(28)]
    with ExitStack() as stack:
        urls = [stack.enter_context(mjpeg_camera(pictures, rate=14)) for _ in range(cameras)]
        arguments = ["detect", "-m", cfg, "--device", "cpu", "--json", "--track", "--view", "0", *flags]
        arguments += [url.replace("//", "//me:secret@") for url in urls]
        printed = stack.enter_context(tempfile.TemporaryFile("w+"))
        process = stack.enter_context(
            subprocess.Popen(COMMAND + arguments, stdout=printed, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        url = next(found[1] for line in process.stderr if (found := re.search(r"view is at (\S+)", line)))
        yield url, process, printed


def open_stream(url, path):
    """The reply, which reads nothing ahead."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("GET", path, headers={"Connection": "close"})
    return connection.getresponse()


def next_jpeg(reply):
    """Of an MJPEG reply; None at its end."""
    if (boundary := reply.readline()) == b"--frame--":
        return None
    assert boundary == b"--frame\r\n"
    headers = http.client.parse_headers(reply)
    assert headers["Content-Type"] == "image/jpeg"
    return reply.read(int(headers["Content-Length"]) + 2)[:-2]


def opened(data):
    return Image.open(io.BytesIO(data))


def boxed_column(data):
    """Which of a picture's four columns has a red object's box drawn along the foot of the third row; None if none."""
    pixels = np.asarray(opened(data).convert("RGB")).astype(int)
    height, width = pixels.shape[:2]
    foot = pixels[height * 3 // 4 - 4 : height * 3 // 4 + 4, width // 8 :: width // 4]
    drawn = np.flatnonzero((foot[..., 1] > class_colour(0)[1] / 2).any(axis=0))  # the cell itself has no green
    return drawn.item() if len(drawn) == 1 else None
