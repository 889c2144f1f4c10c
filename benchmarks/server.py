"""Measures the server on loopback with wrk, posting a 640x480 JPEG of about 90 kB to models with seeded weights.

    python -m benchmarks.server --wrk /usr/bin/wrk --out server.json
    python -m benchmarks.server --rows rate,single --serve-flags "--workers 12"

rate      the small model's rate and latency        single    its latency for one client
overload  three times that rate                     sink      the same, with the excess sent to benchmarks/sink.py
large     the large model, then its overload        return    the large model, back from its shadow buffer
many      20 small models where 5 fit               soak      memory, over many requests and reloads
peer      the small model on benchmarks/plain_server.py

Each row prints one line of JSON when it ends. A row that fails or runs out of time says so, and the rest go on.
"""

import argparse
import io
import json
import os
import random
import resource
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.server_rig import DARKSERVE, ENVIRONMENT, Server, checkout_variables, device_bytes, started, wrk
from darkserve.bench.subject import bench_pixels
from darkserve.formats.darknet.weights import HEADER
from darkserve.formats.locate import locate_model
from darkserve.serve.worker.worker import IDLE_SECONDS

Figures = dict[str, Any]

JPEG_BYTES = 90_000
QUEUE_SIZE = 256
CONNECTIONS = 128
OVERLOAD = 3.1  # times the best rate, so that a load which falls a little short still reaches 3


def sample_jpeg(photo: Path | None) -> bytes:
    picture = Image.fromarray(bench_pixels(photo, 3)).resize((640, 480))
    for quality in range(50, 101):
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=quality)
        if file.tell() >= JPEG_BYTES:
            break
    return file.getvalue()


class Bench:
    def __init__(self, flags: argparse.Namespace, folder: Path, image: bytes) -> None:
        self.flags = flags
        self.folder = folder
        self.model_flags = ["--device", flags.device, *(["--half"] if flags.device.startswith("cuda") else [])]
        self.image = image
        self.image_file = folder / "image.jpg"
        self.image_file.write_bytes(image)
        self._kept = ExitStack()  # the last server, since neighbouring rows often want the same one
        self._kept_server: tuple[tuple[object, ...], Server] | None = None
        self._rates: list[Figures] = []
        self._overload_connections = 5 * QUEUE_SIZE

    def model(self, which: str) -> Path:
        """A folder with the `small` or `large` cfg, and weights that give the image a few boxes."""
        folder = self.folder / which
        if not (folder / "model.weights").exists():
            folder.mkdir(exist_ok=True)
            shutil.copy(locate_model(getattr(self.flags, which))[1], folder / "model.cfg")
            self.bench(folder, "--save-weights", folder / "model.weights")
        return folder

    def bench(self, *arguments: object) -> bytes:
        command = [*DARKSERVE, "bench", *arguments, "--image", self.image_file, "--device", self.flags.device]
        precision = ["--precision", "fp16"] if "--half" in self.model_flags else []
        return subprocess.check_output([*map(str, command), *precision], env=ENVIRONMENT, stderr=sys.stderr)

    def images_per_s(self, which: str) -> float:
        """The rate of `darkserve bench`, in full batches."""
        return json.loads(self.bench(self.model(which), "--batch", 32, "--json").splitlines()[0])["images_per_s"]

    def write_variant(self, source: Path, folder: Path, number: int) -> None:
        """The model with its first biases nudged, so that it has a version and answers of its own."""
        data = bytearray((source / "model.weights").read_bytes())
        np.frombuffer(data, "<f4", 4, len(HEADER))[:] += 0.002 * number
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.weights").write_bytes(data)
        if not (folder / "model.cfg").exists():
            shutil.copy(source / "model.cfg", folder)

    @contextmanager
    def ready_server(self, arguments: Sequence[object], checkout: Path | None = None) -> Iterator[Server]:
        """Another checkout gets none of --serve-flags."""
        command = [*DARKSERVE, "serve", *arguments, *self.model_flags, "--queue-size", QUEUE_SIZE]
        variables = checkout_variables(checkout) if checkout else {}
        if not checkout:
            command += shlex.split(self.flags.serve_flags)
        with started(command, checkout, **variables) as server:
            server.wait_for(lambda: "Ready at" in server.log() and server.call("/readyz")[0].status == 200)
            yield server

    def serve(self, *arguments: object) -> Server:
        """A ready server, which runs until another is asked for."""
        if self._kept_server is None or self._kept_server[0] != arguments:
            self.stop()
            self._kept_server = arguments, self._kept.enter_context(self.ready_server(arguments))
        return self._kept_server[1]

    def stop(self, error: Exception | None = None) -> None:
        self._kept_server = None
        self._kept.__exit__(error and type(error), error, None)

    def load(
        self,
        server: Server,
        connections: int,
        seconds: int | None = None,
        pause_ms: float = 0,
        image: Path | None = None,
    ) -> Figures:
        flags = self.flags
        return wrk(
            flags.wrk, server, image or self.image_file, connections, seconds or flags.seconds, pause_ms, flags.form
        )

    def watched_load(
        self,
        server: Server,
        connections: int,
        pause_ms: float = 0,
        seconds: int | None = None,
        image: Path | None = None,
    ) -> Figures:
        """A load, and where the server says that the time went."""
        seconds = seconds or self.flags.seconds
        server.wait_for(lambda: not server.metrics()("queue_depth"))
        before = server.metrics()
        cpu_before = server.cpu_seconds()
        stolen_before = psutil.cpu_times().steal
        figures = self.load(server, connections, seconds, pause_ms, image)
        cores = {name: round((used - cpu_before[name]) / seconds, 2) for name, used in server.cpu_seconds().items()}
        stolen = (psutil.cpu_times().steal - stolen_before) / seconds
        after = server.metrics()

        def gain(name: str, **labels: str) -> float:
            return after(name, **labels) - before(name, **labels)

        def mean(name: str, **labels: str) -> float:
            return gain(f"{name}_sum", **labels) / max(1, gain(f"{name}_count", **labels))

        # wrk's leaving at the end drops the requests under way, which the server counts as 504.
        statuses = {s: gain("requests_total", route="/detect", status=s) for s in ("200", "429", "500", "503")}
        return figures | {
            "statuses": {status: int(count) for status, count in statuses.items() if count},
            "mean_batch": round(mean("batch_size"), 1),
            "mean_ms": {s: round(1000 * mean("stage_seconds", stage=s), 2) for s in ("decode", "queue", "infer")},
            "cores_used": cores,
            "cores_stolen": round(stolen, 2),  # by the host of a virtual machine
        }

    def boxes(self, server: Server) -> int:
        return len(json.loads(server.call("/detect", self.image)[1])["detections"])

    def rate(self) -> Figures:
        server = self.serve(self.model("small"))
        self.load(server, max(self.flags.connections), 1)
        self._rates = [self.watched_load(server, connections) for connections in self.flags.connections]
        return {"jpeg_bytes": len(self.image), "boxes": self.boxes(server), "runs": self._rates}

    def best_run(self) -> Figures:
        return max(self._rates or self.rate()["runs"], key=lambda run: run["requests_per_s"])

    def single(self) -> Figures:
        server = self.serve(self.model("small"))
        self.load(server, 1, 1)
        return self.watched_load(server, 1)

    def overloaded(self, server: Server, best: float) -> Figures:
        """wrk waits for replies, so pauses set the rate. A queue's worth of connections wait, and the rest pause.

        Refusals take time too, so each load corrects the number of connections for the next.
        """
        run = self.watched_load(server, self._overload_connections, 1000 * QUEUE_SIZE / best)
        offered = run["replies"] / self.flags.seconds / best
        corrected = self._overload_connections + (OVERLOAD - offered) * QUEUE_SIZE
        self._overload_connections = round(np.clip(corrected, 4 * QUEUE_SIZE, 6 * QUEUE_SIZE))
        return run | {"offered_over_best": round(offered, 2), "share_of_best": round(run["requests_per_s"] / best, 3)}

    def overload(self) -> Figures:
        """A shared host's speed drifts, so each overload is also compared with a load just before it."""
        best, server, rounds = self.best_run(), self.serve(self.model("small")), []
        self.overloaded(server, best["requests_per_s"])  # to find the number of connections
        for _ in range(self.flags.overloads):
            before = self.watched_load(server, best["connections"])["requests_per_s"]
            run = self.overloaded(server, best["requests_per_s"])
            rounds.append(run | {"share_of_load_before": round(run["requests_per_s"] / before, 3)})
        names = "offered_over_best", "share_of_best", "share_of_load_before"
        return {name: statistics.median(run[name] for run in rounds) for name in names} | {"rounds": rounds}

    def sink(self) -> Figures:
        """The most that any way of refusing could keep, with wrk on the same cores."""
        best, seconds = self.best_run(), self.flags.seconds
        server, rate = self.serve(self.model("small")), best["requests_per_s"]
        with started([sys.executable, "-m", "benchmarks.sink"]) as sink, ThreadPoolExecutor(1) as thread:
            sink.wait_for(lambda: sink.call("/"))
            excess = thread.submit(self.load, sink, int(2.3 * QUEUE_SIZE), seconds, 1000 * QUEUE_SIZE / rate)
            run = self.load(server, best["connections"])
            offered = (run["replies"] + excess.result()["replies"]) / seconds
        return {"offered_over_best": round(offered / rate, 2), "share_of_best": round(run["requests_per_s"] / rate, 3)}

    def peer(self) -> Figures:
        self.stop()
        runs = []
        for workers in self.flags.peer_workers:
            ready = Path(tempfile.mkdtemp(dir=self.folder))
            command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.plain_server:create_app"]
            command += ["--workers", str(workers), "--timeout-worker-healthcheck", "120"]
            variables = {"MODEL": self.model("small"), "DEVICE": self.flags.device, "READY": ready}
            with started(
                command, OMP_NUM_THREADS="1", **{f"PLAIN_{k}": str(v) for k, v in variables.items()}
            ) as server:
                server.wait_for(lambda ready=ready, workers=workers: len(list(ready.iterdir())) >= workers)
                server.wait_for(lambda: server.call("/docs"))
                self.load(server, workers, 1)
                single = self.load(server, 1, 1)["p50_ms"]
                run = self.load(server, max(self.flags.connections))
                runs.append({"workers": workers, "boxes": self.boxes(server), "single_p50_ms": single, **run})
        return {"best_requests_per_s": max(run["requests_per_s"] for run in runs), "runs": runs}

    def large(self) -> Figures:
        self.stop()
        alone = self.images_per_s("large")
        server = self.serve(self.model("large"))
        self.load(server, CONNECTIONS, 1)
        run = self.watched_load(server, CONNECTIONS)
        shares = {"bench_images_per_s": round(alone, 1), "share_of_bench": round(run["requests_per_s"] / alone, 3)}
        return run | shares | {"boxes": self.boxes(server), "overload": self.overloaded(server, run["requests_per_s"])}

    def return_(self) -> Figures:
        """Four copies asked for in turn. A returned copy has no fp32 master, so three fit where one did at first."""
        self.stop()  # what is left of an earlier load would share the reference's batch, and change its last digits
        server = self.serve(self.model("large"))
        expected, sizes = server.exact_answer("large", self.image), server.metrics()
        budget = int(sizes("memory_bytes", use="workspace") + 1.1 * sizes("memory_bytes", use="weights"))
        copies = [self.folder / f"copy{number}" for number in range(4)]
        for copy in copies:
            if not copy.exists():
                shutil.copytree(self.model("large"), copy, copy_function=os.link)
        server = self.serve(*copies, "--gpu-memory", budget)
        times, answers = [], []
        for copy in copies * 8:
            start = time.perf_counter()
            answers.append(server.exact_answer(copy.name, self.image))
            times.append(round(1000 * (time.perf_counter() - start), 2))
        moves = server.metrics()
        counts = {move: int(moves("move_seconds_count", move=move)) for move in ("eviction", "return")}
        if counts["return"] != len(times):
            raise RuntimeError(f"only {counts['return']} of {len(times)} answers took a return: {times}")
        means = {f"{m}_mean_ms": round(1000 * moves("move_seconds_sum", move=m) / n, 2) for m, n in counts.items()}
        bits = {"same_bits": set(answers) == {expected}, "distinct_answers": len(set(answers))}
        return {"median_ms": statistics.median(times), "all_ms": times, **bits, **counts, **means}

    def many(self) -> Figures:
        folder, names = self.folder / "many", [f"m{k:02}" for k in range(20)]
        for number, name in enumerate(names):
            self.write_variant(self.model("small"), folder / name, number)
        server = self.serve("--models", folder)
        expected, sizes = {name: server.exact_answer(name, self.image) for name in names}, server.metrics()
        weights, workspace = (sizes("memory_bytes", use=use) for use in ("weights", "workspace"))
        unbounded, budget = device_bytes(self.flags.device), int(workspace + 5.5 * weights / len(names))
        server = self.serve("--models", folder, "--gpu-memory", budget)
        end = time.monotonic() + self.flags.seconds

        def ask(client: int) -> list[bool]:
            """No two clients share a model, so each image is a batch of one, as it was for `expected`."""
            choose, right = random.Random(client).choice, []
            while time.monotonic() < end:
                name = choose(names[client::4])
                right.append(server.exact_answer(name, self.image) == expected[name])
            return right

        counted, seen = [], []
        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(ask, client) for client in range(4)]
            while not counted or wait(clients, 0.1).not_done:
                sizes = server.metrics()
                counted.append(int(sizes("memory_bytes", use="weights") + sizes("memory_bytes", use="workspace")))
                seen.append(device_bytes(self.flags.device) or 0)
        right = [answer for client in clients for answer in client.result()]
        return {
            "distinct_answers": len(set(expected.values())),
            "answers": len(right),
            "wrong": right.count(False),
            "returns": int(server.metrics()("move_seconds_count", move="return")),
            "budget_bytes": budget,
            "peak_counted_bytes": max(counted),
            # The driver's figure, less what it showed beyond weights and workspace with no budget: the CUDA context.
            "peak_driver_bytes": unbounded and int(max(seen) - (unbounded - weights - workspace)),
        }

    def soak(self) -> Figures:
        folder = self.folder / "soak"
        self.write_variant(self.model("small"), folder, 0)
        server = self.serve(folder, "--watch")
        written = 0

        def taken() -> float:
            return server.metrics()("reloads_total", outcome="taken")

        def run(requests: int, reloads: int) -> Figures:
            nonlocal written
            totals, last = {"replies": 0, "refused": 0, "lost": 0}, written + reloads
            with ThreadPoolExecutor(1) as thread:
                while taken() < last or totals["replies"] < requests:
                    load = thread.submit(self.load, server, CONNECTIONS, 2)
                    while wait([load], 0.2).not_done:
                        if taken() == written < last:
                            self.write_variant(self.model("small"), folder, written := written + 1)
                    totals = {name: count + load.result()[name] for name, count in totals.items()}
            server.wait_for(lambda: not server.metrics()("queue_depth"))
            busy = server.host_bytes()
            time.sleep(2 * IDLE_SECONDS + 0.5)  # the workers give back the pages of their longest queue
            memory = {"busy_host": busy, "host": server.host_bytes(), "device": device_bytes(self.flags.device)}
            return totals | {f"{name}_bytes": size for name, size in memory.items()}

        for _ in range(
            10 * len(server.processes())
        ):  # so that every worker has answered for the metrics, which `run` asks for often
            server.metrics()
        warm = run(self.flags.soak_requests // 4, 5)
        after = run(self.flags.soak_requests, self.flags.soak_reloads)
        growth = {
            f"{k}_growth": warm[f"{k}_bytes"] and round(after[f"{k}_bytes"] / warm[f"{k}_bytes"] - 1, 4)
            for k in ("busy_host", "host", "device")
        }
        return after | growth | {"reloads": self.flags.soak_reloads}


ROWS: dict[str, Callable[[Bench], Figures]] = {
    "rate": Bench.rate,
    "single": Bench.single,
    "overload": Bench.overload,
    "sink": Bench.sink,
    "large": Bench.large,
    "return": Bench.return_,
    "many": Bench.many,
    "peer": Bench.peer,
    "soak": Bench.soak,
}


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise RuntimeError(f"it took more than its time limit, {seconds} s")

    if seconds <= 0:
        raise RuntimeError("no time is left")
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def add_common_flags(parser: argparse.ArgumentParser, seconds: int, soak_reloads: int) -> None:
    """Those that `Bench` reads."""
    for flag, kind, default, text in [
        ("--wrk", str, "wrk", "the program"),
        ("--device", str, "cuda", "cuda and cuda:N run in fp16, and cpu in fp32"),
        ("--small", str, "yolov4-tiny", "a cfg or a shipped name"),
        ("--large", str, "yolov4", "a cfg or a shipped name"),
        ("--seconds", int, seconds, "of each load"),
        ("--soak-requests", int, 200_000, "at least"),
        ("--soak-reloads", int, soak_reloads, "a second or two each"),
        ("--serve-flags", str, "", "more flags for darkserve serve"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (%(default)s)")
    parser.add_argument("--form", action="store_true", help="wrk posts a multipart form, which the peer does not take")


def prepare(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    if not shutil.which(flags.wrk):
        parser.error(f"{flags.wrk} is not a program; name wrk with --wrk")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def parse_flags() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return list(map(int, text.split(",")))

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_common_flags(parser, seconds=6, soak_reloads=20)
    for flag, kind, default, text in [
        ("--rows", lambda text: text.split(","), ",".join(ROWS), "which to measure"),
        ("--image", Path, None, "a photo, in place of bench's sample"),
        ("--connections", numbers, "64,96,128,192", "for the rate; the peer takes the largest"),
        ("--overloads", int, 3, "of the small model"),
        ("--peer-workers", numbers, "16,24,32,48", "the counts to try"),
        ("--row-timeout", int, 240, "seconds"),
        ("--out", Path, None, "a JSON file, written after each row"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (%(default)s)")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    prepare(parser, flags)
    return flags


def main() -> int:
    flags = parse_flags()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(flags, Path(folder), sample_jpeg(flags.image))
        try:
            for row in flags.rows:
                start = time.monotonic()
                try:
                    with time_limit(flags.row_timeout):
                        results[row] = ROWS[row](bench)
                except Exception as error:
                    results[row] = {"failed": str(error)}
                    bench.stop(error)
                print(json.dumps({"row": row, **results[row], "took_s": round(time.monotonic() - start)}), flush=True)
                if flags.out:
                    flags.out.write_text(json.dumps(results, indent=1))
        finally:
            bench.stop()
    return int(any("failed" in figures for figures in results.values()))


if __name__ == "__main__":
    sys.exit(main())
