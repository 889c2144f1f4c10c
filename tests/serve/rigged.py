"""`darkserve` on a reference engine that fails on cue, as a GPU can, and that checks how it is treated.

An image gives its cue in its first pixel. The engine writes what it does to $TMPDIR/journal.
RIG_BATCH, RIG_WARM_BATCH and RIG_MODELS say how much its memory holds, and RIG_CONCURRENCY how many batches it runs at
once. RIG_PATIENCE is the seconds after which an engine is hung and a missing folder is gone. With it, a
camera with a fault is down at once.
RIG_MOST_ENGINES is how many the host has room for, and RIG_BROKEN_ENGINE the rank of one that cannot start.
RIG_CAMERAS is how many cameras an engine takes on a GPU, where there may be two for cameras alone.
While $TMPDIR/mute exists, it is killed in place of each reply.
"""

import os
import signal
import threading
import time
from pathlib import Path

from darkserve.engines.engine import decoded
from darkserve.engines.reference import ReferenceEngine
from darkserve.errors import DeviceError, DeviceMemoryError, ModelError
from tests.networks import encoded, scene

GATES = ("stalls", "stalls apart")  # while a file of that name exists
CUES = {
    cue: (k, 2, 3)
    for k, cue in enumerate([*GATES, "crashes", "loses the device", "meets a bug", "computes", "gives no number"])
}


def image_that(cue):
    pixels = scene()
    pixels[0, 0] = CUES[cue]
    return encoded(pixels)


def note(line):
    with Path(os.environ["TMPDIR"], "journal").open("a") as journal:
        journal.write(f"{line}\n")


def wait_at(gate):
    note("stalled")
    while Path(os.environ["TMPDIR"], gate).exists():
        time.sleep(0.01)


RESIDENT = set()
LOST = threading.Event()  # as with CUDA, every later call fails too


class RiggedEngine(ReferenceEngine):
    def __init__(self, graph, device, precision):
        super().__init__(graph, precision)
        self.device, self._calls = device, []
        self.gpu_index = 0 if device.startswith("cuda") else None
        self.concurrency = int(os.environ.get("RIG_CONCURRENCY", 2))
        self.unpark()

    def warm(self, max_batch, uploads=True):
        if "RIG_SLOW_WARM" in os.environ:
            while not Path(os.environ["TMPDIR"], "warm").exists():
                time.sleep(0.01)
        if max_batch > int(os.environ.get("RIG_WARM_BATCH", 1000)):
            raise DeviceMemoryError("out of memory")
        note(f"warmed {max_batch}")

    def keep_shadow(self, keep):
        note("pinned" if keep else "unpinned")

    def unpark(self):
        if len(RESIDENT) >= int(os.environ.get("RIG_MODELS", 1000)):
            raise DeviceMemoryError("out of memory")
        super().unpark()
        RESIDENT.add(self)
        note(f"resident {len(RESIDENT)}")

    def park(self):
        if self._calls:
            note("parked while in use")
        RESIDENT.discard(self)
        super().park()

    def detect(self, frames, selections):
        if len(frames) > int(os.environ.get("RIG_BATCH", 1000)):
            note("out of memory")
            raise DeviceMemoryError("out of memory")
        self._calls.append(None)
        try:
            note(f"batch {self.graph.input_shape.width} {len(frames)}")
            corners = {tuple(decoded(frame.pixels)[0, 0]) for frame in frames}
            cues = {cue for cue, pixel in CUES.items() if pixel in corners}
            for gate in cues.intersection(GATES):
                wait_at(gate)
            while "computes" in cues and Path(os.environ["TMPDIR"], "computes").exists():
                sum(range(100_000))
            if "crashes" in cues:
                os.kill(os.getpid(), signal.SIGKILL)
            if "loses the device" in cues:
                LOST.set()
            if LOST.is_set():
                raise DeviceError("an illegal memory access was encountered")
            if "gives no number" in cues:
                raise ModelError("the output is not finite")
            if "meets a bug" in cues:
                raise RuntimeError("the secret cause")
            return super().detect(frames, selections)
        finally:
            self._calls.pop()


def main():
    from darkserve import cli
    from darkserve.formats import loader
    from darkserve.serve.cameras import coordinator, plan
    from darkserve.serve.engine import capacity, peer, repository, service, status
    from darkserve.serve.ipc import heartbeat, state
    from darkserve.serve.worker import client, worker
    from darkserve.streams.alerts import outages

    flush, reply, close = client.EngineClient._flush, peer.Peer.reply, status.StatusBoard.close
    load_all = repository.Repository.load_all

    def flush_and_note(self):
        messages = list(self._outgoing)
        flush(self)
        for message in messages:
            note("sent" if isinstance(message, client.Submit) else "cancelled")

    def load_unless_broken(self):
        if str(self._slot.rank) == os.environ.get("RIG_BROKEN_ENGINE"):
            raise DeviceError("the card takes no more processes")
        load_all(self)

    def reply_unless_mute(self, requests):
        if Path(os.environ["TMPDIR"], "mute").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        reply(self, requests)

    def close_late(self):
        time.sleep(0.2)  # time for the other executor to do what it should not
        close(self)

    def trim_unless_broken():
        if Path(os.environ["TMPDIR"], "broken task").exists():
            raise RuntimeError("the task's cause")

    peer.Peer.reply, status.StatusBoard.close = reply_unless_mute, close_late
    client.EngineClient._flush, loader.open_engine, service.choose_device = flush_and_note, RiggedEngine, str
    worker.trim_heap = trim_unless_broken
    repository.Repository.load_all = load_unless_broken
    state.most_engines = lambda devices, workers: int(os.environ.get("RIG_MOST_ENGINES", 1))
    capacity.free_gpu_bytes = lambda index: 80 * 10**9
    capacity.SMALL_NETWORK_SECONDS = 60
    coordinator.POLL_SECONDS = 0.01
    if "RIG_CAMERAS" in os.environ:
        plan.CAMERAS_BESIDE_REQUESTS = plan.TRACKED_CAMERAS_PER_ENGINE = int(os.environ["RIG_CAMERAS"])
        state.most_camera_engines = lambda devices: 2
    if "RIG_PATIENCE" in os.environ:
        outages.DOWN_SECONDS = 0
        heartbeat.LEAST_SECONDS = heartbeat.MOST_SECONDS = repository.AWAY_SECONDS = float(os.environ["RIG_PATIENCE"])
    cli.main()


if __name__ == "__main__":
    main()
