"""Opening an RTSP or RTMP stream with FFmpeg, and finding the true cause where FFmpeg gives none."""

import http.client
import re
import socket
import ssl
from contextlib import suppress
from urllib.parse import urlsplit

from darkserve.errors import ImageError
from darkserve.media.video import tls
from darkserve.media.video.faults import RefusedError, wrong_login
from darkserve.media.video.ffmpeg import av, explain, open_input
from darkserve.media.video.settings import ConnectionSettings

_PORTS = {"rtsp": 554, "rtsps": 322, "rtmp": 1935, "rtmps": 443}
_PROTOCOLS = {"protocol_whitelist": "rtmp,rtmps,rtp,srtp,tcp,tls,udp,httpproxy"}
_TRANSPORTS = {"tcp": "tcp", "udp": "udp+udp_multicast"}
_NO_ANSWER = av.ExitError, TimeoutError
_NOT_THE_TRANSPORT = av.HTTPUnauthorizedError, av.HTTPNotFoundError, ConnectionRefusedError
_PROBE_SECONDS = 1
_KNOWS_SHA_DIGESTS = av.library_versions["libavformat"] >= (63, 16)


def open_stream(
    url: str, options: dict[str, str], settings: ConnectionSettings, timeout: float
) -> av.container.InputContainer:
    """`timeout` is for opening, and for each later wait on a socket."""
    options = options | tls.ffmpeg_options(settings) | _PROTOCOLS
    microseconds = str(round(1e6 * timeout))
    try:
        if url.startswith("rtmp"):  # its `timeout` would make it listen
            return open_input(url, options | {"rw_timeout": microseconds}, timeout)
        return _open_rtsp(url, options | {"timeout": microseconds, "allowed_media_types": "video"}, settings, timeout)
    except av.HTTPUnauthorizedError:
        raise _login_fault(url, settings, timeout) from None
    except av.error.OSError as error:
        if urlsplit(url).scheme.endswith("s") and not isinstance(error, _NO_ANSWER):
            _check_certificate(url, settings, timeout)
        raise


def _open_rtsp(
    url: str, options: dict[str, str], settings: ConnectionSettings, timeout: float
) -> av.container.InputContainer:
    def open_with(transport: str) -> av.container.InputContainer:
        return open_input(url, options | {"rtsp_transport": _TRANSPORTS[transport]}, timeout)

    if url.startswith("rtsps"):
        return open_with("tcp")
    chosen = settings.rtsp_transport
    try:
        return open_with("tcp" if chosen == "auto" else chosen)  # lost UDP packets smear the picture
    except av.FFmpegError as error:
        if not _may_be_the_transport(error, url, settings):
            raise
        if chosen != "auto":
            hint = f"if the camera does not offer {chosen.upper()}, use --rtsp-transport auto"
            raise ImageError(f"{explain(error)} ({hint})") from None
    return open_with("udp")


def _may_be_the_transport(error: av.FFmpegError, url: str, settings: ConnectionSettings) -> bool:
    """Cameras refuse a transport in many ways, and some by not answering."""
    if not isinstance(error, _NO_ANSWER):
        return not isinstance(error, _NOT_THE_TRANSPORT)
    try:
        _connect(url, settings, _PROBE_SECONDS).close()
    except OSError:  # it is down
        return False
    return True


def _connect(url: str, settings: ConnectionSettings, timeout: float) -> socket.socket:
    parts = urlsplit(url)
    host = parts.hostname or ""
    port = parts.port or _PORTS[parts.scheme]
    if parts.scheme.endswith("s"):
        return tls.connect(host, port, settings, timeout)
    return socket.create_connection((host, port), timeout)


def _check_certificate(url: str, settings: ConnectionSettings, timeout: float) -> None:
    """FFmpeg calls each fault of TLS "Input/output error", so Python shakes hands to learn which it is."""
    with suppress(OSError):
        try:
            _connect(url, settings, timeout).close()
        except ssl.SSLCertVerificationError as error:
            raise tls.untrusted(error) from None
        except ssl.SSLError as error:
            raise tls.failed(error) from None


def _login_fault(url: str, settings: ConnectionSettings, timeout: float) -> RefusedError:
    """FFmpeg answers the last digest challenge, and sends no login at all if it does not know its hash."""
    challenges = []
    if not _KNOWS_SHA_DIGESTS and urlsplit(url).username:
        with suppress(OSError, http.client.HTTPException):
            challenges = _digest_challenges(url, settings, timeout)
    algorithm = re.search(r'algorithm="?(SHA-[\d-]*\d)', challenges[-1], re.I) if challenges else None
    if not algorithm:
        return wrong_login()
    return RefusedError(
        f"it asks for a {algorithm[1].upper()} login, which this PyAV cannot give. "
        "Set the camera's digest to MD5 alone, or use PyAV 19.1 or later, which needs Python 3.12"
    )


def _digest_challenges(url: str, settings: ConnectionSettings, timeout: float) -> list[str]:
    """Asks with no login, so that it counts as no wrong password."""
    parts = urlsplit(url)
    target = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    with _connect(url, settings, timeout) as connection, connection.makefile("rb") as reply:
        connection.sendall(f"DESCRIBE {target} RTSP/1.0\r\nCSeq: 1\r\nAccept: application/sdp\r\n\r\n".encode())
        reply.readline(1000)
        challenges = http.client.parse_headers(reply).get_all("WWW-Authenticate", [])
    return [challenge for challenge in challenges if challenge.lower().startswith("digest")]
