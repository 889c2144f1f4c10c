"""The rows of `benchmarks.cameras` for `darkserve serve --cameras`."""

import http.client
import io
import json
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.camera_meters import FrameLog, Usage
from benchmarks.server_rig import Server, started, wrk

_SHAPES = "zones = {drive = [[0.1, 0.5], [0.9, 0.5], [0.9, 1], [0.1, 1]]}\nlines = {door = [[0.5, 0], [0.5, 1]]}\n"
FLOOD_CONNECTIONS = 1024  # four times the queue
SILENT_SECONDS = 1.5  # after which a camera counts as one of the lost engine's


class Service(NamedTuple):
    server: Server
    log: FrameLog

    def roles(self) -> dict[int, str]:
        found = re.findall(r"(Engine|Coordinator) process (\d+) (runs cameras)?", self.server.log())
        return {int(pid): "camera engine" if cameras else kind.lower() for kind, pid, cameras in found}


@contextmanager
def serving(command: list, urls: list[str], table: str, folder: Path, settle_seconds: float) -> Iterator[Service]:
    """Once every camera has given frames for a while. `table` has more keys for each."""
    file = folder / "site.toml"
    file.write_text("".join(f"[cameras.c{k}]\nurl = '{url}'\n{table}{_SHAPES}" for k, url in enumerate(urls)))
    with started([*command, "--cameras", file]) as server:
        server.wait_for(lambda: server.call("/readyz")[0].status == 200)
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("GET", "/events")
            log = FrameLog(io.BufferedReader(_Arriving(connection.getresponse()), 1 << 20))
            try:
                log.wait_for(lambda: len(log.newest) == len(urls))
                time.sleep(settle_seconds)
                yield Service(server, log)
            finally:
                server.process.terminate()  # which ends the reply
                log.join()


class _Arriving(io.RawIOBase):
    """A reply's bytes as they come. Its own `readline` takes a byte at a time from a chunked reply."""

    def __init__(self, reply: http.client.HTTPResponse) -> None:
        self._reply = reply

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:
        data = self._reply.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def steady(service: Service, seconds: float) -> str:
    usage = Usage(service.server.process.pid)
    time.sleep(seconds)
    end = time.time()
    used = usage.summary(service.roles())
    streams = json.loads(service.server.call("/streams")[1])["streams"]
    on_gpu = sum(stream["decoder"] == "gpu" for stream in streams)
    crossings = sum(sum(stream["counts"]["lines"]["door"].values()) for stream in streams)
    return f"{service.log.summary(usage.start, end)}; {on_gpu} decoded on the GPU; {crossings} crossings; {used}"


def flooded(service: Service, program: str, image: Path, seconds: float) -> str:
    usage = Usage(service.server.process.pid)
    run = wrk(program, service.server, image, FLOOD_CONNECTIONS, round(seconds), 0, False)
    end = time.time()
    used = usage.summary(service.roles())
    statuses: Counter[str] = Counter()
    metrics = service.server.call("/metrics")[1].decode()
    for status, count in re.findall(r'requests_total\{.*route="/detect",status="(\d+)".*\} (\S+)', metrics):
        statuses[status] += round(float(count))
    left = statuses.pop("504", 0)  # the server counts those whose client has left, as wrk does at its end
    return (
        f"{service.log.summary(usage.start, end)}; HTTP: {run['requests_per_s']:,.0f} answers a second, "
        f"wrk had {run['refused']:,} refusals and {run['lost']} errors, the server sent {dict(statuses)}, "
        f"and {left} requests had no client left; {used}"
    )


def interrupted(service: Service, number: signal.Signals) -> str:
    """Sends the newest engine that has cameras that signal."""
    log = service.log
    roles = service.roles()
    engines = [pid for pid in roles if roles[pid] == "camera engine"] or sorted(service.server.engine_ids())
    start = time.time()
    os.kill(engines[-1], number)
    time.sleep(SILENT_SECONDS)
    running = {frame.source for frame in log.between(start + SILENT_SECONDS / 3, start + SILENT_SECONDS * 2 / 3)}
    lost = log.newest.keys() - running
    silent_until = start + SILENT_SECONDS * 2 / 3
    log.wait_for(lambda: all(log.newest[source].read_at > silent_until for source in lost))
    back = time.time() - start
    time.sleep(1)
    frames = log.between(start, time.time())
    numbers = [[frame.number for frame in frames if frame.source == source] for source in running]
    missing = sum(later - earlier - 1 for each in numbers for earlier, later in pairwise(each))
    return (
        f"its {len(lost)} cameras are back in {back:.1f} s; "
        f"the other {len(running)} lose {missing} of {missing + sum(map(len, numbers)):,} frames"
    )
