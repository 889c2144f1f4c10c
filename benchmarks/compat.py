"""darkserve.compat beside darkserve's own calls, on yolov4-tiny with seeded weights, on a GPU if there is one.

    python -m benchmarks.compat [--seconds 1]

Exits 1 if `darknet.detect_image` takes over 1.5 times as long as `model.detect` or gives other boxes, or if the rows of
`dnn`'s `forward` differ from those of the NumPy reference on the CPU by more than the limits of their precision.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import darkserve
from darkserve.bench.subject import bench_pixels, prepare
from darkserve.compat import darknet, dnn
from darkserve.engines.box_table import SCORES, head_rows
from darkserve.formats.locate import locate

MOST_RATIO = 1.5
LIMITS = {"fp32": (2e-4, 2e-3), "fp16": (2e-2, 3e-2)}  # the relative L2 error of the boxes, and the error of a score
ZEROED_AT = 0.2


def median_ms(calls, seconds):
    """The calls take turns, so that a busy moment on the machine falls on all alike."""
    for call in calls * 3:
        call()
    times, until = [[] for _ in calls], time.perf_counter() + seconds
    while time.perf_counter() < until or len(times[0]) < 5:
        for call, spent in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            spent.append(1000 * (time.perf_counter() - start))
    return [statistics.median(spent) for spent in times]


def check_detect_image(model, files, weights, pixels, seconds):
    network, names = darknet.load_net_custom(files.path, weights), model.labels
    image = darknet.make_image(416, 416, 3)
    darknet.copy_image_from_bytes(image, pixels.tobytes())

    def detect_image(image=image):
        return darknet.detect_image(network, names, image, thresh=0.25)

    def whole_frame():
        fresh = darknet.make_image(416, 416, 3)
        darknet.copy_image_from_bytes(fresh, pixels.tobytes())
        detect_image(fresh)
        darknet.free_image(fresh)

    floats = darknet.array_to_image(pixels)[0]
    own, theirs, whole = median_ms([lambda: model.detect(pixels), detect_image, whole_frame], seconds)
    (slow,) = median_ms([lambda: detect_image(floats)], seconds / 4)
    fast_rows, slow_rows = (
        np.array([(names.index(label), float(score) / 100, *box) for label, score, box in detect_image(source)])
        for source in (image, floats)
    )
    gaps = np.abs(fast_rows[:, None] - slow_rows[None])
    twins = (gaps <= [0, LIMITS["fp32"][1], 0.5, 0.5, 0.5, 0.5]).all(axis=-1)
    same = bool(twins.any(axis=0).all() and twins.any(axis=1).all())
    print(f"model.detect {own:.3f} ms; detect_image {theirs:.3f} ms: {theirs / own:.2f} times (limit {MOST_RATIO})")
    print(
        f"  with make_image, copy_image_from_bytes and free_image {whole:.3f} ms; on an image of floats {slow:.3f} ms"
    )
    print(f"  {len(fast_rows)} boxes, {'the same as' if same else 'NOT THOSE OF'} the low-level calls")
    darknet.free_network_ptr(network)
    return same and theirs <= MOST_RATIO * own


def check_forward(files, weights, graph, blob, targets, seconds):
    heads = zip(graph.detector.heads, graph.run(blob), strict=True)
    expected = np.hstack([[head_rows(graph, head, image, 0) for image in maps] for head, maps in heads])
    net, passed = dnn.readNetFromDarknet(files.path, weights), True

    def forward(x):
        net.setInput(x)
        return net.forward(net.getUnconnectedOutLayersNames())

    for precision, target in targets.items():
        net.setPreferableTarget(target)
        rows, (most_l2, most_score) = np.hstack(forward(blob)), LIMITS[precision]
        l2 = np.linalg.norm(rows[..., :4] - expected[..., :4]) / np.linalg.norm(expected[..., :4])
        scores, wanted = rows[..., SCORES], expected[..., SCORES]
        errors = np.where(scores == 0, wanted - ZEROED_AT, np.abs(scores - wanted))
        worst = max(errors.max(), np.abs(rows[..., 4] - expected[..., 4]).max())
        (spent,) = median_ms([lambda: forward(blob[:1])], seconds / 2)
        (engine,) = (runner.engine for runner in net._runners.values())
        print(
            f"dnn forward on {engine.device} in {engine.precision}: {spent:.3f} ms an image\n"
            f"  at batch 2: boxes' L2 error {l2:.1e} (limit {most_l2:g}), worst score {worst:.1e} "
            f"(limit {most_score:g}), {(scores > 0).sum()} scores above 0"
        )
        there = engine.precision == precision and (engine.device == "cpu") == (target == dnn.DNN_TARGET_CPU)
        passed &= there and l2 <= most_l2 and worst <= most_score
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1, help="for each timing")
    seconds, files = parser.parse_args().seconds, locate("yolov4-tiny")
    pixels = np.asarray(Image.fromarray(bench_pixels(None, 3)).resize((416, 416)))
    with tempfile.TemporaryDirectory() as scratch:
        weights, picture = Path(scratch, "seeded.weights"), Path(scratch, "image.bmp")
        Image.fromarray(pixels).save(picture)
        subject = prepare(files, None, image=picture, size=None, class_map=None, device="auto", precision="fp32")
        subject.seeded.write(weights)
        with darkserve.load(files.path, weights) as model:
            print(f"yolov4-tiny at 416x416 on {model._runner.engine.hardware} ({model.device}, {model.precision})")
            passed = check_detect_image(model, files, weights, pixels, seconds)
        on_gpu = {"fp32": dnn.DNN_TARGET_CUDA, "fp16": dnn.DNN_TARGET_CUDA_FP16}
        targets = {"fp32": dnn.DNN_TARGET_CPU} if model.device == "cpu" else on_gpu
        blob = np.stack([pixels, pixels[::-1]]).transpose(0, 3, 1, 2).astype(np.float32) / 255
        passed &= check_forward(files, weights, subject.graph, blob, targets, seconds)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
