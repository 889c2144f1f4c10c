"""`darkserve` on a reference engine that fails on cue, as a GPU can, and that checks how it is treated.

An image gives its cue in its first pixel. The engine writes what it does to $TMPDIR/journal.
RIG_BATCH and RIG_MODELS say how many images and models its memory holds. With RIG_STREAK it takes JPEGs, and a
streak allows that many seconds between requests. While $TMPDIR/mute exists, it is killed in place of each reply.
"""

import os
import signal
import threading
import time
from pathlib import Path

from darkserve.engines.engine import decoded
from darkserve.engines.reference import ReferenceEngine
from darkserve.errors import DeviceError, DeviceMemoryError
from tests.networks import encoded, scene

GATES = ("stalls", "stalls apart")  # while a file of that name exists
CUES = {cue: (k, 2, 3) for k, cue in enumerate([*GATES, "crashes", "loses the device", "meets a bug"])}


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
        self.unpark()

    def warm(self, max_batch):
        if "RIG_SLOW_WARM" in os.environ:
            while not Path(os.environ["TMPDIR"], "warm").exists():
                time.sleep(0.01)
        note(f"warmed {max_batch}")

    def decodes_jpeg(self):
        return "RIG_STREAK" in os.environ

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
            note(f"lane {threading.get_ident()}")
            corners = {tuple(decoded(frame.pixels)[0, 0]) for frame in frames}
            cues = {cue for cue, pixel in CUES.items() if pixel in corners}
            for gate in cues.intersection(GATES):
                wait_at(gate)
            if "crashes" in cues:
                os.kill(os.getpid(), signal.SIGKILL)
            if "loses the device" in cues:
                LOST.set()
            if LOST.is_set():
                raise DeviceError("an illegal memory access was encountered")
            if "meets a bug" in cues:
                raise RuntimeError("the secret cause")
            return super().detect(frames, selections)
        finally:
            self._calls.pop()


def main():
    from darkserve import cli
    from darkserve.serve import batcher, device, hub, link, source, streak

    send, reply, hang_up = link.Link._send, batcher._reply, hub.Hub.hang_up

    def send_and_note(self, message):
        send(self, message)
        note("sent" if isinstance(message, link.Job) else "cancelled")

    def reply_unless_mute(answers):
        if Path(os.environ["TMPDIR"], "mute").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        reply(answers)

    def hang_up_late(self):
        time.sleep(0.2)  # time for the other lane to do what it should not
        hang_up(self)

    batcher._reply, hub.Hub.hang_up = reply_unless_mute, hang_up_late
    link.Link._send, source.open_engine, device.choose_device = send_and_note, RiggedEngine, str
    if "RIG_STREAK" in os.environ:
        streak.GAP_SECONDS, streak.LEAST_WORKERS = float(os.environ["RIG_STREAK"]), 0
    cli.main()


if __name__ == "__main__":
    main()
