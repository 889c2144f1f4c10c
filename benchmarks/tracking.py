"""The tracker's IDF1 on MOT15 against ByteTrack in Roboflow's `trackers`, and its cost for 48 cameras.

    python benchmarks/tracking.py FOLDER

FOLDER holds SEQUENCE/det/det.txt, as data/train of github.com/abewley/sort does. The truth comes with `motmetrics`.
Both trackers run at their defaults, and are given each frame's time. Needs `pip install trackers motmetrics`.
Exits 1 if a target is missed.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import motmetrics
import numpy as np
import supervision
import trackers

from darkserve.options import DetectOptions
from darkserve.results import Detections
from darkserve.streams.tracking import Tracker

SEQUENCES, SEQUENCE_FPS = ("TUD-Campus", "TUD-Stadtmitte"), 25
MOST_BEHIND = 0.02  # in IDF1, with every frame
CAMERAS, FPS, SECONDS = 48, 30, 4
MOST_CORES = 0.5  # nearly all of it holds the GIL


def detections(boxes, scores):
    order = np.argsort(-scores, kind="stable")
    return Detections(
        labels=["person"] * len(order),
        scores=scores[order].astype(np.float32),
        class_ids=np.zeros(len(order), np.int32),
        boxes=boxes[order].astype(np.float32),
        relative_boxes=np.zeros((len(order), 4), np.float32),
        paths=None,
        truncated=False,
        image_size=(1920, 1080),
        model="",
        model_version="",
        device="cpu",
        precision="fp32",
    )


def ours():
    tracker = Tracker(DetectOptions())

    def update(found, seconds):
        tracked = tracker.update(found, seconds)
        return tracked.track_ids, tracked.boxes

    return update


def theirs():
    tracker = trackers.ByteTrackTracker(frame_rate=SEQUENCE_FPS)

    def update(found, seconds):
        tracked = tracker.update(supervision.Detections(found.boxes, confidence=found.scores), timestamp=seconds)
        known = tracked.tracker_id >= 0
        return tracked.tracker_id[known], tracked.xyxy[known]

    return update


def read_mot(path):
    """Rows of frame, id, x1, y1, x2, y2, score."""
    table = np.loadtxt(path, delimiter=",")[:, :7]
    table[:, 4:6] += table[:, 2:4]
    return table


def idf1(update, found, truth, frames):
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for frame in frames:
        rows, people = found[found[:, 0] == frame], truth[truth[:, 0] == frame]
        ids, boxes = update(detections(rows[:, 2:6], rows[:, 6]), frame / SEQUENCE_FPS)
        iou = supervision.box_iou_batch(people[:, 2:6], boxes)  # motmetrics' own fails on NumPy 2
        accumulator.update(people[:, 1], ids, np.where(iou >= 0.5, 1 - iou, np.nan))
    return motmetrics.metrics.create().compute(accumulator, metrics=["idf1"])["idf1"].item()


def compare(folder, name):
    """Prints the sequence's rows, and says whether it meets the target."""
    found = read_mot(folder / name / "det" / "det.txt")
    truth = read_mot(Path(motmetrics.__file__).with_name("data") / name / "gt.txt")
    frames = np.unique(truth[:, 0])
    cases = {
        "every frame": [frames],
        "half dropped at random": [frames[np.random.default_rng(s).random(len(frames)) < 0.5] for s in range(5)],
        "5 frames a second": [frames[start::5] for start in range(5)],
        "2 frames a second": [frames[start::12] for start in range(12)],
    }
    scores = {}
    for case, runs in cases.items():
        scores[case] = [np.mean([idf1(make(), found, truth, run) for run in runs]) for make in (ours, theirs)]
        print(f"| {name}, {case} | {scores[case][0]:.3f} | {scores[case][1]:.3f} |")
    return scores["every frame"][0] >= scores["every frame"][1] - MOST_BEHIND


def walkers(count, seed):
    """Each frame's boxes. A fifth of them score low, and a twentieth are missing."""
    rng = np.random.default_rng(seed)
    start, speed = rng.uniform(0, (1800, 900), (count, 2)), rng.normal(0, 60, (count, 2))
    for number in range(FPS * SECONDS):
        corner, seen = start + speed * number / FPS, rng.random(count) > 0.05
        boxes = np.hstack([corner, corner + np.array([60, 150])]) + rng.normal(0, 2, (count, 4))
        yield detections(boxes[seen], rng.uniform(0.1, 0.85, count)[seen])


def cores(make, counts):
    """Processor time for a second of video from all cameras. As in a run, each has a thread that waits for frames."""

    def follow(update, frames, delay):
        for number, found in enumerate(frames):
            time.sleep(max(0, start + (number + delay) / FPS - time.monotonic()))
            update(found, number / FPS)

    cameras = [(make(), list(walkers(count, k)), k / CAMERAS) for k, count in enumerate(counts)]
    start, before = time.monotonic(), time.process_time()
    with ThreadPoolExecutor(CAMERAS) as pool:
        list(pool.map(follow, *zip(*cameras, strict=True)))
    return (time.process_time() - before) / SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| IDF1 | darkserve | trackers |\n|---|---|---|")
    met = [compare(folder, name) for name in SEQUENCES]
    counts = np.linspace(5, 50, CAMERAS).astype(int)
    used = cores(ours, counts)
    print(f"\n{CAMERAS} cameras at {FPS} frames a second with 5 to 50 boxes: {used:.2f} cores", end="", flush=True)
    print(f"; trackers: {cores(theirs, counts):.2f}. With 50 boxes each: {cores(ours, [50] * CAMERAS):.2f}")
    return int(not all(met) or used > MOST_CORES)


if __name__ == "__main__":
    sys.exit(main())
