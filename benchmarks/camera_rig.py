"""Real cameras on loopback, for the benchmark and the tests: MediaMTX, and threads that publish clips to it."""

import itertools
import json
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

HOST = "127.0.0.1"
_TICK = Fraction(1, 90000)


def write_clip(path: Path, frames: Iterable[np.ndarray], rate: int = 30, **options: str) -> Path:
    """H.264 as cameras send it, with no B-frames. In a .ts file each key frame states its size."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "bf": "0", **options})
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _free_udp_pair() -> int:
    """RTP takes an even port, and RTCP the next."""
    while True:
        port = _free_port() & ~1
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as a, socket.socket(type=socket.SOCK_DGRAM) as b:
            a.bind((HOST, port))
            b.bind((HOST, port + 1))
            return port


class RtspServer(AbstractContextManager):
    """The `mediamtx` on PATH, with every other service off. Anyone may publish; reading takes `login`, if given.

    With `certificate`, a PEM file that holds its key too, it also serves RTSPS and RTMPS.
    """

    def __init__(
        self,
        transport: str = "tcp",
        rtmp: bool = False,
        login: tuple[str, str] = ("any", ""),
        certificate: Path | None = None,
    ) -> None:
        self.transport, self.port, self.rtmp_port, udp = transport, _free_port(), _free_port(), _free_udp_pair()
        self._settings = {
            **dict.fromkeys(("api", "metrics", "pprof", "playback", "hls", "webrtc", "srt"), False),
            "logLevel": "error",
            "rtspTransports": [transport],
            "rtspAddress": f"{HOST}:{self.port}",
            "rtpAddress": f"{HOST}:{udp}",
            "rtcpAddress": f"{HOST}:{udp + 1}",
            "rtmp": rtmp,
            "rtmpAddress": f"{HOST}:{self.rtmp_port}",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": login[0], "pass": login[1], "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        self.tls_ports = {"rtsps": _free_port(), "rtmps": _free_port()} if certificate else {}
        if certificate:
            self._settings |= dict.fromkeys(("rtspEncryption", "rtmpEncryption"), "optional")
            for scheme, port in self.tls_ports.items():
                self._settings[f"{scheme}Address"] = f"{HOST}:{port}"
                self._settings[f"{scheme[:-1]}ServerCert"] = str(certificate)
                self._settings[f"{scheme[:-1]}ServerKey"] = str(certificate)
            self._settings["rtmp"] = True

    def url(self, path: str) -> str:
        return f"rtsp://{HOST}:{self.port}/{path}"

    def __enter__(self) -> "RtspServer":
        """May be entered again, on the same ports."""
        self._folder = tempfile.TemporaryDirectory()
        (settings := Path(self._folder.name, "mediamtx.yml")).write_text(json.dumps(self._settings))
        self.process = subprocess.Popen(["mediamtx", settings], cwd=self._folder.name)
        for port in [self.port, *[self.rtmp_port] * self._settings["rtmp"], *self.tls_ports.values()]:
            while not _listens(port):
                if self.process.poll() is not None:
                    raise RuntimeError("mediamtx did not start")
                time.sleep(0.02)
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Publisher(AbstractContextManager):
    """Sends a .ts clip round and round, at `rate` frames a second, until it is left or the server goes."""

    def __init__(self, server: RtspServer, path: str, clip: Path, rate: int = 30) -> None:
        self._rate, self._stop = rate, threading.Event()
        self._output = av.open(server.url(path), "w", "rtsp", options={"rtsp_transport": server.transport})
        with av.open(clip) as source:
            self._stream = self._output.add_stream_from_template(source.streams.video[0])
        self._output.start_encoding()
        self.play(clip)
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def play(self, clip: Path) -> None:
        """Changes the clip within the connection."""
        with av.open(clip) as source:
            self._packets = itertools.cycle([bytes(packet) for packet in source.demux(video=0) if packet.size])

    def _send(self) -> None:
        start = time.monotonic()
        with suppress(av.FFmpegError), self._output:
            for number in itertools.count():
                if self._stop.wait(start + number / self._rate - time.monotonic()):
                    return
                packet = av.Packet(next(self._packets))
                packet.stream, packet.time_base = self._stream, _TICK
                packet.pts = packet.dts = round(number / self._rate / _TICK)
                self._output.mux(packet)

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
