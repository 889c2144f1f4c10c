"""An MJPEG camera on loopback, and waiting for frames."""

import itertools
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av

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
def http_server(reply, certificate=None):
    """Yields the address. `reply` takes the request's handler. `certificate` is a PEM file with its key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                reply(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}/video.mjpg"
        finally:
            server.shutdown()


def mjpeg_camera(pictures=None, part=PART, rate=50, headers=(), certificate=None):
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

    return http_server(reply, certificate)


def send_file(request, data, content_type="application/octet-stream"):
    start, _, end = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
    data = data[int(start) : int(end) + 1 if end else None]
    request.send_response(206 if end else 200)
    request.send_header("Content-Type", content_type)
    request.send_header("Content-Length", len(data))
    request.end_headers()
    request.wfile.write(data)


def hls_camera(folder, certificate=None, segments_at="", **options):
    """A playlist with no end, of three segments at 50 frames a second. `segments_at` is the address of their folder."""
    options = {"hls_time": "0.3", "hls_flags": "omit_endlist", "hls_base_url": segments_at, **options}
    with av.open(folder / "video.mjpg", "w", "hls", options=options) as playlist:
        stream = playlist.add_stream("libx264", 50, {"g": "15", "sc_threshold": "0", "qp": "5"}, width=64, height=64)
        for pixels in cycle(45):
            playlist.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        playlist.mux(stream.encode(None))
    return http_server(lambda request: send_file(request, (folder / request.path[1:]).read_bytes()), certificate)
