"""Times the server's cameras, and `darkserve detect` on cameras, on files side by side and with --save. Linux only.

    python -m benchmarks.cameras --half
    python -m benchmarks.cameras --half --rows site,flood,kill --seconds 15 --frames 120
    python -m benchmarks.cameras --half --rows detect,tracked --baseline ../old-checkout
    python -m benchmarks.cameras --model codes --device cpu --site 2 --flooded 2 --rows site,kill --seconds 10

site      --site cameras in the server, each with a zone and a line
flood     --flooded of them, while wrk overloads HTTP
kill      the same, with an engine killed
freeze    the same, with an engine frozen
detect    --cameras in `detect`
tracked   --tracked in `detect --track`
overload  --overload in `detect`, which is more than can be run
files     --files side by side
save      one file with --save

The video is H.264 at 30 frames a second; in 1080p it has 4 Mbit/s. The cameras are RTSP streams on loopback. Other
flags go to `serve` and `detect`. A model with no weights gets seeded ones.
With --footage, it also compares the boxes from the CPU's and the GPU's decoding of that video; give a trained model.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from PIL import Image

from benchmarks import camera_service, camera_source
from benchmarks.camera_meters import FrameLog, Usage
from benchmarks.camera_rig import write_clip
from benchmarks.camera_source import RATE
from benchmarks.folder import DARKSERVE, weight_flags, write_photo
from benchmarks.server_rig import checkout_variables
from darkserve.bench.subject import bench_pixels
from darkserve.options import parse_size
from darkserve.system.resources import raise_descriptor_limit, usable_cores

ROWS = ("site", "flood", "kill", "freeze", "detect", "tracked", "overload", "files", "save")
REPEATS = 3  # of the clip in each of the files that run side by side, so that opening them is a small part
MOST_BOXES = 50  # seeded weights give the tracker ten times the low scores that trained ones do


def write_video(folder: Path, size: tuple[int, int], frames: int) -> tuple[Path, Path]:
    """A still, and a clip that sways over it with fresh grain."""
    still, rng = Image.fromarray(bench_pixels(None, 3)).resize(size), np.random.default_rng(0)
    still.save(folder / "still.jpg")
    grainy = [(np.asarray(still) + rng.normal(0, 3, (*size[::-1], 1))).clip(0, 255).astype(np.uint8) for _ in range(7)]
    pictures = (np.roll(grainy[k % 7], round(size[0] / 50 * np.sin(k * np.pi / RATE)), 1) for k in range(frames))
    bits = str(round(4e6 * size[0] * size[1] / (1920 * 1080)))
    clip = write_clip(folder / "clip.ts", pictures, RATE, b=bits, maxrate=bits, bufsize=bits, g=str(2 * RATE))
    return folder / "still.jpg", clip


def time_files(command: list) -> tuple[float, dict]:
    """Frames a second, from the first result to the end of the process, and that result."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first, start = process.stdout.readline(), time.monotonic()
        count = sum(1 for _ in process.stdout)
    if process.returncode:
        sys.exit(process.returncode)
    return count / (time.monotonic() - start), json.loads(first)


def time_decoding(files: list[Path], on_gpu: bool) -> float:
    """Frames a second of PyAV alone, with a thread for each file, no conversion to RGB and no copy from the GPU."""

    def count(path: Path) -> int:
        hwaccel = HWAccel("cuda", allow_software_fallback=False, is_hw_owned=True) if on_gpu else None
        with av.open(path, hwaccel=hwaccel) as container:
            return sum(1 for _ in container.decode(video=0))

    count(files[0])  # the GPU's context starts here
    with ThreadPoolExecutor(len(files)) as pool:
        start = time.monotonic()
        return sum(pool.map(count, files)) / (time.monotonic() - start)


def compare_decoders(detect: list, footage: Path) -> str:
    """By the limits of fp16: a twin has the class, a score within 0.03 and corners within 4 pixels."""

    def boxes(where: str) -> list[np.ndarray]:
        lines = subprocess.check_output([*detect, "--decode", where, footage]).splitlines()
        frames = [json.loads(line)["detections"] for line in lines]
        rows = [[[box["class_id"], box["confidence"], *box["box"].values()] for box in frame] for frame in frames]
        return [np.reshape(frame, (-1, 6)) for frame in rows]

    twins, limits = [], [0, 0.03, 4, 4, 4, 4]
    for pair in zip(boxes("cpu"), boxes("gpu"), strict=True):
        near = (np.abs(pair[0][:, None] - pair[1]) <= limits).all(axis=2)
        twins += [*near.any(axis=0), *near.any(axis=1)]
    return f"{sum(twins):,} of {len(twins):,} boxes have a twin"


class Bench:
    def __init__(self, flags: argparse.Namespace, others: list[str], folder: Path) -> None:
        self.flags = flags
        self.folder = folder
        still, self.clip = write_video(folder, flags.video_size, flags.frames)
        model_flags = [*others, *weight_flags(flags.model, still)]
        self.serve = [*DARKSERVE, "serve", flags.model, *model_flags, *flags.serve_flags.split()]
        self.plain_detect = [*DARKSERVE, "detect", "-m", flags.model, "--json", *model_flags]
        self.detect = [*self.plain_detect, "--decode", flags.decode, "--max-detections", str(MOST_BOXES)]
        self._settle_seconds = min(5, flags.seconds / 2)
        self._running = ExitStack()
        self._service: tuple[int, camera_service.Service] | None = None  # with its number of cameras

    def rows(self, name: str) -> list[tuple[str, Callable[[], str]]]:
        """The headings, and what measures each."""
        flags = self.flags
        if name in ("detect", "tracked", "overload"):
            count = {"detect": flags.cameras, "tracked": flags.tracked, "overload": flags.overload}[name]
            track = ["--track"] * (name == "tracked")
            heading = f"{count} cameras in `{' '.join(['detect', *track])}`"
            checkouts = {heading: None} | ({f"The same in {flags.baseline}": flags.baseline} if flags.baseline else {})
            return [(text, partial(self._cameras, count, track, checkout)) for text, checkout in checkouts.items()]
        return [
            {
                "site": (f"{flags.site} cameras in the server", self._site),
                "flood": (f"{flags.flooded} cameras, while HTTP is overloaded", self._flood),
                "kill": ("An engine is killed", partial(self._interrupt, signal.SIGKILL)),
                "freeze": ("An engine is frozen", partial(self._interrupt, signal.SIGSTOP)),
                "files": (f"{flags.files} files side by side", self._files),
                "save": ("One file with `--save`", self._save),
            }[name]
        ]

    def stop_server(self) -> None:
        self._service = None
        self._running.close()

    def _server(self, count: int) -> camera_service.Service:
        """Rows with as many cameras share it."""
        if not self._service or self._service[0] != count:
            self.stop_server()
            urls = self._running.enter_context(camera_source.cameras(self.clip, count))
            table = f"decode = '{self.flags.decode}'\nmax_detections = {MOST_BOXES}\n"
            serving = camera_service.serving(self.serve, urls, table, self.folder, self._settle_seconds)
            self._service = count, self._running.enter_context(serving)
        return self._service[1]

    def _site(self) -> str:
        return camera_service.steady(self._server(self.flags.site), self.flags.seconds)

    def _flood(self) -> str:
        write_photo(self.folder / "photo.jpg")
        service = self._server(self.flags.flooded)
        return camera_service.flooded(service, self.flags.wrk, self.folder / "photo.jpg", self.flags.seconds)

    def _interrupt(self, number: signal.Signals) -> str:
        return camera_service.interrupted(self._server(self.flags.flooded), number)

    def _cameras(self, count: int, track: list[str], checkout: Path | None) -> str:
        self.stop_server()
        variables = os.environ | (checkout_variables(checkout) if checkout else {})
        with ExitStack() as stack:
            urls = stack.enter_context(camera_source.cameras(self.clip, count))
            process = subprocess.Popen(
                [*self.detect, *track, *urls], stdout=subprocess.PIPE, cwd=checkout, env=variables
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            log = FrameLog(process.stdout)
            log.wait_for(lambda: len(log.newest) == count)
            time.sleep(self._settle_seconds)
            usage = Usage(process.pid)
            time.sleep(self.flags.seconds)
            end = time.time()
            used = usage.summary({})
        return f"{log.summary(usage.start, end)}; {used}"

    def _files(self) -> str:
        self.stop_server()
        long_clip = self.folder / "long.ts"
        long_clip.write_bytes(REPEATS * self.clip.read_bytes())
        files = [long_clip] * self.flags.files
        rate, reply = time_files([*self.detect, *files])
        on_gpu = self.flags.decode != "cpu" and reply["device"].startswith("cuda")
        share = rate / time_decoding(files, on_gpu)
        return f"{rate:,.0f} frames a second, {share:.0%} of PyAV's decoding alone on the {'GPU' if on_gpu else 'CPU'}"

    def _save(self) -> str:
        self.stop_server()
        rate, _ = time_files([*self.detect, self.clip, "--save", self.folder / "drawn"])
        return f"{rate:,.0f} frames a second"


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> NoReturn:
        raise RuntimeError(f"it took over {seconds:g} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _parse_flags() -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--rows", type=lambda text: text.split(","), default=ROWS, help="with commas between")
    parser.add_argument("--model", default="yolov4-tiny")
    for flag, count in ("site", 128), ("flooded", 48), ("cameras", 96), ("tracked", 48), ("overload", 160):
        parser.add_argument(f"--{flag}", type=int, default=count, metavar=str(count))
    parser.add_argument("--files", type=int, default=16, metavar="16")
    parser.add_argument("--seconds", type=float, default=60, help="for each row of cameras")
    parser.add_argument("--timeout", type=float, default=120, help="for each row, besides --seconds")
    parser.add_argument("--frames", type=int, default=900, help="in the clip")
    parser.add_argument("--video-size", type=parse_size, default="1920x1080", metavar="WxH")
    parser.add_argument("--decode", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument("--serve-flags", default="", help="for `serve` alone, as in --serve-flags='--engines 2'")
    parser.add_argument("--baseline", type=lambda text: Path(text).absolute(), help="another checkout, for `detect`")
    parser.add_argument("--wrk", default="wrk", metavar="PROGRAM")
    parser.add_argument("--footage", type=Path, metavar="VIDEO")
    flags, others = parser.parse_known_args()
    if not set(flags.rows) <= set(ROWS):
        parser.error(f"--rows takes some of {','.join(ROWS)}")
    return flags, others


def main() -> None:
    flags, others = _parse_flags()
    raise_descriptor_limit()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(flags, others, Path(scratch))
        if flags.footage:
            print(f"{flags.footage.name} on the CPU and the GPU: {compare_decoders(bench.plain_detect, flags.footage)}")
        _, reply = time_files([*bench.detect, bench.clip])  # the kernels are compiled here
        print("{model} on {device} in {precision}, {width}x{height}".format(**reply), end=", ")
        print(f"{len(reply['detections'])} boxes in the first frame, {usable_cores()} cores", flush=True)
        try:
            for heading, measure in (row for name in flags.rows for row in bench.rows(name)):
                start = time.monotonic()
                try:
                    with _time_limit(flags.seconds + flags.timeout):
                        result = measure()
                except (RuntimeError, OSError) as error:
                    result = f"FAILED: {error}"
                    failed = True
                    bench.stop_server()
                print(f"\n{heading} ({time.monotonic() - start:.0f} s): {result}", flush=True)
        finally:
            bench.stop_server()
    sys.exit(failed)


if __name__ == "__main__":
    main()
