"""The processes that `benchmarks.server` measures with: servers on loopback, wrk and nvidia-smi."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from darkserve.system.paths import cache_folder

DARKSERVE = [sys.executable, "-m", "darkserve"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("DARKSERVE_")}

WRK_THREADS = 4  # two cannot offer an overload

_WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open(os.getenv("IMAGE"), "rb"):read("*a")
if os.getenv("FORM") == "True" then
  wrk.headers["Content-Type"] = "multipart/form-data; boundary=BOUNDARY"
  local part = 'Content-Disposition: form-data; name="image"; filename="image.jpg"'
  wrk.body = table.concat({"--BOUNDARY", part, "", wrk.body, "--BOUNDARY--", ""}, "\\r\\n")
end
local pause = tonumber(os.getenv("PAUSE_MS"))
if pause > 0 then
  function delay() return pause * (0.5 + math.random()) end
end
function done(summary, latency)
  local e = summary.errors
  print(string.format('{"seconds":%f,"replies":%d,"refused":%d,"lost":%d,"p50_ms":%.2f,"p99_ms":%.2f}',
    summary.duration / 1e6, summary.requests, e.status, e.connect + e.read + e.write + e.timeout,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
"""


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process = process
        self.port = port
        self.log = partial(log.read_text, errors="replace")

    def wait_for(self, condition: Callable[[], object]) -> None:
        """The row's time limit bounds this."""
        while True:
            with suppress(ConnectionError):
                if condition():
                    return
            if self.process.poll() is not None:
                raise RuntimeError(f"the server ended with status {self.process.returncode}")
            time.sleep(0.05)

    def call(self, path: str, body: bytes | None = None, **headers: str) -> tuple[http.client.HTTPResponse, bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            reply = connection.getresponse()
            return reply, reply.read()

    def exact_answer(self, model: str, image: bytes) -> bytes:
        """Boxes, scores and classes as binary tensors, since JSON is rounded."""
        length = "Inference-Header-Content-Length"
        reply, body = self.call(f"/v2/models/{model}/infer", image, **{length: "0"})
        if reply.status != 200:
            raise RuntimeError(f"{model} answered {reply.status}: {body!r}")
        return body[int(reply.headers[length]) :]

    def metrics(self) -> Callable[..., float]:
        """A snapshot: a function from a name and labels to the sum of their samples."""
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return lambda name, **labels: sum(
            s.value for s in samples if s.name == f"darkserve_{name}" and labels.items() <= s.labels.items()
        )

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def host_bytes(self) -> int:
        """Shared pages count once. Libraries are left out, since their share depends on what else is running."""
        regions = (region for process in self.processes() for region in process.memory_maps())
        return sum(region.pss for region in regions if ".so" not in region.path)

    def engine_ids(self) -> set[int]:
        return set(map(int, re.findall(r"Engine process (\d+)", self.log())))

    def cpu_seconds(self) -> dict[str, float]:
        """Of the engines, of the server's other processes, and of the runs of wrk that have ended."""
        seconds = {process.pid: sum(process.cpu_times()[:2]) for process in self.processes()}
        engines = sum(seconds.get(pid, 0) for pid in self.engine_ids())
        ended = os.times()
        return {
            "engines": engines,
            "workers": sum(seconds.values()) - engines,
            "wrk": ended.children_user + ended.children_system,
        }


def checkout_variables(checkout: Path) -> dict[str, str]:
    """To run another checkout. It gets a cache of its own, since its kernels differ."""
    path = os.pathsep.join([str(checkout.resolve()), *sys.path])
    return {"PYTHONPATH": path, "XDG_CACHE_HOME": str(cache_folder() / "baseline")}


@contextmanager
def started(command: list[object], folder: Path | None = None, **variables: str) -> Iterator[Server]:
    """The command, given a free loopback port, in a process group of its own that ends with the block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile("a") as log:
        arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port), "--no-access-log"]
        process = subprocess.Popen(
            arguments, cwd=folder, env=ENVIRONMENT | variables, stderr=log, start_new_session=True
        )
        server = Server(process, port, Path(log.name))
        try:
            yield server
        except Exception:
            print(*server.log().splitlines()[-25:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wrk(
    program: str, server: Server, image: Path, connections: int, seconds: int, pause_ms: float, form: bool
) -> dict[str, Any]:
    """Each connection posts, waits for the reply, and pauses for `pause_ms` on average."""
    variables = ENVIRONMENT | {"IMAGE": str(image), "PAUSE_MS": str(pause_ms), "FORM": str(form)}
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_WRK_SCRIPT)
        script.flush()
        flags = [f"-t{min(connections, WRK_THREADS)}", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
        url = f"http://127.0.0.1:{server.port}/detect"
        output = subprocess.check_output([program, *flags, f"-s{script.name}", url], env=variables)
    run = json.loads(output.splitlines()[-1])
    return {
        "connections": connections,
        "requests_per_s": round((run["replies"] - run["refused"]) / run["seconds"], 1),
        **{name: run[name] for name in ("p50_ms", "p99_ms", "replies", "refused", "lost")},
    }


def device_bytes(device: str) -> int | None:
    """All that is in use on the card, as the driver sees it."""
    if not device.startswith("cuda"):
        return None
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={device.partition(':')[2] or 0}"]
    return int(subprocess.check_output(["nvidia-smi", *query])) << 20
