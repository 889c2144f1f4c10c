"""The public face of a loaded network."""

import os
from collections.abc import Iterable, Mapping
from io import IOBase
from os import PathLike
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np

from darkserve.errors import ImageError, OptionError
from darkserve.formats.loader import open_runner, open_second
from darkserve.formats.locate import AnyPath, as_path
from darkserve.media.decode import ImageSource, naming
from darkserve.media.inputs import find_inputs
from darkserve.media.video.settings import ConnectionSettings, RtspTransport
from darkserve.options import (
    DEFAULT_DECODE,
    ClassifyOptions,
    Decode,
    DetectOptions,
    parse_decode,
    parse_rate,
    parse_switch,
    refusal,
)
from darkserve.results import Classification, Detections, Result
from darkserve.runtime.local import LocalModel
from darkserve.runtime.request import Request
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.runtime.runner import Runner, Task, TaskOptions
from darkserve.streams.frame_stream import FrameStream
from darkserve.streams.inference import as_is
from darkserve.streams.pipeline import Pipeline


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
    then: "Model | Literal['off'] | None"
    then_classes: str | int | Iterable[str | int] | None
    then_margin: float | None
    then_window: bool | None
    then_threshold: float | None


class Model:
    """A network on a device, made by `darkserve.load`. It may be shared between threads."""

    def __init__(self, runner: Runner, second: Runner | None = None) -> None:
        """`second` is the model that its darkserve.toml names as `then`. The two are closed together."""
        self._runner = runner
        self._second = second
        self._defaults = runner.defaults.model_copy(update={"then": second})
        self._local = LocalModel(runner)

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
        (1000). letterbox: keep the aspect ratio (the model's). tile: "auto" or a side in pixels, for small objects.
        hier_thresh: how sure a WordTree must be to go one level down (0.5). An ONNX model has defaults of its own,
        and a model's darkserve.toml may change any.

        then: a second `Model` to run on each box, which gives each detection `children`. then_classes: the classes
        whose boxes it gets. then_margin: widens each side by this share of the box (0.1). then_window: in place of
        that, an unscaled window of its own size. then_threshold: the least score for a second detector (its own).
        """
        return self._run_one(image, self._detect_options(options), bgr)

    async def detect_async(self, image: ImageSource, *, bgr: bool = False, **options: Unpack[_Options]) -> Detections:
        """What `detect` gives, while the event loop goes on. Calls that overlap share batches."""
        return await self._run_async(image, self._detect_options(options), bgr)

    def detect_batch(
        self, images: Iterable[ImageSource], *, bgr: bool = False, **options: Unpack[_Options]
    ) -> list[Detections]:
        """What `detect` gives for each image, computed in batches."""
        return self._run_many("detect", images, self._detect_options(options), bgr)

    def stream(
        self,
        *sources: AnyPath | int,
        track: bool = False,
        fps: float | None = None,
        decode: Decode = DEFAULT_DECODE,
        rtsp_transport: RtspTransport = "auto",
        tls_ca: AnyPath | None = None,
        tls_verify: bool = True,
        **options: Unpack[_Options],
    ) -> FrameStream:
        """The frames of videos, live streams, webcams, images and folders, as `darkserve detect` runs them.

        Files come first, in order and with every frame. Streams then run together until you leave the loop or
        call `close`, and drop frames that the model or your loop has no time for.
        track: give each object an id. fps: the most frames for each second of a source. decode: where video is
        decoded: auto, cpu or gpu. rtsp_transport: auto, tcp or udp. tls_ca: a PEM file of the certificates to trust.
        tls_verify: False checks none. The rest is as for `detect`.
        """
        chosen = self._detect_options(options)
        self._runner.check_options(chosen)
        track = parse_switch("track", track)
        fps = None if fps is None else parse_rate("fps", fps)
        decode = parse_decode("decode", decode)
        if not sources or not all(isinstance(source, str | bytes | PathLike | int) for source in sources):
            raise OptionError("stream takes one or more paths, addresses or webcam numbers. For a list, write *sources")
        names = [f"/dev/video{each}" if isinstance(each, int) else os.fsdecode(each) for each in sources]
        inputs = find_inputs(names, connection=ConnectionSettings.parse(rtsp_transport, tls_ca, tls_verify))
        if inputs.problems:
            raise ImageError("\n".join(inputs.problems))
        if track and not inputs.has_video:
            raise OptionError("track is for videos and streams, and the sources hold none")
        return FrameStream(
            Pipeline(self._runner, chosen, as_is, fps=fps, track=track, decode=decode, model=self._local),
            inputs,
        )

    def classify(self, image: ImageSource, top: int = 5, *, bgr: bool = False) -> Classification:
        """The `top` likeliest classes."""
        return self._run_one(image, self._classify_options(top), bgr)

    async def classify_async(self, image: ImageSource, top: int = 5, *, bgr: bool = False) -> Classification:
        """What `classify` gives, while the event loop goes on. Calls that overlap share batches."""
        return await self._run_async(image, self._classify_options(top), bgr)

    def classify_batch(self, images: Iterable[ImageSource], top: int = 5, *, bgr: bool = False) -> list[Classification]:
        """What `classify` gives for each image, computed in batches."""
        return self._run_many("classify", images, self._classify_options(top), bgr)

    def _detect_options(self, given: Mapping[str, Any]) -> DetectOptions:
        self._runner.require("detect")
        if not given:
            return self._defaults
        second = given.get("then")
        if isinstance(second, Model):
            options = self._defaults.updated({**given, "then": None}).model_copy(update={"then": second._runner})
        elif second is None or (isinstance(second, str) and second == "off"):
            options = self._defaults.updated(given)
        else:
            raise refusal("then", 'a model from darkserve.load, or "off"', second)
        if options.then:
            options.then.check_follows(self.name, options, same=options.then is self._runner)
        return options

    def _classify_options(self, top: int) -> ClassifyOptions:
        self._runner.require("classify")
        return ClassifyOptions(top=top)

    def _run_one(self, image: ImageSource, options: TaskOptions, bgr: bool) -> Any:
        request = RequestBuilder(self._runner, options, bgr=bgr).build(image)
        (result,) = self._local.run([request])
        return _checked(request, result)

    async def _run_async(self, image: ImageSource, options: TaskOptions, bgr: bool) -> Any:
        request = await RequestBuilder(self._runner, options, bgr=bgr).build_async(image)
        return _checked(request, await self._local.run_async(request))

    def _run_many(self, task: Task, images: Iterable[ImageSource], options: TaskOptions, bgr: bool) -> list[Any]:
        is_array = str(getattr(images, "dtype", "")).endswith("uint8")
        one_image = getattr(images, "ndim", 0) < 4 if is_array else isinstance(images, str | bytes | IOBase)
        if one_image or not isinstance(images, Iterable):
            raise ImageError(f"{task}_batch takes a list of images. For one image, use {task}")
        results: list[Result] = []
        for requests in RequestBuilder(self._runner, options, bgr=bgr).batches(images):
            results += map(_checked, requests, self._local.run(requests))
            requests.clear()  # before the next batch is decoded
        return results

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        """For an (N, C, H, W) float32 input, what enters each head or, with no head, the last layer's output."""
        x = np.asarray(x)
        shape = tuple(self._runner.graph.input_shape)
        if x.shape[1:] != shape or x.dtype.kind != "f" or not len(x):
            wanted = ", ".join(map(str, shape))
            raise OptionError(f"forward takes floats of shape (N, {wanted}), not {x.dtype} of shape {x.shape}")
        return self._runner.forward(np.ascontiguousarray(x, np.float32))

    def load_weights(self, path: AnyPath) -> None:
        """Change to other weights for the same network. If they are refused, the old ones stay."""
        self._runner.load_weights(as_path(path))

    def close(self) -> None:
        """Free the model's memory, once the batches under way have ended."""
        self._runner.close()
        if self._second:
            self._second.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        width, height = self.input_size
        return f"<darkserve.Model {self.name!r}, {width}x{height}, {self.device}, {self.precision}>"


def _checked(request: Request, result: Result | Exception) -> Result:
    if not isinstance(result, Exception):
        return result
    if request.path and isinstance(result, ImageError):  # a JPEG that was left to the GPU
        raise ImageError(naming(request.path, result)) from result
    raise result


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
    """Load a .cfg, .onnx or packed file, a folder that holds one, or a catalogue name; by default, the built-in model.

    Weights and names are found beside the cfg unless given. device: auto, cuda, cuda:N, cpu or reference.
    precision: fp32, fp16 or int8. size: run at this (width, height). class_map: a WordTree's .map file.
    """
    runner = open_runner(model, weights, names, device=device, precision=precision, size=size, class_map=class_map)
    second = runner.defaults.then
    return Model(runner, open_second(second, runner, model, precision) if second else None)
