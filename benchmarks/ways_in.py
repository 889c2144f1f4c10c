"""Times every way in, from the user's image to its result, on small and large photos.

    python -m benchmarks.ways_in PHOTOS [--parts python,decoder,dropins,commands,http] [--precision fp16]

PHOTOS is a folder of real photos. They are tiled at their own scale into 4:2:0 JPEGs of quality 85, so that a large
file has a photo's detail all over. The model is yolov4-tiny, with seeded weights that find about 20 boxes.
`decoder` needs a GPU and torchvision.
"""

import argparse
import io
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

import darkserve
from benchmarks.server_rig import DARKSERVE, started
from darkserve.bench.subject import prepare
from darkserve.formats.darknet.seeded import seeded_weights
from darkserve.formats.loader import read_outline
from darkserve.formats.locate import locate
from darkserve.media.decode import decode, for_device

SIZES = ((640, 480), (1920, 1080), (4032, 3024))
BATCH = 32
DISTINCT = 4  # photos of each size, which the calls take in turn
CLASSIFIER = "[net]\nwidth=224\nheight=224\nchannels=3\n{}[avgpool]\n[softmax]\n".format(
    "".join(f"[convolutional]\nfilters={n}\nsize=3\nstride=2\npad=1\nactivation=leaky\n" for n in (32, 64, 128, 256))
)


def encoded(image, kind="JPEG", **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def mosaic(photos, size):
    picture = Image.new("RGB", size)
    top = 0
    while top < size[1]:
        left, heights = 0, []
        while left < size[0]:
            with Image.open(next(photos)) as photo:
                picture.paste(photo.convert("RGB"), (left, top))
            left += photo.width
            heights.append(photo.height)
        top += min(heights)
    return picture


class Rig:
    def __init__(self, arguments, folder):
        self.folder, self.seconds, self.precision = folder, arguments.seconds, arguments.precision
        self.flags = ["--precision", self.precision]
        photos = itertools.cycle(sorted(arguments.photos.glob("*.jp*g")))
        self.jpegs = [[encoded(mosaic(photos, size), quality=85) for _ in range(DISTINCT)] for size in SIZES]
        self.files, self.weights = locate("yolov4-tiny"), folder / "seeded.weights"
        (photo := folder / "photo.jpg").write_bytes(self.jpegs[1][0])
        prepare(self.files, None, photo, None, None, "auto", self.precision).seeded.write(self.weights)

    @cached_property
    def model(self):
        return darkserve.load(self.files.path, self.weights, precision=self.precision)

    @cached_property
    def arrays(self):
        return [[*map(decode, files)] for files in self.jpegs]

    @cached_property
    def classifier(self):
        (cfg := self.folder / "classifier.cfg").write_text(CLASSIFIER)
        seeded_weights(read_outline(locate(str(cfg))).stored.definition).write(cfg.with_suffix(".weights"))
        return cfg

    def median_ms(self, call, inputs):
        for each in inputs:
            call(each)
        times, until = [], time.perf_counter() + self.seconds
        for each in itertools.cycle(inputs):
            start = time.perf_counter()
            call(each)
            times.append(time.perf_counter() - start)
            if len(times) >= 3 and start > until:
                return 1000 * statistics.median(times)

    def row(self, name, call, inputs):
        """`inputs` has a list for each size."""
        show(name, [self.median_ms(call, each) for each in inputs])


def show(name, figures):
    cells = ("" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:.1f}" if x >= 10 else f"{x:.2f}" for x in figures)
    print("|", " | ".join([name, *cells]), "|", flush=True)


def each(convert, inputs):
    return [[*map(convert, of_size)] for of_size in inputs]


def batches(inputs):
    return [[of_size * (BATCH // DISTINCT)] for of_size in inputs]


def python(rig):
    model = rig.model
    rig.row("`detect`, a JPEG's bytes", model.detect, rig.jpegs)
    rig.row("`detect_batch`, 32 of them", model.detect_batch, batches(rig.jpegs))
    rig.row('The same, one with `tile="auto"`', partial(model.detect, tile="auto"), rig.jpegs)
    show("Boxes that it finds", [len(model.detect(files[0], tile="auto")) for files in rig.jpegs])
    rig.row("`detect`, an array", model.detect, rig.arrays)
    rig.row("The same with `bgr=True`", partial(model.detect, bgr=True), rig.arrays)
    images = each(Image.fromarray, rig.arrays)
    rig.row("A PIL image", model.detect, images)
    if model.device != "cpu":
        import cupy

        on_card = each(cupy.asarray, rig.arrays)
        rig.row("An array on the card", model.detect, on_card)
        rig.row("32 of them", model.detect_batch, batches(on_card))
    rig.row("A progressive JPEG", model.detect, each(partial(encoded, quality=85, progressive=True), images[:2]))
    rig.row("32 PNGs", model.detect_batch, batches(each(partial(encoded, kind="PNG"), images[:2])))
    with darkserve.load(rig.classifier, precision=rig.precision) as classifier:
        rig.row("`classify`, a JPEG's bytes", classifier.classify, rig.jpegs)


def decoder(rig):
    """From the files' bytes to RGB on the card, with the host's reading of their headers."""
    import torch
    import torchvision

    from darkserve.engines.cuda.transfer import Transfer
    from darkserve.engines.cuda.workspace import shared_workspace

    workspace = shared_workspace(0)

    def ours(files):
        with workspace.gpu.current(), workspace.slot() as slot:
            transfer = Transfer(workspace, slot, [for_device(data, 10**8) for data in files])
            slot.stream.synchronize()
            assert not transfer.undecoded()

    def theirs(tensors):
        torchvision.io.decode_jpeg(tensors, device="cuda")
        torch.cuda.synchronize()

    tensors = each(lambda data: torch.frombuffer(bytearray(data), dtype=torch.uint8), rig.jpegs)
    for name, call, inputs in ("The decoder alone", ours, rig.jpegs), ("torchvision's `decode_jpeg`", theirs, tensors):
        rig.row(f"{name}, one file", call, each(lambda one: [one], inputs))
        rig.row(f"{name}, 32 files", call, batches(inputs))


def dropins(rig):
    import cv2

    from darkserve.compat import darknet, dnn

    net = dnn.readNetFromDarknet(rig.files.path, rig.weights)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA_FP16 if rig.precision == "fp16" else dnn.DNN_TARGET_CUDA)
    model = dnn.DetectionModel(net)
    model.setInputParams(1 / 255, (416, 416), swapRB=True)
    frames = each(lambda pixels: np.ascontiguousarray(pixels[..., ::-1]), rig.arrays)
    rig.row("`dnn.DetectionModel.detect`", lambda frame: model.detect(frame, 0.25, 0.45), frames)

    def forward(blob):
        net.setInput(blob)
        net.forward(net.getUnconnectedOutLayersNames())

    blobs = each(lambda frame: cv2.dnn.blobFromImage(frame, 1 / 255, (416, 416), swapRB=True), frames)
    rig.row("`dnn`'s `setInput` and `forward`", forward, blobs)
    network = darknet.load_net_custom(rig.files.path, rig.weights)

    def detect_image(pixels):
        image = darknet.make_image(pixels.shape[1], pixels.shape[0], 3)
        darknet.copy_image_from_bytes(image, pixels.tobytes())
        darknet.detect_image(network, rig.model.labels, image, thresh=0.25)
        darknet.free_image(image)

    rig.row("`darknet.detect_image` in fp32, with its copies", detect_image, rig.arrays)


def _folder(rig, files, count):
    """In Darknet's layout, with one label for each image."""
    folder = Path(tempfile.mkdtemp(dir=rig.folder))
    for number in range(count):
        path = folder / f"{number:06}.jpg"
        if number < len(files):
            path.write_bytes(files[number])
        else:
            path.hardlink_to(folder / f"{number % len(files):06}.jpg")
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n")
    return folder


def _ms_per_line(command, count):
    """Over the last four fifths of the lines, which leaves out the start."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        times = [time.perf_counter() for _ in process.stdout]
    assert len(times) == count, f"{command} ended with status {process.returncode}"
    return 1000 * (times[-1] - times[count // 5]) / (count - 1 - count // 5)


def _wall_ms(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return 1000 * (time.perf_counter() - start)


def commands(rig):
    counts = [max(20, round(rig.seconds * rate)) for rate in (30_000, 15_000, 4_000)]
    counts = [20] * len(SIZES) if rig.model.device == "cpu" else counts
    folders = [_folder(rig, files, count) for files, count in zip(rig.jpegs, counts, strict=True)]
    detector = [rig.files.path, "--weights", rig.weights]
    for name, model in ("detect", detector), ("classify", [rig.classifier]):
        runs = ([*DARKSERVE, name, folder, "--json", *rig.flags, "-m", *model] for folder in folders)
        show(f"`darkserve {name}` on a folder, images a second", [1000 / ms for ms in map(_ms_per_line, runs, counts)])
    scoring = [*DARKSERVE, "eval", "codes", *rig.flags]  # seeded weights would give every box a score that counts
    counts = [max(20, count // 3) for count in counts]
    _wall_ms([*scoring, _folder(rig, rig.jpegs[2], counts[2])])  # it compiles the kernels, also of the smaller batches
    start = _wall_ms([*scoring, _folder(rig, rig.jpegs[0], 1)])
    times = [_wall_ms([*scoring, _folder(rig, *pair)]) - start for pair in zip(rig.jpegs, counts, strict=True)]
    show(
        "`darkserve eval` with the built-in model, images a second",
        [1000 * count / ms for count, ms in zip(counts, times, strict=True)],
    )


def http(rig):
    with started([*DARKSERVE, "serve", rig.files.path, "--weights", rig.weights, *rig.flags]) as server:
        server.wait_for(lambda: server.call("/readyz")[0].status == 200)

        def post(data):
            reply, body = server.call("/detect", data)
            assert reply.status == 200 and "detections" in json.loads(body)

        rig.row("`POST /detect`, one client with a new connection each time", post, rig.jpegs)


PARTS = {part.__name__: part for part in (python, decoder, dropins, commands, http)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(arguments, Path(folder))
        print(f"Milliseconds on {rig.model._runner.engine.hardware}, in {rig.model.precision}\n")
        sizes = zip(SIZES, rig.jpegs, strict=True)
        print(
            "| |", " | ".join(f"{w}x{h}, {np.mean([*map(len, files)]) / 1e3:,.0f} kB" for (w, h), files in sizes), "|"
        )
        print("|---|" + "---:|" * len(SIZES))
        for name in arguments.parts.split(","):
            PARTS[name](rig)
    return 0


if __name__ == "__main__":
    sys.exit(main())
