"""A small upload to /detect or /classify, answered as the application would, without the cost of its framework."""

import time

from fastapi import Response
from starlette.types import Receive

from darkserve.api import envelope, native
from darkserve.api.intake import parts_of, query_fields
from darkserve.serve.gateway import Gateway
from darkserve.serve.ticket import Ticket


class Upload:
    def __init__(self, gateway: Gateway, route: str, query: bytes, headers: envelope.Headers) -> None:
        self._gateway, self._route, self.started = gateway, route, time.monotonic()
        self._in_query, self._content_type = query_fields(query), headers.get(b"content-type")
        self.model = envelope.evident_model(gateway, self._in_query, headers)
        self.request_id = envelope.request_id_of(headers)
        self.chunks: list[bytes] = []

    async def answer(self, ticket: Ticket, receive: Receive) -> tuple[Response, str]:
        """The reply, and the code of its error if it is one."""
        body = b"".join(self.chunks)
        self.chunks.clear()
        try:
            with ticket:
                ticket.take(len(body))
                parts = await parts_of(body, self._content_type, self._gateway, ticket)
                image, fields = native.image_and_fields(parts, self._in_query)
                return await native.IMAGE_ROUTES[self._route](self._gateway, ticket, image, fields, receive), ""
        except Exception as error:
            failure = envelope.logged_failure(error, self.request_id, "POST", self._route)
            return envelope.error_reply(self._route, failure), failure.code

    def record(self, status: int, code: str) -> None:
        outcome = envelope.Outcome(self.request_id, "POST", self._route, self._route, status, code)
        envelope.record(self._gateway, outcome, self.started)
