"""The `cpu` engine beside OpenCV's DNN module, in one run, on the same files and the same number of threads.

    pip install 'opencv-python-headless<5'      # OpenCV 5 does not read Darknet files
    python benchmarks/cpu.py [MODEL ...] [--threads 2] [--seconds 5]

A model without weights gets seeded ones. Exits 1 if darkserve is slower on any network, or under 1.3 times faster
as a geometric mean.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

import darkserve
from darkserve.bench.subject import prepare, weights_at_hand
from darkserve.engines.host import processor_name
from darkserve.formats.locate import locate

LEAST_MEAN = 1.3
ROUNDS = 5


def median_times(calls, seconds):
    """Milliseconds for each call. They take turns, so that a busy moment on the machine falls on all alike."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, spent in zip(calls, times, strict=True):
            call()  # brings its weights back into the cache, and lets the other's threads go to sleep
            until = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < until:
                call()
                spent.append(1000 * (time.perf_counter() - start))
    return [statistics.median(spent) for spent in times]


def measure(name, scratch, seconds):
    files = locate(name)
    weights = weights_at_hand(files)
    subject = prepare(files, weights, image=None, size=None, class_map=None, device="cpu", precision="fp32")
    if subject.seeded:
        subject.seeded.write(weights := scratch / "seeded.weights")
    peer = cv2.dnn.readNetFromDarknet(str(files.path), str(weights))
    heads = peer.getUnconnectedOutLayersNames()
    with darkserve.load(name, weights, device="cpu", precision="fp32") as model:
        x = np.random.default_rng(0).random((1, *subject.graph.input_shape), np.float32)

        def opencv():
            peer.setInput(x)
            peer.forward(heads)

        theirs, ours, whole = median_times(
            [opencv, lambda: model.forward(x), lambda: model.detect(subject.pixels)], seconds
        )
        network = "{}, {}x{}".format(model.name, *model.input_size)
    print(f"| {network} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} | {whole:.1f} |", flush=True)
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["yolov4-tiny", "yolov4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    cv2.setNumThreads(args.threads)
    versions = f"OpenCV {cv2.__version__}, ONNX Runtime {onnxruntime.__version__}"
    print(f"{processor_name()}, {args.threads} threads, {versions}\n")
    print("| Network | OpenCV DNN, ms | forward_ms | Times faster | end_to_end_ms |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        gains = [measure(name, Path(scratch), args.seconds) for name in args.models]
    print(f"\nGeometric mean: {(mean := statistics.geometric_mean(gains)):.2f} times faster")
    return 0 if min(gains) >= 1 and mean >= LEAST_MEAN else 1


if __name__ == "__main__":
    sys.exit(main())
