"""Checking a camera's certificate. Python does it for HTTPS, and FFmpeg for RTSPS and RTMPS, with the same roots."""

import socket
import ssl

import certifi

from darkserve.errors import ImageError
from darkserve.media.video.faults import RefusedError
from darkserve.media.video.settings import ConnectionSettings


def trusted_file(settings: ConnectionSettings) -> str:
    """PyAV's FFmpeg looks for the public roots only where the machine that built it had them."""
    return settings.tls_ca or ssl.get_default_verify_paths().cafile or certifi.where()


def ffmpeg_options(settings: ConnectionSettings) -> dict[str, str]:
    if not settings.tls_verify:
        return {"tls_verify": "0"}
    return {"tls_verify": "1", "ca_file": trusted_file(settings)}


def client_context(settings: ConnectionSettings) -> ssl.SSLContext:
    """As FFmpeg checks. The default context of Python 3.13 on refuses certificates that cameras make for themselves."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.tls_verify:
        context.set_ciphers("DEFAULT")  # OpenSSL's. Python's own list lacks the only ones of older cameras.
        context.load_verify_locations(trusted_file(settings))
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a camera's own certificate needs no root
    else:
        context.set_ciphers("DEFAULT:@SECLEVEL=0")
        context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def connect(host: str, port: int, settings: ConnectionSettings, timeout: float) -> ssl.SSLSocket:
    with socket.create_connection((host, port), timeout) as plain:
        return client_context(settings).wrap_socket(plain, server_hostname=host)


def untrusted(error: ssl.SSLCertVerificationError) -> RefusedError:
    return RefusedError(
        f"its TLS certificate is not trusted: {error.verify_message.rstrip('.')}. Trust a camera's own certificate "
        "with --tls-ca FILE, or check none with --no-tls-verify (in Python, tls_ca= and tls_verify=False)"
    )


def failed(error: ssl.SSLError) -> ImageError:
    return ImageError(f"TLS failed ({error.reason}); check that this port of the camera takes TLS 1.2 or later")
