"""Prometheus metrics, summed over all the server's processes.

They are kept in anonymous shared memory. prometheus_client would map files, and a full disk then kills with SIGBUS.
"""

import json
import mmap
import threading
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class _Family(NamedTuple):
    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()  # a counter has none


_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_FAMILIES = {
    "requests": _Family("Replies sent", ("route", "status", "model")),
    "request_seconds": _Family("From a request's headers to its reply", ("route", "model"), _SECONDS),
    "stage_seconds": _Family("Time in decode, queue and infer", ("model", "stage"), _SECONDS),
    "batch_size": _Family("Images in a batch", ("model",), (1, 2, 4, 8, 16, 32, 64, 128)),
    "fp16_overflows": _Family("Images run again in fp32", ("model",)),
    "dropped": _Family("Requests dropped from the queue", ("model",)),
    "move_seconds": _Family("Loads, evictions and returns of models", ("move",), _SECONDS),
    "moved_bytes": _Family("Weights loaded, evicted and returned", ("move",)),
    "reloads": _Family("Changed models, by whether they were taken", ("outcome",)),
    "restarts": _Family("Processes that died and were started again", ("process",)),
}
_ROW = len(_SECONDS) + 2  # a series is its sum, and then the count in each bucket
_MOST_SERIES = 1 << 14
_KEY_BYTES = 1 << 22


class Metrics:
    """What one process records. The process that replaces it carries on in the same memory."""

    def __init__(self) -> None:
        self._keys = mmap.mmap(-1, _KEY_BYTES)  # a line of JSON for each series
        self._values = memoryview(mmap.mmap(-1, 8 * _ROW * _MOST_SERIES)).cast("d")
        self._starts: dict[tuple[str, ...], int] = {}
        self._lock = threading.Lock()

    def record(self, *key: str, value: float = 1) -> None:
        """Adds to a counter, or observes in a histogram. `key` is the metric's name, and then its labels' values."""
        with self._lock:
            start = self._starts[key] if key in self._starts else self._add(key)
            if start is None:
                return
            self._values[start] += value
            self._values[start + 1 + bisect_left(_FAMILIES[key[0]].buckets, value)] += 1

    def series(self) -> Iterable[tuple[tuple[str, ...], np.ndarray]]:
        keys = [tuple(json.loads(line)) for line in self._lines().splitlines()]
        return zip(keys, np.reshape(self._values, (-1, _ROW)), strict=False)

    def _lines(self) -> bytes:
        """The keys' whole lines. The writer may be in the middle of the last, or have died there."""
        return self._keys[: self._keys.rfind(b"\n", 0, self._keys.find(b"\0")) + 1]

    def _add(self, key: tuple[str, ...]) -> int | None:
        """Where a new series starts. None once the memory is full: that series then goes uncounted."""
        if not self._starts:
            self._starts = {known: _ROW * number for number, (known, _) in enumerate(self.series())}
        if key not in self._starts and len(self._starts) < _MOST_SERIES:
            line = json.dumps(key).encode() + b"\n"
            end = len(self._lines())
            if end + len(line) < _KEY_BYTES:
                self._keys[end : end + len(line)] = line
                self._starts[key] = _ROW * len(self._starts)
        return self._starts.get(key)


class Scrape(Collector):
    def __init__(self, processes: Iterable[Metrics], gauges: Iterable[Metric]) -> None:
        self._processes = processes
        self._gauges = gauges

    def collect(self) -> Iterable[Metric]:
        totals: dict[str, dict[tuple[str, ...], np.ndarray]] = {name: {} for name in _FAMILIES}
        for key, row in (series for metrics in self._processes for series in metrics.series()):
            totals[key[0]][key[1:]] = totals[key[0]].get(key[1:], 0) + row
        for name, (help, labels, buckets) in _FAMILIES.items():
            kind = HistogramMetricFamily if buckets else CounterMetricFamily
            family = kind(f"darkserve_{name}", help, labels=labels)
            bounds = [*map(floatToGoString, buckets), "+Inf"]
            for values, row in sorted(totals[name].items()):
                if isinstance(family, HistogramMetricFamily):
                    family.add_metric(values, list(zip(bounds, row[1:].cumsum().tolist(), strict=False)), row[0])
                else:
                    family.add_metric(values, row[0])
            yield family
        yield from self._gauges
