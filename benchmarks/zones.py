"""Line counts on MOT15 from the public detections against those of the true tracks, and the cost of zones and lines.

    python -m benchmarks.zones FOLDER

FOLDER and the packages are as for benchmarks/tracking.py. Exits 1 if a target is missed.
"""

import argparse
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import motmetrics
import numpy as np

from benchmarks.tracking import FPS, SECONDS, SEQUENCE_FPS, detections, read_mot, walkers
from darkserve.options import DetectOptions
from darkserve.streams.geometry import passes_between_ends, side_of
from darkserve.streams.layout import Layout
from darkserve.streams.tracking import Tracker
from darkserve.streams.zones import ZoneMonitor

SIZE = (640, 480)
MOST_ERROR = 1  # in each direction of an upright line
CAMERAS = 128
MOST_CORES = 0.25


def line_sets(seed):
    rng = np.random.default_rng(seed)
    tops = rng.uniform(0.1, 0.9, 50)
    bottoms = (tops + rng.uniform(-0.3, 0.3, 50)).clip(0, 1)
    return {
        "upright, left": [[[x / 100, 0], [x / 100, 1]] for x in range(5, 65, 5)],
        "upright, right": [[[x / 100, 0], [x / 100, 1]] for x in range(65, 100, 5)],
        "slanted": [[[top, 0], [bottom, 1]] for top, bottom in zip(tops.tolist(), bottoms.tolist(), strict=True)],
        "level": [[[0, y / 100], [1, y / 100]] for y in range(50, 100, 5)],
    }


def frame_of(rows):
    """Boxes are cut off at the picture's border, as a model's are."""
    return replace(detections(rows[:, 2:6].clip(0, SIZE * 2), rows[:, 6]), image_size=SIZE)


def monitor_counts(frames, layout):
    monitor = ZoneMonitor("", layout)
    for number, found in frames:
        monitor.update(found, number / SEQUENCE_FPS, 0)
    return np.array([[line["in"], line["out"]] for line in monitor.counts()["lines"].values()])


def tracked(table, numbers):
    tracker = Tracker(DetectOptions())
    return [(n, tracker.update(frame_of(table[table[:, 0] == n]), n / SEQUENCE_FPS)) for n in numbers]


def true_frames(truth, numbers):
    rows = [truth[truth[:, 0] == n] for n in numbers]
    return [(n, replace(frame_of(r), track_ids=r[:, 1].astype(int))) for n, r in zip(numbers, rows, strict=True)]


def plain_counts(truth, line):
    """Every change of side in the true tracks, with no margin."""
    counts = Counter()
    for person in np.unique(truth[:, 1]):
        boxes = truth[truth[:, 1] == person, 2:6].clip(0, SIZE * 2) / (SIZE * 2)
        points = [((x1 + x2) / 2, y2) for x1, _, x2, y2 in boxes.tolist()]
        for path in pairwise(points):
            before, after = (side_of(line, point) >= 0 for point in path)
            if before != after and passes_between_ends(path, line):
                counts[after] += 1
    return counts[True], counts[False]


def compare(folder, name, seed):
    """Prints the sequence's rows, and gives the worst error of an upright line with every frame."""
    found = read_mot(folder / name / "det" / "det.txt")
    truth = read_mot(Path(motmetrics.__file__).with_name("data") / name / "gt.txt")
    numbers = np.unique(truth[:, 0])
    worst = {}
    for every in 1, 5:
        frames = tracked(found, numbers[::every])
        for kind, lines in line_sets(seed).items():
            layout = Layout(lines={str(k): line for k, line in enumerate(lines)})
            counts = monitor_counts(frames, layout)
            by_same_rules = monitor_counts(true_frames(truth, numbers), layout)
            plain = np.array([plain_counts(truth, line) for line in layout.lines.values()])
            errors = [np.abs(counts - true).max(axis=1) for true in (by_same_rules, plain)]
            cells = [f"{(e == 0).sum()}, {(e <= 1).sum()}, {e.max()}" for e in errors]
            print(f"| {name}, {SEQUENCE_FPS // every} a second | {len(lines)} {kind} | {' | '.join(cells)} |")
            worst[every, kind] = max(e.max() for e in errors)
    return max(worst[1, "upright, left"], worst[1, "upright, right"])


def cores():
    """Of the tracker, and of a zone and a line, for cameras with 20 to 50 walkers."""
    layout = Layout(zones={"a": [[0.1, 0.5], [0.9, 0.5], [0.9, 1], [0.1, 1]]}, lines={"b": [[0.5, 0], [0.5, 1]]})
    tracking = 0
    monitoring = 0
    for seed, count in enumerate(np.linspace(20, 50, CAMERAS).astype(int)):
        frames = list(walkers(count, seed))
        tracker = Tracker(DetectOptions())
        monitor = ZoneMonitor("", layout)
        start = time.process_time()
        frames = [tracker.update(found, number / FPS) for number, found in enumerate(frames)]
        middle = time.process_time()
        for number, found in enumerate(frames):
            monitor.update(found, number / FPS, 0)
        tracking += middle - start
        monitoring += time.process_time() - middle
    return tracking / SECONDS, monitoring / SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sequence", default="TUD-Stadtmitte")
    parser.add_argument("--seed", type=int, default=0, help="of the slanted lines")
    arguments = parser.parse_args()
    print("Lines that are exact, lines within 1, and the worst error, against the true tracks")
    print("| Frames | Lines | Counted by the same rules | Every change of side |\n|---|---|---|---|")
    worst = compare(arguments.folder, arguments.sequence, arguments.seed)
    tracking, monitoring = cores()
    print(f"\n{CAMERAS} cameras at {FPS} frames a second: {tracking:.2f} cores to track, {monitoring:.2f} for zones")
    return int(worst > MOST_ERROR or monitoring > MOST_CORES)


if __name__ == "__main__":
    sys.exit(main())
