"""HTTP requests to one camera: its login, its certificate, and failures in plain words."""

import logging
import re
import ssl
import warnings
from contextvars import ContextVar
from functools import cached_property
from http.client import responses
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase, HTTPBasicAuth, HTTPDigestAuth

from darkserve.errors import ImageError, root_cause
from darkserve.media.video import tls
from darkserve.media.video.faults import wrong_login
from darkserve.media.video.settings import ConnectionSettings
from darkserve.system.version import VERSION

NETWORK_ERRORS = (OSError, ValueError, urllib3.exceptions.HTTPError)  # those of `requests` are OSErrors
_MOST_REDIRECTIONS = 8

# urllib3's log has each request's whole address, so it is muted in the threads that talk to cameras and webhooks.
_is_muted = ContextVar("is_muted", default=False)
for _name in "urllib3.connection", "urllib3.connectionpool":
    logging.getLogger(_name).addFilter(lambda _: not _is_muted.get())


def mute_request_log() -> None:
    """For the calling thread."""
    _is_muted.set(True)


class HttpClient:
    """The login goes only to the camera's own host, and only once that has asked for it."""

    def __init__(self, url: str, settings: ConnectionSettings, timeout: float) -> None:
        self._camera = urlsplit(url)
        self.url = self._camera._replace(netloc=self._camera.netloc.rpartition("@")[2]).geturl()
        self._timeout = timeout
        self._verify = settings.tls_verify and tls.trusted_file(settings)
        self._login: AuthBase | None = None
        self._session = requests.Session()
        self._session.auth = lambda request: request  # or it would send a login from ~/.netrc
        self._session.headers.update({"User-Agent": f"darkserve/{VERSION}", "Accept-Encoding": "identity"})
        self._session.mount("https://", _TlsAdapter(settings))
        if not settings.tls_verify:  # which the user has chosen
            message = f".* to host '{re.escape(self._camera.hostname or '')}'"
            warnings.filterwarnings("ignore", message, urllib3.exceptions.InsecureRequestWarning)

    def get(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        """Its body is yet to be read. A refusal raises ImageError, and a failure one of NETWORK_ERRORS."""
        reply = self._send(url, headers)
        if reply.status_code == 401 and self._login is None and self._may_log_in(reply.url):
            reply.close()
            self._login = self._login_for(reply.headers.get("WWW-Authenticate", ""))
            reply = self._send(reply.url, headers)
        if reply.ok:
            return reply
        reply.close()
        if reply.status_code == 401:
            raise wrong_login()
        raise ImageError(f"Server returned {reply.status_code} {responses.get(reply.status_code, '')}".strip())

    def close(self) -> None:
        self._session.close()

    def _send(self, url: str, headers: dict[str, str] | None) -> requests.Response:
        """Follows redirections itself, since `requests` would answer another host's digest challenge."""
        mute_request_log()
        for _ in range(_MOST_REDIRECTIONS):
            login = self._login if self._may_log_in(url) else None
            reply = self._session.get(
                url,
                headers=headers,
                auth=login,
                stream=True,
                timeout=self._timeout,
                verify=self._verify,
                allow_redirects=False,
            )
            if not reply.next:
                return reply
            reply.close()
            url = str(reply.next.url)
        raise ImageError("it redirects without end")

    def _may_log_in(self, url: str) -> bool:
        target = urlsplit(url)
        keeps_tls = target.scheme in (self._camera.scheme, "https")
        return self._camera.username is not None and target.hostname == self._camera.hostname and keeps_tls

    def _login_for(self, challenge: str) -> AuthBase:
        user = self._camera.username or ""
        password = self._camera.password or ""
        if re.search(r"(?i)(^|,\s*)digest ", challenge):
            return HTTPDigestAuth(unquote(user), unquote(password))
        return HTTPBasicAuth(unquote_to_bytes(user), unquote_to_bytes(password))


class _TlsAdapter(HTTPAdapter):
    def __init__(self, settings: ConnectionSettings) -> None:
        super().__init__()
        self._settings = settings

    @cached_property
    def _context(self) -> ssl.SSLContext:
        return tls.client_context(self._settings)

    def build_connection_pool_key_attributes(self, *arguments: Any, **keywords: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **keywords)
        return host, {**pool, "ssl_context": self._context}


def network_fault(error: BaseException) -> ImageError:
    """The first cause of one of NETWORK_ERRORS. The texts of the later ones hold the address's path."""
    error = root_cause(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return tls.untrusted(error)
    if isinstance(error, ssl.SSLError):
        return tls.failed(error)
    if isinstance(error, TimeoutError):
        return ImageError("no answer")
    if isinstance(error, OSError) and error.strerror:
        return ImageError(error.strerror)
    return ImageError(f"the HTTP request failed ({type(error).__name__})")
