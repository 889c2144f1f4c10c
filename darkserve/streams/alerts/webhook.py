"""Posts each alert to an address."""

from contextlib import suppress
from http import HTTPStatus
from http.client import responses
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.auth import HTTPBasicAuth

from darkserve.errors import root_cause
from darkserve.media.video import tls
from darkserve.media.video.http_client import NETWORK_ERRORS, mute_request_log, network_fault
from darkserve.media.video.settings import ConnectionSettings
from darkserve.streams.alerts import delivery
from darkserve.streams.alerts.delivery import Message, RejectedError, UnreachableError, certificate_fault
from darkserve.system.version import VERSION

# These are about one alert, which must not hold up the rest. Any other refusal may end, as when a proxy restarts.
_REJECTIONS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_MOST_READ = 1 << 16  # of a reply, which is read only to keep the connection


class Webhook:
    """A redirection is not followed, since it could turn the POST into a GET, or lead to another host."""

    def __init__(self, address: str) -> None:
        self.address = address
        parts = urlsplit(address)
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._session = requests.Session()
        self._session.headers.update({"User-Agent": f"darkserve/{VERSION}", "Content-Type": "application/json"})
        if parts.username is None:
            self._session.auth = lambda request: request  # or it would send a login from ~/.netrc
        else:
            self._session.auth = HTTPBasicAuth(unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or ""))

    def connect(self) -> None:
        """A request connects by itself."""

    def send(self, message: Message) -> None:
        status = self._post(message.body)
        if not 200 <= status < 300:
            fault = RejectedError if status in _REJECTIONS else UnreachableError
            raise fault(f"it answered {status} {responses.get(status, '')}".strip())

    def close(self) -> None:
        self._session.close()

    def _post(self, body: bytes) -> int:
        mute_request_log()
        try:
            reply = self._session.post(
                self._url,
                body,
                stream=True,
                timeout=delivery.TIMEOUT_SECONDS,
                verify=tls.trusted_file(ConnectionSettings()),
                allow_redirects=False,
            )
        except NETWORK_ERRORS as error:
            raise certificate_fault(root_cause(error)) or UnreachableError(str(network_fault(error))) from None
        with reply, suppress(*NETWORK_ERRORS):
            if "Content-Length" in reply.headers:  # else it may never end
                reply.raw.read(_MOST_READ)
        return reply.status_code
