"""One receiver's queue of alerts, and the thread that sends them in order."""

import logging
import math
import ssl
import threading
import time
from collections import deque
from typing import Any, NamedTuple, Protocol

from darkserve.errors import DarkserveError
from darkserve.redaction import redact

log = logging.getLogger(__name__)

MOST_WAITING = 10_000  # past this, the oldest are lost
MOST_WAITING_BYTES = 16 << 20
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 5.0
TIMEOUT_SECONDS = 10.0  # for a receiver's answer
LOSS_REPORT_SECONDS = 10.0  # between two lines of the log


class UnreachableError(DarkserveError):
    """The receiver did not take an alert, and may take it later."""


class RejectedError(DarkserveError):
    """The receiver will never take this alert."""


def certificate_fault(error: BaseException) -> UnreachableError | None:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return None
    why = error.verify_message.rstrip(".")
    return UnreachableError(f"its TLS certificate is not trusted ({why}); name a file that has it in SSL_CERT_FILE")


class Message(NamedTuple):
    camera: str
    type: str
    body: bytes  # the alert as JSON


class Receiver(Protocol):
    """Only its delivery's thread calls it."""

    address: str  # with its secrets

    def connect(self) -> None:
        """Does nothing if it is connected."""

    def send(self, message: Message) -> None: ...

    def close(self) -> None: ...


class Delivery:
    """An alert is sent until the receiver confirms it, so it arrives twice if a confirmation is lost."""

    def __init__(self, name: str, receiver: Receiver) -> None:
        self._name = name
        self._receiver = receiver
        self._changed = threading.Condition()
        self._waiting: deque[Message] = deque()
        self._waiting_bytes = 0
        self._sending: Message | None = None
        self._deadline = math.inf  # for what still waits at the end
        self._sent = 0
        self._lost = 0
        self._reported_lost = 0
        self._reported_at = -math.inf
        self._error: str | None = None
        self._was_rejected = False  # the last alert; only another shows whether that has ended
        self._thread = threading.Thread(target=self._run, daemon=True, name=name)
        self._thread.start()

    @property
    def address(self) -> str:
        return self._receiver.address

    def put(self, message: Message) -> None:
        with self._changed:
            self._waiting.append(message)
            self._waiting_bytes += len(message.body)
            while len(self._waiting) > MOST_WAITING or self._waiting_bytes > MOST_WAITING_BYTES:
                self._pop()
                self._lost += 1
            self._changed.notify()

    def redirect(self, receiver: Receiver) -> None:
        """What waits goes to this receiver, so mending a wrong address loses nothing."""
        with self._changed:
            self._receiver = receiver
            self._changed.notify()

    def status(self) -> dict[str, Any]:
        with self._changed:
            waiting = len(self._waiting) + (self._sending is not None)
            return {
                "receiver": self._name,
                "waiting": waiting,
                "sent": self._sent,
                "lost": self._lost,
                "error": self._error,
            }

    def stop(self, deadline: float) -> None:
        """What waits may still go out until `deadline`, a time of `time.monotonic`."""
        with self._changed:
            self._deadline = deadline
            self._changed.notify()

    def join(self) -> None:
        """After `stop`. It logs what was not sent."""
        self._thread.join(max(0, self._deadline - time.monotonic()))
        status = self.status()
        if status["waiting"] or self._lost > self._reported_lost:
            log.error("%s: stopped, with %d alerts lost in all", self._name, status["lost"] + status["waiting"])

    def _run(self) -> None:
        receiver = self._receiver
        pause = FIRST_PAUSE_SECONDS
        while time.monotonic() < self._deadline:
            if receiver is not self._receiver:
                receiver.close()
                receiver = self._receiver
                pause = FIRST_PAUSE_SECONDS
            was_stopping = self._deadline < math.inf
            worked = self._try_next(receiver)
            self._report_losses()
            if was_stopping and not (worked and self._waiting):
                break
            self._wait(receiver, LONGEST_PAUSE_SECONDS if worked else pause, until_alert=worked)
            pause = FIRST_PAUSE_SECONDS if worked else min(2 * pause, LONGEST_PAUSE_SECONDS)
        receiver.close()

    def _wait(self, receiver: Receiver, seconds: float, until_alert: bool) -> None:
        def has_news() -> bool:
            return self._deadline < math.inf or receiver is not self._receiver or (until_alert and bool(self._waiting))

        with self._changed:
            self._changed.wait_for(has_news, seconds)

    def _try_next(self, receiver: Receiver) -> bool:
        """Sends the oldest alert or, with none, only connects. False if that must be tried again."""
        with self._changed:
            if self._sending is None and self._waiting:
                self._sending = self._pop()
        try:
            receiver.connect()
            if self._sending:
                receiver.send(self._sending)
        except RejectedError as error:
            self._note_error(str(error), "the alert is lost")
            self._finish(lost=True)
            return True
        except Exception as error:
            why = str(error) if isinstance(error, UnreachableError) else redact(f"{type(error).__name__}: {error}")
            self._note_error(why, "alerts wait for it")
            return False
        if self._error and (self._sending or not self._was_rejected):
            log.info("%s: it takes alerts again", self._name)
            self._error = None
        if self._sending:
            self._finish(lost=False)
        return True

    def _pop(self) -> Message:
        message = self._waiting.popleft()
        self._waiting_bytes -= len(message.body)
        return message

    def _finish(self, lost: bool) -> None:
        with self._changed:
            self._sending = None
            self._was_rejected = lost
            self._lost += lost
            self._sent += not lost

    def _note_error(self, why: str, consequence: str) -> None:
        if why != self._error:
            log.warning("%s: %s; %s", self._name, why, consequence)
        self._error = why

    def _report_losses(self) -> None:
        lost = self._lost
        if lost > self._reported_lost and time.monotonic() >= self._reported_at + LOSS_REPORT_SECONDS:
            log.error("%s: %d alerts were lost, %d in all", self._name, lost - self._reported_lost, lost)
            self._reported_lost = lost
            self._reported_at = time.monotonic()
