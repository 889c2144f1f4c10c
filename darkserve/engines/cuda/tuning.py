"""Choosing each convolution's kernel: by the cost model, or by timing its first few suggestions once and for all."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence

from darkserve.engines.cuda import cache, driver
from darkserve.engines.cuda.convolutions import AnyProblem, variants
from darkserve.engines.cuda.convolutions.chain import ChainProblem
from darkserve.engines.cuda.convolutions.problem import Variant
from darkserve.engines.cuda.driver import Gpu, Stream
from darkserve.engines.cuda.launch import Launch, Node
from darkserve.engines.cuda.source import kernels_digest
from darkserve.system.resources import usable_cores

log = logging.getLogger(__name__)

CONTENDERS = 6
CHAIN_CONTENDERS = 3  # each takes several times as long to compile, and serves no other layer
HOPELESS = 1.5  # times the least cost
HOPELESS_IN_FP32 = 2.5  # on a GeForce card only timing can tell whether tensor cores beat multiply-adds
REPEATS = 8  # in one graph, so that a short kernel's time is not the launch's
LONG_CLOCKS = 1_000_000  # a graph need not last longer than this to be timed well
SECONDS = 30.0  # for one model, with the compiling. What is left waits for the next start.
REPORT_SECONDS = 5.0
RUN = min(16, usable_cores())  # problems whose kernels are compiled side by side, between looks at the clock


def contenders(problem: AnyProblem) -> list[Variant]:
    """The likeliest, and the likeliest of each other kernel, since the cost model compares those least well."""
    ranked = variants(problem)
    if isinstance(problem, ChainProblem):
        return ranked[:CHAIN_CONTENDERS]
    leaders = {type(variant): variant for variant in reversed(ranked)}.values()

    def hopeful(among: Iterable[Variant], factor: float) -> list[Variant]:
        return [variant for variant in among if variant.cost(problem) <= factor * ranked[0].cost(problem)]

    others = hopeful(leaders, HOPELESS_IN_FP32 if problem.bf16x3 else HOPELESS)
    return list(dict.fromkeys(hopeful(ranked[:CONTENDERS], HOPELESS) + others))


def within_time(problems: Sequence[AnyProblem]) -> Iterator[Sequence[AnyProblem]]:
    """Runs of the problems, for as long as tuning may take."""
    started = reported = time.monotonic()
    for done in range(0, len(problems), RUN):
        now = time.monotonic()
        if now - started > SECONDS:
            log.info("Tuned %d of %d layer shapes; the rest use estimates until the next start", done, len(problems))
            return
        if now - reported > REPORT_SECONDS or done == 0:
            log.info("Tuning kernels for at most %.0f s: %d of %d layer shapes done", SECONDS, done, len(problems))
            reported = now
        yield problems[done : done + RUN]


def time_launches(
    gpu: Gpu, launches: Sequence[Launch], stream: Stream, rounds: int = 2, repeats: int = REPEATS
) -> list[float]:
    """The milliseconds of each. They are timed in turns, so that a drifting clock favours none."""
    chain = [(), *((k,) for k in range(repeats - 1))]
    graphs = [gpu.graph([Node(launch, after, early=True) for after in chain]) for launch in launches]
    times = [[driver.milliseconds(graph, stream) / repeats for graph in graphs] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def repeats_for(problem: AnyProblem) -> int:
    return min(REPEATS, max(1, round(LONG_CLOCKS / variants(problem)[0].cost(problem))))


class Tuner:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._measured: dict[AnyProblem, Variant | None] = {}

    def measured(self, problem: AnyProblem) -> Variant | None:
        """A stored choice counts only if it still names one of the problem's variants."""
        if problem not in self._measured:
            name = cache.fetch(_key(problem))
            self._measured[problem] = next((v for v in variants(problem) if repr(v).encode() == name), None)
        return self._measured[problem]

    def undecided(self, problem: AnyProblem) -> bool:
        return not self.measured(problem) and len(contenders(problem)) > 1

    def choice(self, problem: AnyProblem) -> Variant:
        return self.measured(problem) or variants(problem)[0]

    def measure(self, problem: AnyProblem, launches: dict[Variant, Launch], stream: Stream) -> None:
        times = time_launches(self._gpu, list(launches.values()), stream, repeats=repeats_for(problem))
        self._measured[problem] = fastest = list(launches)[times.index(min(times))]
        cache.store(_key(problem), repr(fastest).encode())


def _key(problem: AnyProblem) -> str:
    return f"choice {kernels_digest()} {problem}"
