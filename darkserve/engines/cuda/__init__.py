"""The engine for NVIDIA GPUs. Launches are described as plain data, so all but running them is tested with no GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from darkserve.engines.cuda.diagnosis import Finding, diagnose, driver_library, unavailable_reason
from darkserve.engines.engine import Engine, Precision
from darkserve.graph.graph import Graph

__all__ = ["Finding", "diagnose", "driver_library", "open_engine", "unavailable_reason", "use_few_queues", "using"]


def use_few_queues() -> None:
    """For one of the many processes that run cameras, before it first uses a GPU.

    Each of CUDA's eight work queues takes 6 MB of the host's memory, and cameras run as fast with two.
    """
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "2")


@contextmanager
def using(index: int) -> Iterator[int]:
    """Makes that GPU's context this thread's, for another library to use. Gives the bytes that are free on it."""
    from darkserve.engines.cuda.driver import free_bytes
    from darkserve.engines.cuda.workspace import shared_workspace

    with shared_workspace(index).gpu.current():
        yield free_bytes()


def open_engine(graph: Graph, precision: Precision, index: int) -> Engine:
    from darkserve.engines.cuda.engine import CudaEngine
    from darkserve.engines.cuda.workspace import shared_workspace

    return CudaEngine(graph, precision, shared_workspace(index))
