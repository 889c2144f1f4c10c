"""How cameras are connected to."""

import os
import ssl
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from darkserve.errors import OptionError
from darkserve.options import parse_switch, refusal

RtspTransport = Literal["auto", "tcp", "udp"]


@dataclass(frozen=True)
class ConnectionSettings:
    rtsp_transport: RtspTransport = "auto"
    tls_ca: str | None = None  # a PEM file of the certificates to trust, in place of the public roots
    tls_verify: bool = True

    @classmethod
    def parse(cls, rtsp_transport: Any, tls_ca: Any, tls_verify: Any, as_flags: bool = False) -> Self:
        """From a user's values. With `as_flags`, a refusal names the command line's flags."""

        def name(setting: str) -> str:
            return "--" + setting.replace("_", "-") if as_flags else setting

        if rtsp_transport not in get_args(RtspTransport):
            raise refusal(name("rtsp_transport"), "auto, tcp or udp", rtsp_transport)
        verify = parse_switch("tls_verify", tls_verify)
        if tls_ca is None:
            return cls(rtsp_transport, None, verify)
        if not verify:
            raise OptionError(f"{name('tls_ca')} has no effect where certificates are not checked; choose one")
        return cls(rtsp_transport, _certificate_file(name("tls_ca"), tls_ca), verify)


def _certificate_file(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise refusal(name, "the path of a file", value)
    path = os.fsdecode(value)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise OptionError(f"{name}: {path} holds no certificate in PEM form (-----BEGIN CERTIFICATE-----)") from None
    except OSError as error:
        raise OptionError(f"{name}: {path}: {error.strerror}") from None
    return os.path.abspath(path)  # noqa: PTH100 (a link may be pointed at a renewed certificate)
