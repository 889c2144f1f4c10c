"""Alerts on their way to a real webhook and a real broker."""

import base64
import logging
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from darkserve.streams.alerts import Alert, delivery
from tests.alerts.receivers import PASSWORD, Hook, Mosquitto, free_port
from tests.cameras.test_tls import make_certificate
from tests.serve.running import until


def publish(service, numbers, camera="gate"):
    service.publish([Alert("enter", camera, 1.5, zone="drive", detection={"track_id": k}) for k in numbers])


def numbers(receiver, count):
    until(lambda: len(receiver.alerts) >= count)
    return [alert["track_id"] for alert in receiver.alerts]


def status(service, **wanted):
    return until(lambda: next((each for each in service.status() if wanted.items() <= each.items()), None))


def fault(service):
    return until(lambda: service.status()[0]["error"])


@pytest.fixture(params=["webhook", "mqtt"])
def receiver(request):
    receiver = request.getfixturevalue("hook" if request.param == "webhook" else "broker")
    receiver.key = request.param
    return receiver


def test_both_receivers_get_what_the_log_has(hook, broker, service):
    service.use(webhook=hook.url.replace("//", f"//me:{PASSWORD}@"), mqtt=broker.url)
    publish(service, range(20))
    publish(service, [20], "a/b+#")
    assert numbers(hook, 21) == numbers(broker, 21) == list(range(21))
    assert hook.alerts == broker.alerts == service.after()
    assert broker.topics[19:] == ["home/cameras/gate/enter", "home/cameras/a_b__/enter"]
    path, headers = hook.requests[0]
    assert (path, headers["Content-Type"]) == ("/hook/k3Jd92xQ", "application/json")
    assert base64.b64decode(headers["Authorization"].split()[1]).decode() == f"me:{PASSWORD}"


def test_a_receiver_that_is_down_for_a_minute_gets_all_in_order(receiver, service, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    clock = SimpleNamespace(skipped=0, monotonic=lambda: time.monotonic() + clock.skipped)
    monkeypatch.setattr(delivery, "time", clock)
    service.use(**{receiver.key: receiver.url})
    publish(service, [0])
    status(service, sent=1)
    numbers(receiver, 1)
    receiver.stop()
    for second in range(1, 61):
        publish(service, [second])
        clock.skipped += 1
        time.sleep(0.002)
    status(service, waiting=60, error="Connection refused")
    receiver.start()
    assert numbers(receiver, 61) == list(range(61))
    status(service, waiting=0, sent=61, lost=0, error=None)
    assert caplog.text.count("Connection refused; alerts wait") == caplog.text.count("takes alerts again") == 1
    assert "k3Jd92xQ" not in caplog.text and "s3cr" not in caplog.text
    clock.skipped = 0


def test_a_full_queue_loses_the_oldest_and_says_so(receiver, service, monkeypatch, caplog):
    monkeypatch.setattr(delivery, "MOST_WAITING", 5)
    receiver.stop()
    service.use(**{receiver.key: receiver.url})
    publish(service, [0])
    until(lambda: service._deliveries[receiver.key]._sending)
    publish(service, range(1, 21))
    status(service, waiting=6, lost=15)
    until(lambda: "alerts were lost" in caplog.text)
    receiver.start()
    assert numbers(receiver, 6) == [0, 16, 17, 18, 19, 20]


def test_a_webhook_that_hangs_holds_up_nothing_else(hook, broker, service):
    release = threading.Event()
    hook.answer = lambda alert: release.wait() and 200
    service.use(webhook=hook.url, mqtt=broker.url)
    publish(service, range(5))
    assert numbers(broker, 5) == list(range(5))
    assert not hook.alerts
    release.set()
    assert numbers(hook, 5) == list(range(5))


def test_a_frozen_broker_is_noticed_and_loses_nothing(broker, service, monkeypatch):
    service.use(mqtt=broker.url)
    publish(service, [0])
    status(service, sent=1)
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "TIMEOUT_SECONDS", 0.1)
        broker.process.send_signal(signal.SIGSTOP)
        try:
            publish(service, [1, 2])
            status(service, error="no answer", waiting=2)
        finally:
            broker.process.send_signal(signal.SIGCONT)
    until(lambda: {1, 2} <= set(numbers(broker, 3)))
    status(service, sent=3, lost=0)


@pytest.mark.parametrize(
    ("code", "arrived", "lost"), [(503, [0, 1], 0), (404, [0, 1], 0), (302, [0, 1], 0), (400, [1], 1)]
)
def test_only_an_alert_that_is_itself_refused_is_given_up(hook, service, caplog, code, arrived, lost):
    answers = iter([code])
    hook.answer = lambda alert: next(answers, 200)
    service.use(webhook=hook.url)
    publish(service, [0, 1])
    status(service, waiting=0, lost=lost)
    assert numbers(hook, 1) == arrived
    assert f"it answered {code}" in caplog.text
    assert {path for path, _ in hook.requests} == {"/hook/k3Jd92xQ"}


def test_mending_the_password_sends_what_waited(broker, service):
    service.use(mqtt=broker.url.replace(PASSWORD, "wrong"))
    assert fault(service) == "the broker refused the connection: Not authorized"  # before any alert
    publish(service, range(3))
    service.use(mqtt=broker.url)
    assert numbers(broker, 3) == [0, 1, 2]


def test_the_end_sends_what_it_can_and_logs_the_rest(hook, service, caplog):
    service.use(webhook=hook.url, mqtt=f"mqtt://127.0.0.1:{free_port()}")
    publish(service, range(10))
    service.close()
    assert len(hook.alerts) == 10
    assert "mqtt: stopped, with 10 alerts lost" in caplog.text and "webhook: stopped" not in caplog.text


def test_receivers_that_come_and_go_leave_no_threads(hook, broker, service):
    before = threading.active_count()
    for k in range(5):
        service.use(webhook=hook.url, mqtt=broker.url)
        publish(service, [k])
        status(service, receiver="mqtt", sent=1)
        status(service, receiver="webhook", sent=1)
        service.use()
    until(lambda: threading.active_count() <= before)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
@pytest.mark.parametrize("key", ["webhook", "mqtt"])
def test_certificates_are_checked(key, service, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path / "own.pem")
    with Hook(certificate) if key == "webhook" else Mosquitto(tmp_path, certificate) as receiver:
        url = receiver.url if key == "webhook" else f"mqtts://me:{PASSWORD}@127.0.0.1:{receiver.tls_port}"
        service.use(**{key: url})
        publish(service, [0])
        assert "certificate is not trusted" in fault(service)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        service.use(**{key: url + "/again"})
        assert numbers(receiver, 1) == [0]
