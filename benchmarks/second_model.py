"""Measures `then`: whether it gives what cropping by hand gives, what it adds to a call, and how it holds under load.

    python -m benchmarks.second_model PHOTOS [--first MODEL --second MODEL] [--parts same,time,load,http]

`same` compares the two given models on the JPEGs of PHOTOS, as they are and turned by EXIF. The other parts run
yolov4-tiny for both stages, with seeded weights, on a 1080p mosaic of PHOTOS in which it finds 16 boxes. `time` and
`load` use Python, and `http` repeats them through a server. It ends with status 1 if `same` finds a difference.
"""

import argparse
import asyncio
import itertools
import math
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cached_property, partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
from PIL import ExifTags, Image

import darkserve
from benchmarks.server_rig import DARKSERVE, device_bytes, started
from benchmarks.ways_in import encoded, mosaic
from darkserve.bench.subject import prepare
from darkserve.formats.locate import locate
from darkserve.media.decode import decode

BOXES = 16
CHILDREN = 32  # in all, as from a trained model. Seeded weights would find any number in a crop.
MARGIN = 0.1
LIMITS = {"fp32": (2e-3, 0.5), "fp16": (3e-2, 4.0)}  # how far a score and a corner may be from their twin's
CLIENTS = 64
ABANDONED = 10  # one request in so many
READINGS = 5  # of memory, in a run under load


def by_hand(second: darkserve.Model, pixels: np.ndarray, box: tuple[float, ...]) -> np.ndarray:
    """The rows that the second model gives for one box, without `then`."""
    x1, y1, x2, y2 = (round(value, 2) for value in box)
    left = max(0, math.floor(x1 - MARGIN * (x2 - x1)))
    top = max(0, math.floor(y1 - MARGIN * (y2 - y1)))
    right = math.ceil(x2 + MARGIN * (x2 - x1))
    bottom = math.ceil(y2 + MARGIN * (y2 - y1))
    found = second.detect(pixels[top:bottom, left:right], letterbox=True)
    return np.column_stack([found.class_ids, found.scores, found.boxes + np.array([left, top, left, top])])


def without_twin(rows: np.ndarray, among: np.ndarray, precision: str) -> int:
    """Rows of class, score and box. One whose score is too near the threshold needs no twin."""
    score, pixels = LIMITS[precision]
    rows = rows[rows[:, 1] > 0.25 + score]
    gaps = np.abs(rows[:, None] - among[None])
    twins = (gaps[..., 0] == 0) & (gaps[..., 1] <= score) & (gaps[..., 2:] <= pixels).all(axis=-1)
    return int((~twins.any(axis=1)).sum())


def turned(path: Path) -> bytes:
    """The photo as a phone stores it: on its side, with a note of that."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(path) as photo:
        return encoded(photo.convert("RGB").transpose(Image.Transpose.ROTATE_90), quality=95, exif=exif)


def same(arguments: argparse.Namespace, precision: str) -> bool:
    load = partial(darkserve.load, device=arguments.device, precision=precision)
    boxes = at_edge = with_children = children = differing = 0
    with load(arguments.first) as first, load(arguments.second) as second:
        paths = sorted(arguments.photos.glob("*.jp*g"))
        for data in itertools.chain(map(Path.read_bytes, paths), map(turned, paths)):
            pixels = decode(data)
            for one in first.detect(data, then=second, then_classes=arguments.classes):
                if one.children is None:
                    continue
                got = np.column_stack([one.children.class_ids, one.children.scores, one.children.boxes])
                expected = by_hand(second, pixels, one.box)
                differing += without_twin(got, expected, precision) + without_twin(expected, got, precision)
                boxes += 1
                at_edge += min(one.box[:2]) == 0 or one.box[2] == pixels.shape[1] or one.box[3] == pixels.shape[0]
                with_children += bool(len(got))
                children += len(got)
    print(
        f"same, {precision}: {len(paths)} photos, upright and turned, have {boxes} boxes, {at_edge} at the edge. "
        f"{with_children} have {children} children, and {differing} differ from cropping by hand",
        flush=True,
    )
    return children > 0 and not differing


class Rig:
    """Two copies of seeded yolov4-tiny, a JPEG, and the options that give its boxes."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments = arguments
        photos = itertools.cycle(sorted(arguments.photos.glob("*.jp*g")))
        self.jpeg = encoded(mosaic(photos, (1920, 1080)), quality=85)
        photo = folder / "photo.jpg"
        photo.write_bytes(self.jpeg)
        files = locate("yolov4-tiny")
        seeded = prepare(files, None, photo, None, None, arguments.device, arguments.precision).seeded
        self.folders = [folder / "first", folder / "second"]
        for model in self.folders:
            model.mkdir()
            shutil.copy(files.path, model / "tiny.cfg")
            seeded.write(model / "tiny.weights")
        load = partial(darkserve.load, device=arguments.device, precision=arguments.precision)
        self.first, self.second = map(load, self.folders)

    @cached_property
    def options(self) -> dict[str, float]:
        scores = self.first.detect(self.jpeg, threshold=0.01).scores
        options = {"threshold": float(scores[min(BOXES, len(scores) - 1)]) * 0.99, "max_detections": BOXES}
        found = self.first.detect(self.jpeg, **options, then=self.second)
        if len(found) != BOXES:
            sys.exit(f"The seeded model finds {len(found)} boxes in these photos, not {BOXES}")
        scores = np.sort(np.concatenate([one.children.scores for one in found]))[::-1]
        return {**options, "then_threshold": float(scores[CHILDREN]) if len(scores) > CHILDREN else 0.25}

    def compare_times(self, name: str, alone: Callable[[], object], both: Callable[[], object]) -> None:
        """The two calls take turns, so that a change in the machine's speed meets both."""
        times: dict[Callable[[], object], list[float]] = {alone: [], both: []}
        end = time.perf_counter() + self.arguments.seconds
        while time.perf_counter() < end or len(times[both]) < 3:
            for call, taken in times.items():
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
        first, whole = (1000 * statistics.median(taken) for taken in times.values())
        print(f"{name}: {first:.3f} ms alone, and {whole:.3f} ms with then: {whole - first:.3f} ms more", flush=True)

    async def under_load(self, name: str, call: Callable[[], Awaitable[None]], memory: Callable[[], int]) -> None:
        """Reads the memory several times, each after a share of the requests."""
        share = self.arguments.requests // READINGS
        start = time.perf_counter()
        sent = abandoned = 0
        waits = random.Random(0)
        latency = 0.01

        async def client(last: int) -> None:
            nonlocal sent, abandoned, latency
            while sent < last and time.perf_counter() < start + self.arguments.limit:
                sent += 1
                begun = time.perf_counter()
                patience = waits.uniform(0, 0.8 * latency) if sent % ABANDONED == 0 else None  # in either stage
                try:
                    await asyncio.wait_for(call(), patience)
                    latency = time.perf_counter() - begun
                except TimeoutError:
                    abandoned += 1

        for reading in range(1, READINGS + 1):
            await asyncio.gather(*(client(reading * share) for _ in range(CLIENTS)))
            on_device = device_bytes(self.first.device)
            card = "" if on_device is None else f", {on_device / 1e6:.0f} MB on the card"
            seconds = time.perf_counter() - start
            print(
                f"{name}: {sent} requests, {abandoned} abandoned, in {seconds:.1f} s: "
                f"{memory() / 1e6:.1f} MB on the host{card}",
                flush=True,
            )
            if seconds > self.arguments.limit:
                break


def timed(rig: Rig) -> None:
    alone = partial(rig.first.detect, rig.jpeg, **rig.options)
    both = partial(alone, then=rig.second)
    found = both()
    print(f"time: {len(found)} boxes, and {sum(len(one.children) for one in found)} children")
    rig.compare_times("time", alone, both)


def loaded(rig: Rig) -> None:
    options = rig.options
    engine = rig.second._runner.engine
    detect = engine.detect
    batches = crops = 0

    def counting(frames: list, selections: list) -> list:
        nonlocal batches, crops
        batches += 1
        crops += len(frames)
        return detect(frames, selections)

    async def call() -> None:
        found = await rig.first.detect_async(rig.jpeg, **options, then=rig.second)
        if None in found.children:
            raise RuntimeError("a box has no children")

    engine.detect = counting
    asyncio.run(rig.under_load("load", call, lambda: psutil.Process().memory_info().rss))
    del engine.detect
    print(f"load: the second model's mean batch is {crops / batches:.1f}", flush=True)


def over_http(rig: Rig) -> None:
    flags = ["--device", rig.arguments.device, "--precision", rig.arguments.precision, "--deadline", 600]
    alone = f"/detect?{urlencode({'model': 'first', **rig.options})}"
    both = f"{alone}&then=second"
    with started([*DARKSERVE, "serve", *rig.folders, *flags]) as server:
        server.wait_for(lambda: server.call("/readyz")[0].status == 200)
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:

            def post(target: str) -> None:
                connection.request("POST", target, rig.jpeg)
                reply = connection.getresponse()
                if (b'"children"' in reply.read()) != (target == both) or reply.status != 200:
                    raise RuntimeError(f"{target} answered {reply.status}")

            rig.compare_times("http", partial(post, alone), partial(post, both))

        head = f"POST {both} HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: {len(rig.jpeg)}\r\n\r\n"
        request = head.encode() + rig.jpeg

        async def call() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            with closing(writer):
                writer.write(request)
                reply = await reader.read()
            if b'"children"' not in reply:
                raise RuntimeError(f"the server answered {reply[:500]!r}")

        before = server.metrics()
        asyncio.run(rig.under_load("http", call, server.host_bytes))
        after = server.metrics()
        crops, batches = (
            after(name, model="second") - before(name, model="second")
            for name in ("batch_size_sum", "batch_size_count")
        )
        print(f"http: the second model's mean batch is {crops / batches:.1f}", flush=True)


PARTS = {"time": timed, "load": loaded, "http": over_http}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--first", help="a detector, for `same`")
    parser.add_argument("--second", help="another")
    parser.add_argument("--classes", default="person", help="then_classes, for `same`")
    parser.add_argument("--parts", default="same,time,load")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp16", choices=LIMITS)
    parser.add_argument("--seconds", type=float, default=2, help="of each timing")
    parser.add_argument("--requests", type=int, default=50_000, help="under load")
    parser.add_argument("--limit", type=float, default=30, help="the most seconds under load")
    arguments = parser.parse_args()
    parts = arguments.parts.split(",")
    if not set(parts) <= {"same", *PARTS}:
        parser.error(f"the parts are same, {', '.join(PARTS)}")
    if "same" in parts and not (arguments.first and arguments.second):
        parser.error("same needs --first and --second")
    agrees = "same" not in parts or same(arguments, arguments.precision)
    measures = [PARTS[name] for name in parts if name != "same"]
    if measures:
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(arguments, Path(folder))
            for measure in measures:
                measure(rig)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
