"""The public face of a loaded network."""

import os
from collections.abc import Generator, Iterable
from io import IOBase
from itertools import islice
from os import PathLike
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np

from darkserve.errors import ImageError, OptionError
from darkserve.formats.loader import open_runner
from darkserve.formats.locate import AnyPath, as_path
from darkserve.media.decode import ImageSource, naming
from darkserve.media.inputs import find_inputs
from darkserve.options import (
    DEFAULT_DECODE,
    ClassifyOptions,
    Decode,
    DetectOptions,
    parse_decode,
    parse_rate,
    parse_switch,
)
from darkserve.results import Classification, Detections, StreamFrame
from darkserve.runtime.local import LocalScheduler
from darkserve.runtime.pipeline import Pipeline, as_is
from darkserve.runtime.runner import Runner, Task
from darkserve.runtime.streaming import stream_frames


class _Options(TypedDict, total=False):
    threshold: float | None
    nms: float | None
    agnostic: bool | None
    best_class: bool | None
    classes: str | int | Iterable[str | int] | None
    max_detections: int | None
    letterbox: bool | None
    tile: int | Literal["auto", "off"] | None
    hier_thresh: float | None


class Model:
    """A network on a device, made by `darkserve.load`. It may be shared between threads."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._scheduler = runner, LocalScheduler(runner)

    @property
    def name(self) -> str:
        return self._runner.name

    @property
    def version(self) -> str:
        """The start of the weights' SHA-256."""
        return self._runner.version

    @property
    def task(self) -> Task | None:
        """`detect`, `classify`, or None for a network that only `forward` runs."""
        return self._runner.task

    @property
    def labels(self) -> list[str]:
        return list(self._runner.labels.names)

    @property
    def input_size(self) -> tuple[int, int]:
        """Width and height."""
        return self._runner.input_size

    @property
    def device(self) -> str:
        return self._runner.engine.device

    @property
    def precision(self) -> str:
        return self._runner.engine.precision

    def detect(self, image: ImageSource, *, bgr: bool = False, **options: Unpack[_Options]) -> Detections:
        """The objects in a path, bytes, binary file, PIL image or HxWxC uint8 RGB array.

        bgr: an array is in OpenCV's channel order.
        threshold: the least score (0.25). nms: the overlap limit (0.45); 0 turns NMS off. agnostic: one label for
        each object. best_class: each box gets only its best class. classes: labels or ids to keep. max_detections
        (1000). letterbox: keep the aspect ratio (the cfg's). tile: "auto" or a side in pixels, for small objects.
        hier_thresh: how sure a WordTree must be to go one level down (0.5). An ONNX model has defaults of its own,
        and a model's darkserve.toml may change any.
        """
        return self.detect_batch([image], bgr=bgr, **options)[0]

    def detect_batch(
        self, images: Iterable[ImageSource], *, bgr: bool = False, **options: Unpack[_Options]
    ) -> list[Detections]:
        """What `detect` gives for each image, computed in batches."""
        self._runner.require("detect")
        return self._run("detect", images, self._runner.defaults.updated(options), bgr)

    def stream(
        self,
        *sources: AnyPath | int,
        track: bool = False,
        fps: float | None = None,
        decode: Decode = DEFAULT_DECODE,
        **options: Unpack[_Options],
    ) -> Generator[StreamFrame, None, None]:
        """The frames of videos, live streams, webcams, images and folders, as `darkserve detect` runs them.

        Files come first, in order and with every frame. Streams then run together until you leave the loop, and drop
        frames that the model or your loop has no time for.
        track: give each object an id. fps: the most frames for each second of a source. decode: where video is
        decoded: auto, cpu or gpu. The rest is as for `detect`.
        """
        self._runner.require("detect")
        chosen = self._runner.defaults.updated(options)
        self._runner.labels.allowed(chosen.classes)
        track, fps = parse_switch("track", track), None if fps is None else parse_rate("fps", fps)
        decode = parse_decode("decode", decode)
        if not sources or not all(isinstance(source, str | bytes | PathLike | int) for source in sources):
            raise OptionError("stream takes one or more paths, addresses or webcam numbers. For a list, write *sources")
        inputs = find_inputs([f"/dev/video{each}" if isinstance(each, int) else os.fsdecode(each) for each in sources])
        if inputs.problems:
            raise ImageError("\n".join(inputs.problems))
        if track and not inputs.has_video:
            raise OptionError("track is for videos and streams, and the sources hold none")
        return stream_frames(
            Pipeline(self._runner, chosen, as_is, fps=fps, track=track, decode=decode, scheduler=self._scheduler),
            inputs,
        )

    def classify(self, image: ImageSource, top: int = 5, *, bgr: bool = False) -> Classification:
        """The `top` likeliest classes."""
        return self.classify_batch([image], top, bgr=bgr)[0]

    def classify_batch(self, images: Iterable[ImageSource], top: int = 5, *, bgr: bool = False) -> list[Classification]:
        """What `classify` gives for each image, computed in batches."""
        self._runner.require("classify")
        return self._run("classify", images, ClassifyOptions(top=top), bgr)

    def _run(
        self, task: Task, images: Iterable[ImageSource], options: DetectOptions | ClassifyOptions, bgr: bool
    ) -> list[Any]:
        """Decodes a batch at a time, so that a long list takes no more memory than a short one."""
        is_array = str(getattr(images, "dtype", "")).endswith("uint8")
        one_image = getattr(images, "ndim", 0) < 4 if is_array else isinstance(images, str | bytes | IOBase)
        if one_image or not isinstance(images, Iterable):
            raise ImageError(f"{task}_batch takes a list of images. For one image, use {task}")
        remaining, results = iter(images), []
        while batch := [
            (self._scheduler.request(image, options, bgr=bgr), image if isinstance(image, str | PathLike) else None)
            for image in islice(remaining, self._runner.max_batch)
        ]:
            self._scheduler.run([request for request, _ in batch])
            for request, path in batch:
                if path and isinstance(request.outcome, ImageError):  # a JPEG that was left to the GPU
                    raise ImageError(naming(path, request.outcome)) from request.outcome
                if isinstance(request.outcome, Exception):
                    raise request.outcome
                results.append(request.outcome)
        return results

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        """For an (N, C, H, W) float32 input, what enters each head or, with no head, the last layer's output."""
        x, shape = np.asarray(x), tuple(self._runner.graph.input_shape)
        if x.shape[1:] != shape or x.dtype.kind != "f" or not len(x):
            wanted = ", ".join(map(str, shape))
            raise OptionError(f"forward takes floats of shape (N, {wanted}), not {x.dtype} of shape {x.shape}")
        return self._runner.forward(np.ascontiguousarray(x, np.float32))

    def load_weights(self, path: AnyPath) -> None:
        """Change to other weights for the same cfg. If they are refused, the old ones stay."""
        self._runner.load_weights(as_path(path))

    def close(self) -> None:
        """Free the model's memory, once the calls under way have ended."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        width, height = self.input_size
        return f"<darkserve.Model {self.name!r}, {width}x{height}, {self.device}, {self.precision}>"


def load(
    model: AnyPath | None = None,
    weights: AnyPath | None = None,
    names: AnyPath | None = None,
    *,
    device: str = "auto",
    precision: str | None = None,
    size: tuple[int, int] | None = None,
    class_map: AnyPath | None = None,
) -> Model:
    """Load a .cfg, a folder that holds one, a packed file or a catalogue name; with no `model`, the built-in one.

    Weights and names are found beside the cfg unless given. device: auto, cuda, cuda:N, cpu or reference.
    precision: fp32, fp16 or int8. size: run at this (width, height). class_map: a WordTree's .map file.
    """
    return Model(open_runner(model, weights, names, device=device, precision=precision, size=size, class_map=class_map))
