import io
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import typer
from PIL import Image
from rich.console import Console
from rich.text import Text

from darkserve.bench.checking import compare
from darkserve.cli import flags
from darkserve.engines.choose import choose_device, open_engine
from darkserve.engines.engine import Precision, decoded
from darkserve.formats import catalogue
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.ops import Conv, Input, Shape
from darkserve.media.decode import decode
from darkserve.system.paths import cache_folder
from darkserve.system.resources import usable_cores
from darkserve.system.version import VERSION

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_ORANGE = (240, 128, 32)
_REINSTALL = "install darkserve again, in a new virtual environment."


class Line(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]  # a note is something absent that this machine need not have
    subject: str
    detail: str
    cure: str = ""


def _gpu(device: str) -> list[Line]:
    from darkserve.engines.cuda import diagnose

    findings = diagnose(int(device.partition(":")[2] or 0))
    driver = findings[0]
    if device == "auto" and not driver.ok and not shutil.which("nvidia-smi"):  # a machine with no card is not broken
        cure = f"If this machine has an NVIDIA GPU: {driver.cure}"
        return [Line("note", driver.subject, f"{driver.detail}, so models run on the CPU", cure)]
    return [Line("ok" if ok else "FAIL", subject, detail, "" if ok else cure) for subject, ok, detail, cure in findings]


def _gpu_decoding() -> Line:
    from darkserve.media.video.gpu_decoding import diagnose

    subject, ok, detail, cure = diagnose()
    return Line("ok", subject, detail) if ok else Line("note", subject, f"{detail}, so the CPU decodes video", cure)


def _cache() -> Line:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cure = "Make it a folder that you can write to, or set XDG_CACHE_HOME to another place."
        return Line("FAIL", "cache folder", f"{folder}: {error.strerror}", cure)
    free = shutil.disk_usage(folder).free
    if free < max(entry.size for entry in catalogue.CATALOGUE.values()):
        cure = "Free some space, or set XDG_CACHE_HOME to another disk."
        return Line("FAIL", "cache folder", f"{folder} has only {free / 1e6:.0f} MB free", cure)
    return Line("ok", "cache folder", f"{folder}, {free / 1e9:.0f} GB free")


def _through_video(picture: Image.Image) -> np.ndarray:
    import av

    from darkserve.media.video.files import read_frames

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", 25)
            stream.codec_context.width, stream.codec_context.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture)) + stream.encode(None))
        (frame,) = read_frames(str(path))
    return decoded(frame.pixels)


def _through_heif(picture: Image.Image) -> np.ndarray:
    import pillow_heif

    file = io.BytesIO()
    pillow_heif.from_pillow(picture).save(file)
    return decode(file.getvalue())


def _extra(name: str, module: str, what: str, round_trip: Callable[[Image.Image], np.ndarray]) -> Line:
    """Encodes a picture, and decodes it with the reader that the commands use."""
    subject = f"{name} extra"
    cure = f"To fix it, {_REINSTALL}"
    if not find_spec(module):
        return Line("note", subject, "not installed", f"To decode {what}: pip install '.[{name}]'")
    try:
        pixels = round_trip(Image.new("RGB", (64, 64), _ORANGE))
    except Exception as error:  # a broken installation can raise anything
        return Line("FAIL", subject, f"cannot decode {what}: {type(error).__name__}: {error}", cure)
    if not np.allclose(pixels, _ORANGE, atol=8):  # the formats are lossy
        return Line("FAIL", subject, f"decodes {what} to the wrong colours", cure)
    return Line("ok", subject, f"decodes {what}")


def _convolution(device: str, precision: Precision) -> Line:
    random = np.random.default_rng(0)
    builder = GraphBuilder()
    kernel = 0.1 * random.standard_normal((64, 32, 3, 3), np.float32)
    bias = random.standard_normal(64, np.float32)
    image = builder.add(Input(Shape(32, 20, 20)))
    graph = builder.finish(builder.add(Conv(kernel, bias, padding=(1, 1), activation="leaky"), image, layer=0))
    x = random.standard_normal((1, *graph.input_shape), np.float32)
    subject = f"{precision} convolution on {device}"
    cure = f"Fix any failure above; else {_REINSTALL}"
    try:
        engine = open_engine(graph, choose_device(device), precision)
        verdict = compare(engine.forward(x), graph.run(x), engine.precision)
        engine.close()
    except Exception as error:  # a broken installation can raise anything, and naming it is this command's job
        return Line("FAIL", subject, f"{type(error).__name__}: {error}", cure)
    detail = f"{engine.hardware}, run in {engine.precision}, largest error {verdict.largest_error:.1e}"
    return Line("ok", subject, detail) if verdict.passed else Line("FAIL", subject, detail, cure)


def _examine(device: str) -> Iterator[Line]:
    yield Line("ok", "darkserve", f"{VERSION}, Python {platform.python_version()}, {usable_cores()} cores")
    yield _cache()
    video = _extra("video", "av", "video", _through_video)
    yield video
    yield _extra("heif", "pillow_heif", "HEIF photos", _through_heif)
    yield _convolution("reference" if device == "reference" else "cpu", "fp32")
    if device in ("cpu", "reference"):
        return
    findings = _gpu(device)
    yield from findings
    if all(line.verdict == "ok" for line in findings):
        yield from (_convolution("cuda" if device == "auto" else device, precision) for precision in ("fp32", "fp16"))
        if video.verdict == "ok":
            yield _gpu_decoding()


def doctor(device: flags.Device = "auto") -> None:
    """Check the installation and the GPU, and say how to fix what is wrong. Exits with 1 on a failure."""
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cuda(:[0-9]{1,4})?", device):
        choose_device(device)  # refuses an unknown one
    console = Console(soft_wrap=True, highlight=False)
    failed = False
    for verdict, subject, detail, cure in _examine(device):
        console.print(Text.assemble((f"{verdict:6}", _COLOURS[verdict]), f"{subject}: {detail}"))
        if cure:
            console.print(Text(f"      {cure}"))
        failed |= verdict == "FAIL"
    raise typer.Exit(int(failed))
