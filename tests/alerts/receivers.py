"""A real webhook and a real MQTT broker on loopback. Each can stop, and start again at the same port."""

import getpass
import json
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.serve.running import until

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
PASSWORD = "s3cr#t/@x"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Restartable:
    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class Hook(Restartable):
    """`answer` gives the status for an alert, and `alerts` are those that got 200."""

    def __init__(self, certificate=None):
        self.port = free_port()
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}/hook/k3Jd92xQ"
        self.alerts, self.requests, self.answer = [], [], lambda alert: 200
        self._certificate = certificate

    def start(self):
        hook, connections = self, []

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                connections.append(self.connection)
                alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                hook.requests.append((self.path, self.headers))
                status = hook.answer(alert)
                if status == 200:
                    hook.alerts.append(alert)
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("Location", "/elsewhere")
                    self.send_header("Content-Length", 0)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._connections = connections
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Mosquitto(Restartable):
    """It keeps a subscriber's session across its restarts, so `alerts` and `topics` miss nothing."""

    def __init__(self, folder, certificate=None):
        if not MOSQUITTO:
            pytest.skip("The tests of MQTT need a broker: apt-get install mosquitto")
        self.port, self.tls_port = free_port(), free_port()
        self.url = f"mqtt://me:{PASSWORD}@127.0.0.1:{self.port}/home/cameras"
        self.alerts, self.topics = [], []
        passwords, self._settings = folder / "passwords", folder / "mosquitto.conf"
        subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "me", PASSWORD], check=True)
        lines = [f"user {getpass.getuser()}", f"password_file {passwords}", "log_dest none", "set_tcp_nodelay true"]
        lines += ["persistence true", f"persistence_location {folder}/", f"listener {self.port} 127.0.0.1"]
        if certificate:
            lines += [f"listener {self.tls_port} 127.0.0.1", f"certfile {certificate}", f"keyfile {certificate}"]
        self._settings.write_text("\n".join(lines) + "\n")

    def start(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self._settings])
        subscribed = threading.Event()
        client = self._client = Client(CallbackAPIVersion.VERSION2, "reader", clean_session=False)
        client.username_pw_set("me", PASSWORD)
        client.on_connect = lambda *_: client.subscribe("#", 1)
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = self._note
        until(self._connects)
        client.loop_start()
        assert subscribed.wait(60)

    def stop(self):
        self._client.disconnect()
        self._client.loop_stop()
        self.process.terminate()
        self.process.wait()

    def _connects(self):
        with suppress(ConnectionRefusedError):
            self._client.connect("127.0.0.1", self.port)
            return True

    def _note(self, client, data, message):
        self.topics.append(message.topic)
        self.alerts.append(json.loads(message.payload))
