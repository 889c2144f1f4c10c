"""Times `darkserve detect` over a folder of 640x480 JPEGs, or a video, and watches its memory. Linux only.

    python -m benchmarks.folder yolov4-tiny --count 40000 --half
    python -m benchmarks.folder codes --video --device cpu

Other flags go to `detect`. A model with no weights gets seeded ones. The rate leaves out the first tenth of the
pictures, in which the model loads and the kernels compile.
"""

import argparse
import json
import mmap
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from darkserve.bench.subject import bench_pixels, weights_at_hand
from darkserve.formats.locate import locate

DARKSERVE = [sys.executable, "-m", "darkserve"]


def write_photo(path: Path) -> None:
    """The grain brings the file to a camera's size, about 90 kB."""
    pixels = bench_pixels(None, 3)
    grain = np.random.default_rng(0).normal(0, 3.5, (*pixels.shape[:2], 1))
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)


def write_inputs(photo: Path, count: int, video: bool) -> Path:
    if video:
        from darkserve.media.video.encoding import VideoWriter, to_yuv

        with photo.with_suffix(".mp4").open("wb") as file:
            writer, pixels = VideoWriter(file), bench_pixels(photo, 3)
            for number in range(count):
                writer.write(to_yuv(pixels), number / 30)
            writer.close()
        return photo.with_suffix(".mp4")
    folder = photo.with_name("photos")
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:06}.jpg").symlink_to(photo)
    return folder


def weight_flags(model: str, photo: Path) -> list[str]:
    """For a model with no weights: seeded ones, written beside `photo`, that find about 20 boxes in it."""
    if weights_at_hand(locate(model)):
        return []
    seeded = photo.with_name("seeded.weights")
    seeding = [*DARKSERVE, "bench", model, "--image", photo, "--save-weights", seeded, "--device", "cpu"]
    subprocess.run(seeding, check=True, stdout=subprocess.DEVNULL)
    return ["--weights", str(seeded)]


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=10_000, help="pictures (default: 10000)")
    parser.add_argument("--video", action="store_true", help="one H.264 file in place of the folder")
    args, flags = parser.parse_known_args()
    if args.count < 100:
        parser.error("--count must be 100 or more")
    with tempfile.TemporaryDirectory() as scratch:
        write_photo(photo := Path(scratch, "photo.jpg"))
        flags += weight_flags(args.model, photo)
        command = [*DARKSERVE, "detect", "-m", args.model, write_inputs(photo, args.count, args.video), "--json"]
        marks = {args.count * tenth // 10 for tenth in (1, 5, 9)}
        times, megabytes = {}, {}
        with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as detect:
            for number, line in enumerate(detect.stdout, 1):
                if number in marks:
                    times[number], megabytes[number], reply = time.monotonic(), resident_megabytes(detect.pid), line
        if detect.returncode:
            return detect.returncode
        last, rate = json.loads(reply), (max(marks) - min(marks)) / (times[max(marks)] - times[min(marks)])
        kind = "H.264 frames" if args.video else f"JPEGs of {photo.stat().st_size / 1e3:.0f} kB"
    print(f"{last['model']} on {last['device']} in {last['precision']}, {kind}, {len(last['detections'])} boxes each")
    print(f"{rate:,.1f} a second; memory:", ", ".join(f"{mb:.0f} MB at {number:,}" for number, mb in megabytes.items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
