"""Publishes each alert to an MQTT broker, under PREFIX/CAMERA/TYPE."""

import queue
import re
import secrets
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from darkserve.media.video import tls
from darkserve.media.video.settings import ConnectionSettings
from darkserve.streams.alerts import delivery
from darkserve.streams.alerts.delivery import Message, UnreachableError, certificate_fault
from darkserve.streams.alerts.settings import topic_prefix

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_AT_LEAST_ONCE = 1
_NOT_IN_TOPICS = re.compile(r"[/+#\x00-\x1f\x7f-\x9f]")


class Broker:
    """Each connection has a new client, so that paho sends nothing again by itself, out of order."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._parts = urlsplit(address)
        self._prefix = topic_prefix(address)
        self._client: Client | None = None
        self._answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # a fault, or None for a confirmation

    def connect(self) -> None:
        if self._client and self._answers.empty():
            return
        self.close()
        client = self._new_client()
        try:
            client.connect(self._parts.hostname or "", self._parts.port or _PORTS[self._parts.scheme])
        except OSError as error:
            raise certificate_fault(error) or UnreachableError(error.strerror or "no answer") from None
        self._client = client
        client.loop_start()
        self._await_answer()

    def send(self, message: Message) -> None:
        assert self._client
        topic = f"{self._prefix}/{_NOT_IN_TOPICS.sub('_', message.camera)}/{message.type}"
        self._client.publish(topic, message.body, _AT_LEAST_ONCE)
        self._await_answer()

    def close(self) -> None:
        if self._client:
            self._client.disconnect()
            self._client.loop_stop()
            self._client = None

    def _new_client(self) -> Client:
        answers = self._answers = queue.SimpleQueue()
        client = Client(CallbackAPIVersion.VERSION2, f"darkserve{secrets.token_hex(6)}", reconnect_on_failure=False)
        client.connect_timeout = delivery.TIMEOUT_SECONDS
        client.on_connect = lambda _client, _data, _flags, reason, _properties: answers.put(
            f"the broker refused the connection: {reason}" if reason.is_failure else None
        )
        client.on_publish = lambda *_: answers.put(None)
        client.on_disconnect = lambda *_: answers.put("the broker closed the connection")
        if self._parts.username is not None:
            password = self._parts.password
            client.username_pw_set(unquote(self._parts.username), password and unquote(password))
        if self._parts.scheme == "mqtts":
            client.tls_set_context(tls.client_context(ConnectionSettings()))
        return client

    def _await_answer(self) -> None:
        try:
            fault = self._answers.get(timeout=delivery.TIMEOUT_SECONDS)
        except queue.Empty:
            fault = "no answer"
        if fault:
            self.close()
            raise UnreachableError(fault)
