"""Opens the port and runs the server: under a supervisor, or as one process."""

import gc
import ipaddress
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from PIL import Image

from darkserve.errors import OptionError
from darkserve.serve.embedded import InProcess, check_files
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.processes import HttpServer, MakeServer, ServerProcesses, on_hangup, stop_on_signals
from darkserve.serve.settings import Settings
from darkserve.serve.worker.worker import Worker
from darkserve.system.resources import raise_descriptor_limit

log = logging.getLogger(__name__)


def run_server(settings: Settings, make_server: MakeServer) -> None:
    models = check_files(settings)
    listeners = _listen(settings)
    warn_if_open(listeners[0].getsockname()[0], settings.api_key)
    url = url_of(listeners[0])
    log.info("Listening on %s with %s", url, f"--workers {settings.workers}" if settings.workers else "one process")
    on_ready = partial(log.info, "Ready at %s", url)
    raise_descriptor_limit()
    prepare_interpreter()
    shared = SharedState(settings)
    if settings.workers:
        ServerProcesses(shared, models, listeners, make_server).run(on_ready)
    else:
        _run_as_one(make_server(Worker(shared, 0)), InProcess(shared, models), listeners[0], on_ready)


def prepare_interpreter() -> None:
    Image.init()  # or each worker's first image would wait for the decoders' imports
    gc.freeze()  # the collector would stall requests, and unshare forked pages, to look through the modules
    sys.setswitchinterval(0.001)  # a thread that reads a model must not hold up those that answer


def warn_if_open(address: str, key: str | None) -> None:
    if not key and not ipaddress.ip_address(address).is_loopback:
        log.warning("Listening beyond loopback with no key: anyone who can connect is served. Set DARKSERVE_API_KEY")


def refuse_if_open(address: str | int, key: str | None, flags: str) -> None:
    if not key and not ipaddress.ip_address(address).is_loopback:
        raise OptionError(f"{flags} would show the pictures to other machines. Set DARKSERVE_API_KEY first")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen(settings: Settings) -> list[socket.socket]:
    """A socket for each worker, so that the kernel deals out the connections. One shared socket would not."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if settings.cameras:
            refuse_if_open(address[0], settings.api_key, f"--cameras with --host {settings.host}")
        # Without port sharing at first, so that another server on the port is an error.
        first = socket.create_server(address, family=family, backlog=2048)
        if settings.workers <= 1:
            return [first]
        with first:
            address = first.getsockname()
        return [
            socket.create_server(address, family=family, backlog=2048, reuse_port=True) for _ in range(settings.workers)
        ]
    except (OSError, UnicodeError) as error:
        raise OptionError(f"Cannot listen on {settings.host}:{settings.port} (--host, --port): {error}") from None


def _run_as_one(server: HttpServer, engine: InProcess, listener: socket.socket, on_ready: Callable) -> NoReturn:
    failures = []

    def run_engine() -> None:
        try:
            engine.run(on_ready)
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    stop_on_signals(server)
    if engine.coordinator:
        engine.coordinator.stops_with = server  # or the viewers' endless replies would hold the server up
        on_hangup(engine.coordinator.reload)
    threading.Thread(target=run_engine, name="engine", daemon=True).start()
    server.run([listener])
    engine.stop_cameras()
    if not failures:
        os._exit(0)  # without waiting for a model that may be loading
    if not engine.has_started:
        raise failures[0]
    # A lost CUDA context stays lost for the life of the program.
    log.error("The engine failed, so the server starts again", exc_info=failures[0])
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
