"""Times `darkserve detect` on live cameras, on files side by side, and with --save. It needs `mediamtx` on PATH.

    python -m benchmarks.cameras --half --decode gpu
    python -m benchmarks.cameras --model codes --cameras 2 --tracked 2 --overload 8 --files 2 --seconds 10 --device cpu

The video is H.264 at 30 frames a second; in 1080p it has 4 Mbit/s. The cameras are RTSP streams on loopback. A count
of 0 leaves out its row. Other flags go to `detect`. A model with no weights gets seeded ones.
With --footage, it also compares the boxes from the CPU's and the GPU's decoding of that video; give a trained model.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import av
import numpy as np
import psutil
from av.codec.hwaccel import HWAccel
from PIL import Image

from benchmarks.camera_rig import Publisher, RtspServer, write_clip
from benchmarks.folder import DARKSERVE, weight_flags
from darkserve.bench.subject import bench_pixels
from darkserve.options import parse_size
from darkserve.system.resources import usable_cores

RATE = 30
PHASES = 16  # publishers, so that the cameras' frames do not all come at once
REPEATS = 3  # of the clip in each of the files that run side by side, so that opening them is a small part
MOST_BOXES = 50  # seeded weights give the tracker ten times the low scores that trained ones do
START_SECONDS = 300  # for every camera to give a frame
_PLACE = re.compile(rb'"source":"([^"]*)".*?"timestamp":([\d.]+)')  # parsing whole lines would not keep up


def write_video(folder: Path, size: tuple[int, int], frames: int) -> tuple[Path, Path]:
    """A still, and a clip that sways over it with fresh grain."""
    still, rng = Image.fromarray(bench_pixels(None, 3)).resize(size), np.random.default_rng(0)
    still.save(folder / "still.jpg")
    grainy = [(np.asarray(still) + rng.normal(0, 3, (*size[::-1], 1))).clip(0, 255).astype(np.uint8) for _ in range(7)]
    pictures = (np.roll(grainy[k % 7], round(size[0] / 50 * np.sin(k * np.pi / RATE)), 1) for k in range(frames))
    bits = str(round(4e6 * size[0] * size[1] / (1920 * 1080)))
    clip = write_clip(folder / "clip.ts", pictures, RATE, b=bits, maxrate=bits, bufsize=bits, g=str(2 * RATE))
    return folder / "still.jpg", clip


def time_cameras(detect: list, clip: Path, count: int, seconds: float) -> str:
    results: list[tuple[bytes, float, float]] = []  # the source, when it was read, and the delay since its arrival
    with ExitStack() as stack:
        server = stack.enter_context(RtspServer())
        for phase in range(min(count, PHASES)):
            stack.enter_context(Publisher(server, f"phase{phase}", clip, RATE))
            time.sleep(2 / PHASES + 1 / RATE / PHASES)  # which spreads the key frames too
        urls = [server.url(f"phase{k % PHASES}?camera={k}") for k in range(count)]
        seen: set[bytes] = set()

        def read() -> None:
            for line in process.stdout:
                (source, arrived), now = _PLACE.search(line).groups(), time.time()
                seen.add(source)
                results.append((source, now, now - float(arrived)))

        def used() -> tuple[float, float, int]:
            """The time, and the CPU's seconds and the memory of all its processes."""
            family = [process, *process.children(recursive=True)]
            busy = sum(sum(each.cpu_times()[:2]) for each in family)
            return time.time(), busy, sum(each.memory_info().rss for each in family)

        process = stack.enter_context(psutil.Popen([*detect, *urls], stdout=subprocess.PIPE))
        (reader := threading.Thread(target=read)).start()
        stack.callback(reader.join)
        stack.callback(lambda: process.poll() is None and process.terminate())
        deadline = time.monotonic() + START_SECONDS
        while len(seen) < count:
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Only {len(seen)} of {count} cameras gave a frame")
            time.sleep(0.1)
        time.sleep(min(5, seconds / 2))
        start, busy_before, memory = used()
        time.sleep(seconds)
        end, busy, memory_after = used()
    timed = [(source, delay) for source, now, delay in results if start <= now < end]
    if len(timed) < 10:
        return f"{len(timed)} frames ran"
    counts, ms = Counter(source for source, _ in timed), 1000 * np.array([delay for _, delay in timed])
    first, *_, last = map(np.median, np.array_split(ms, 5))
    return (
        f"{len(timed) / (count * RATE * (end - start)):.1%} of frames run; p99 {np.percentile(ms, 99):,.0f} ms; "
        f"{(busy - busy_before) / (end - start):.1f} cores; "
        f"median {first:,.0f} ms in the first fifth, {last:,.0f} in the last; "
        f"{memory / 1e6:,.0f} MB, then {memory_after / 1e6:,.0f}; "
        f"the slowest camera gets {min(counts[source] for source in seen) / max(counts.values()):.0%} of the fastest"
    )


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


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--model", default="yolov4-tiny")
    parser.add_argument("--cameras", type=int, default=96)
    parser.add_argument("--tracked", type=int, default=48, help="cameras with --track")
    parser.add_argument("--overload", type=int, default=160, help="more cameras than can be run")
    parser.add_argument("--files", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60, help="for each row of cameras")
    parser.add_argument("--frames", type=int, default=900, help="in the clip")
    parser.add_argument("--video-size", type=parse_size, default="1920x1080", metavar="WxH")
    parser.add_argument("--decode", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--footage", type=Path, metavar="VIDEO")
    args, flags = parser.parse_known_args()
    if (args.cameras or args.tracked or args.overload) and not shutil.which("mediamtx"):
        parser.error("the cameras need mediamtx on PATH; conda-forge has it")
    with tempfile.TemporaryDirectory() as scratch:
        still, clip = write_video(folder := Path(scratch), args.video_size, args.frames)
        detect = [*DARKSERVE, "detect", "-m", args.model, "--json", *flags, *weight_flags(args.model, still)]
        if args.footage:
            print(f"{args.footage.name} on the CPU and the GPU: {compare_decoders(detect, args.footage)}")
        detect += ["--decode", args.decode, "--max-detections", str(MOST_BOXES)]
        _, reply = time_files([*detect, clip])  # the kernels are compiled here
        print("{model} on {device} in {precision}, {width}x{height}".format(**reply), end=", ")
        print(f"{len(reply['detections'])} boxes in the first frame, {usable_cores()} cores\n")
        print("| Measure | Result |\n|---|---|", flush=True)
        for count, track in (args.cameras, []), (args.tracked, ["--track"]), (args.overload, []):
            if count:
                result = time_cameras([*detect, *track], clip, count, args.seconds)
                print(f"| {count} live cameras{' with `--track`' * bool(track)} | {result} |", flush=True)
        (long_clip := folder / "long.ts").write_bytes(REPEATS * clip.read_bytes())
        if files := [long_clip] * args.files:
            (rate, _), alone = time_files([*detect, *files]), time_decoding(files, args.decode == "gpu")
            result = (
                f"{rate:,.0f} frames a second, {rate / alone:.0%} of PyAV's decoding alone on the {args.decode.upper()}"
            )
            print(f"| {len(files)} files side by side | {result} |", flush=True)
        rate, _ = time_files([*detect, clip, "--save", folder / "drawn"])
        print(f"| One file with `--save` | {rate:,.0f} frames a second |")


if __name__ == "__main__":
    main()
