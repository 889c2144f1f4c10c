"""Measures the server in turn with another checkout of darkserve, with default flags, and prints a table as it goes.

    python -m benchmarks.server_versus --baseline ../old-checkout small.jpg large.jpg
    python -m benchmarks.server_versus --try 1x10,2x10,3x9 small.jpg large.jpg

rate      both servers' rates, for each JPEG          single  their medians for one client, for the last JPEG
overload  three times the best rate                   soak    errors and memory, over many requests and reloads
large     the large model's rate, over bench's

Each figure is the median of five loads. --try instead gives one short load to each count of engines and workers.
A part that fails or runs out of time says so, and the rest go on. The models are those of benchmarks.server.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.server import Bench, Figures, add_common_flags, prepare, time_limit
from benchmarks.server_rig import Server

CONNECTIONS = 224  # a little under the queue's size


class Versus:
    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.flags = flags
        self.bench = Bench(flags, folder, flags.jpegs[0].read_bytes())
        self.best_rate = 0.0
        self._baseline: Server | None = None
        self._running = ExitStack()

    def stop(self, error: Exception | None = None) -> None:
        self.bench.stop(error)
        self._stop_baseline()

    def _stop_baseline(self) -> None:
        self._baseline = None
        self._running.close()

    def ours(self) -> Server:
        return self.bench.serve(self.bench.model("small"))

    def both(self) -> dict[str, Server]:
        """They start one after the other, so that neither disturbs the other's timing of its kernels."""
        ours = self.ours()
        if not self._baseline:
            self._baseline = self._running.enter_context(
                self.bench.ready_server([self.bench.model("small")], checkout=self.flags.baseline)
            )
        return {"ours": ours, "baseline": self._baseline}

    def start(self) -> None:
        for name, server in self.both().items():
            show(f"start, {name}", f"{describe_processes(server)}, {self.bench.boxes(server)} boxes")

    def in_turn(self, title: str, figure: str, jpeg: Path, connections: int, seconds: int) -> float:
        """Shows each server's median load by that figure, and their ratio. Gives ours."""
        servers = self.both()
        runs: dict[str, list[Figures]] = {name: [] for name in servers}
        for server in servers.values() if connections > 1 else ():
            self.bench.load(server, connections, 1, image=jpeg)
        for _ in range(self.flags.repeats):
            for name, server in servers.items():
                runs[name].append(self.bench.watched_load(server, connections, seconds=seconds, image=jpeg))
        medians = {name: median_run(loads, figure) for name, loads in runs.items()}
        for name, run in medians.items():
            values = [each[figure] for each in runs[name]]
            show(f"{title}, {name}", f"{run[figure]:g} ({min(values):g} to {max(values):g}); {describe_load(run)}")
        show(f"{title}, RATIO", f"{medians['ours'][figure] / medians['baseline'][figure]:.2f}")
        return medians["ours"][figure]

    def rate(self) -> None:
        for jpeg in self.flags.jpegs:
            rate = self.in_turn(f"answers/s, {jpeg.name}", "requests_per_s", jpeg, CONNECTIONS, self.flags.seconds)
            self.best_rate = self.best_rate or rate

    def single(self) -> None:
        jpeg = self.flags.jpegs[-1]
        self.in_turn(f"one client's ms, {jpeg.name}", "p50_ms", jpeg, 1, 1)

    def overload(self) -> None:
        self._stop_baseline()
        server = self.ours()
        best = self.best_rate or self.bench.watched_load(server, CONNECTIONS)["requests_per_s"]
        self.bench.overloaded(server, best)  # to find the number of connections
        runs = [self.bench.overloaded(server, best) for _ in range(self.flags.repeats)]
        run = median_run(runs, "share_of_best")
        statuses = sorted({status for each in runs for status in each["statuses"]})
        outcome = f"statuses {' '.join(statuses)}, {sum(each['lost'] for each in runs)} lost"
        show("overload", f"{run['share_of_best']:.0%} of the best at {run['offered_over_best']} times it; {outcome}")
        show("", describe_load(run))

    def soak(self) -> None:
        self._stop_baseline()
        run = self.bench.soak()
        errors = run["refused"] + run["lost"]
        show("soak", f"{run['replies']} requests, {run['reloads']} reloads, {errors} errors")
        host = f"host {run['host_growth']:+.1%} to {run['host_bytes'] / 1e6:.0f} MB"
        show("soak, memory", f"{host}, card {run['device_growth'] or 0:+.1%}")

    def large(self) -> None:
        self.stop()
        alone = self.bench.images_per_s("large")
        server = self.bench.serve(self.bench.model("large"))
        self.bench.load(server, CONNECTIONS, 1)
        runs = [self.bench.watched_load(server, CONNECTIONS) for _ in range(self.flags.repeats)]
        run = median_run(runs, "requests_per_s")
        share = f"{run['requests_per_s']:g}/s, {run['requests_per_s'] / alone:.1%} of bench's {alone:.0f}"
        show("large model", f"{share}; {describe_processes(server)}")
        show("", describe_load(run))

    def try_counts(self, counts: str) -> None:
        engines, workers = counts.split("x")
        server = self.bench.serve(self.bench.model("small"), "--engines", engines, "--workers", workers)
        self.bench.load(server, CONNECTIONS, 1)
        for jpeg in self.flags.jpegs:
            run = self.bench.watched_load(server, CONNECTIONS, seconds=1, image=jpeg)
            show(f"{counts}, {jpeg.name}", f"{run['requests_per_s']:g}/s; {describe_load(run)}")


PARTS = {"start": 75, "rate": 70, "single": 25, "overload": 30, "soak": 65, "large": 120}  # with the most seconds


def median_run(runs: list[Figures], figure: str) -> Figures:
    middle = statistics.median_low(run[figure] for run in runs)
    return next(run for run in runs if run[figure] == middle)


def describe_processes(server: Server) -> str:
    engines = len(server.engine_ids())
    return f"{engines} engines, {max(0, len(server.processes()) - engines - 1)} workers"


def describe_load(run: Figures) -> str:
    """Where the time went."""
    cores = " ".join(f"{name} {used:.1f}" for name, used in run["cores_used"].items())
    stages = " ".join(f"{name} {ms:g}" for name, ms in run["mean_ms"].items())
    errors = f"; {run['refused']} refused, {run['lost']} lost" if run["refused"] or run["lost"] else ""
    return f"batch {run['mean_batch']}; cores: {cores}; ms: {stages}{errors}"


def show(title: str, text: str) -> None:
    print(f"{title:40} {text}", flush=True)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jpegs", nargs="+", type=Path, help="the smallest first")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--baseline", type=Path, metavar="DIR", help="the other checkout")
    mode.add_argument("--try", dest="counts", metavar="ENGINESxWORKERS,...", help="try these, and compare nothing")
    parser.add_argument("--parts", default=",".join(PARTS), help="which to measure (%(default)s)")
    parser.add_argument("--repeats", type=int, default=5, help="loads for each median (%(default)s)")
    parser.add_argument("--time-limit", type=int, default=235, help="seconds for all the parts (%(default)s)")
    add_common_flags(parser, seconds=2, soak_reloads=10)
    flags = parser.parse_args()
    if flags.baseline and not (flags.baseline / "darkserve").is_dir():
        parser.error(f"{flags.baseline} is no checkout of darkserve")
    if not set(flags.parts.split(",")) <= PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}")
    prepare(parser, flags)
    return flags


def main() -> int:
    flags = parse_flags()
    end = time.monotonic() + flags.time_limit
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        versus = Versus(flags, Path(folder))
        parts: list[tuple[str, Callable[[], None], int]]
        if flags.counts:
            parts = [(counts, partial(versus.try_counts, counts), 60) for counts in flags.counts.split(",")]
        else:
            parts = [(name, getattr(versus, name), PARTS[name]) for name in flags.parts.split(",")]
        try:
            for name, measure, seconds in parts:
                started = time.monotonic()
                try:
                    with time_limit(min(seconds, int(end - started))):
                        measure()
                    show(f"({name} took {time.monotonic() - started:.0f} s)", "")
                except Exception as error:
                    failed = True
                    show(name, f"FAILED: {error}")
                    versus.stop(error)
        finally:
            versus.stop()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
