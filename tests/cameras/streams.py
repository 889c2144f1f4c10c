"""An MJPEG camera on loopback, and waiting for frames."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.networks import LABELS, encoded, scene

PART = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %(length)d\r\n\r\n%(jpeg)b\r\n"


def cycle(count):
    return [scene({(1, 2): LABELS[k % 3]}) for k in range(count)]


def until(frames, wanted):
    """The frames up to the first that is wanted. pytest's timeout ends a wait in vain."""
    seen = []
    while not seen or not wanted(seen[-1]):
        seen.append(next(frames))
    return seen


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


@contextmanager
def http_server(reply):
    """Yields the address. `reply` takes the request's handler."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                reply(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video.mjpg"
        finally:
            server.shutdown()


def mjpeg_camera(pictures=None, part=PART, rate=50, headers=()):
    """Sends `pictures` round and round."""
    jpegs = [each if isinstance(each, bytes) else encoded(each, "JPEG", quality=95) for each in pictures or [scene()]]

    def reply(request):
        request.send_response(200)
        for header in [("Content-Type", "multipart/x-mixed-replace; boundary=frame"), *headers]:
            request.send_header(*header)
        request.end_headers()
        for jpeg in itertools.cycle(jpegs):
            request.wfile.write(part % {b"length": len(jpeg), b"jpeg": jpeg})
            time.sleep(1 / rate)

    return http_server(reply)
