import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from darkserve.cli import flags
from darkserve.cli.detect_outputs import DetectOutputs, FileFlags
from darkserve.cli.model_flags import ModelFlags
from darkserve.cli.outputs import Overwrite, find_model_paths
from darkserve.cli.result_text import darknet_text, detections_text
from darkserve.cli.running import InputArguments, require_some, run_through
from darkserve.errors import OptionError
from darkserve.media.inputs import Inputs, find_inputs
from darkserve.media.video.settings import ConnectionSettings
from darkserve.options import (
    DEFAULT_DECODE,
    Decode,
    DetectOptions,
    parse_count,
    parse_decode,
    parse_rate,
)
from darkserve.serve.pool.client import PooledEngine
from darkserve.serve.pool.counts import engines_that_fit, wanted_engines
from darkserve.serve.pool.pipeline import PooledPipeline, engine_pool
from darkserve.streams.json_lines import json_line
from darkserve.streams.pictures import PictureResult
from darkserve.streams.pipeline import Pipeline
from darkserve.streams.stream import statuses_of
from darkserve.system.outputs import Outputs

log = logging.getLogger(__name__)

_detection = partial(typer.Option, rich_help_panel="Detection")
_video = partial(typer.Option, rich_help_panel="Video and streams")
_output = partial(typer.Option, rich_help_panel="Output")


@dataclass(frozen=True)
class _VideoFlags:
    track: bool
    fps: float | None
    view: str | None
    decode: Decode
    processes: int | None

    @classmethod
    def parse(cls, track: bool, fps: float | None, view: str | None, decode: str, processes: int | None) -> Self:
        if fps is not None:
            fps = parse_rate("--fps", fps)
        if processes is not None:
            processes = parse_count("--processes", processes)
            if processes > 1 and sys.platform == "win32":
                raise OptionError("--processes does not work on Windows, except under WSL2")
        return cls(track, fps, view, parse_decode("--decode", decode), processes)

    def check_inputs(self, inputs: Inputs) -> None:
        if (self.track or self.view is not None) and not inputs.has_video:
            flag = "--track" if self.track else "--view"
            raise OptionError(f"{flag} is for videos and streams, and the inputs hold none")


def detect(
    arguments: InputArguments = None,
    model: flags.Model = None,
    as_json: flags.Json = False,
    save: Annotated[Path | None, _output(metavar="DIR", help="Write the images and videos with boxes drawn.")] = None,
    out: Annotated[Path | None, _output(metavar="FILE", help="Write Darknet's result.json.")] = None,
    ext_output: Annotated[bool, _output("--ext-output", help="Print as Darknet's -ext_output does.")] = False,
    save_labels: Annotated[bool, _output("--save-labels", help="Write a Darknet label file for each image.")] = False,
    overwrite_labels: Annotated[bool, _output("--overwrite-labels", help="Replace label files that exist.")] = False,
    save_crops: Annotated[
        Path | None, _output(metavar="DIR", help="Write each box as an image, in a folder for its label.")
    ] = None,
    out_coco: Annotated[Path | None, _output(metavar="FILE", help="Write the boxes as a COCO data set.")] = None,
    overwrite: Overwrite = False,
    track: Annotated[bool, _video("--track", help="Give each object an id that follows it.")] = False,
    fps: Annotated[float | None, _video(metavar="N", help="Run at most N frames a second of each source.")] = None,
    view: Annotated[str | None, _video(metavar="[HOST:]PORT", help="Serve a live view of the sources.")] = None,
    decode: Annotated[str, _video(metavar="auto|cpu|gpu", help="Where video is decoded.")] = DEFAULT_DECODE,
    rtsp_transport: Annotated[
        str, _video(metavar="auto|tcp|udp", help="How RTSP video travels. auto tries TCP first.")
    ] = "auto",
    tls_ca: Annotated[Path | None, _video(metavar="FILE", help="Trust the cameras' certificates in FILE.")] = None,
    no_tls_verify: Annotated[bool, _video("--no-tls-verify", help="Check no camera's certificate.")] = False,
    processes: Annotated[
        int | None, _video(metavar="N", help="Share the sources among N processes.", show_default="by their number")
    ] = None,
    device: flags.Device = "auto",
    precision: flags.Precision = None,
    half: flags.Half = False,
    size: flags.Size = None,
    weights: flags.Weights = None,
    names: flags.Names = None,
    class_map: flags.ClassMap = None,
    **chosen: Any,
) -> None:
    """Find objects in images, folders, videos and live streams. With no -m, finds QR codes and barcodes."""
    DetectOptions().updated(chosen)  # a bad value is refused before the model loads
    video = _VideoFlags.parse(track, fps, view, decode, processes)
    if as_json and ext_output:
        raise OptionError("--json and --ext-output both print the results; choose one")
    describe = json_line if as_json else darknet_text if ext_output else detections_text
    files = FileFlags(
        save=save,
        out=out,
        save_labels=save_labels,
        overwrite_labels=overwrite_labels,
        save_crops=save_crops,
        out_coco=out_coco,
        overwrite=overwrite,
    )
    connection = ConnectionSettings.parse(rtsp_transport, tls_ca, not no_tls_verify, as_flags=True)
    inputs = find_inputs(arguments or [], files.folders, connection)
    require_some(inputs)
    files.check_inputs(inputs)
    video.check_inputs(inputs)
    model_flags = ModelFlags(model, weights, names, class_map, device, precision, half, size)
    raise typer.Exit(_run(inputs, model_flags, chosen, video, files, describe))


def _run(
    inputs: Inputs,
    model: ModelFlags,
    chosen: dict[str, Any],
    video: _VideoFlags,
    files: FileFlags,
    describe: Callable[[PictureResult], str],
) -> int:
    """Opens the outputs and then the model, so that a refusal costs no time. Returns the exit status."""
    statuses = statuses_of(inputs)
    protected = Outputs(files.overwrite)
    if files.writes_files:
        protected.protect([*inputs.files, *inputs.lists, *inputs.in_skipped_folder, *model.paths()])
    # Every frame that is drawn or cropped would have to be sent here, which costs more than the processes gain.
    draws = bool(files.folders)
    processes = video.processes or (1 if draws else wanted_engines(inputs, video.track))
    with ExitStack() as stack:
        # They are forked before there is a thread or a GPU in use, and end last, since the outputs read their pixels.
        engines = stack.enter_context(engine_pool(inputs, processes))
        outputs = stack.enter_context(DetectOutputs(files, inputs, protected, describe))
        if video.view is not None:
            outputs.serve_view(video.view, statuses)
        runner = stack.enter_context(closing(model.open()))
        runner.require("detect")
        options = runner.defaults.updated(chosen)
        runner.check_options(options)
        if options.then:
            second = stack.enter_context(closing(model.open_second(runner, options.then)))
            second.check_follows(runner.name, options, same=False)
            protected.protect(find_model_paths(options.then, None, None))
            options = options.model_copy(update={"then": second})
            _warn_of_lost_children(files, describe)
        elif any(name.startswith("then_") and value is not None for name, value in chosen.items()):
            raise OptionError("The --then-* flags are for a second model. Name one with --then")
        outputs.set_labels(runner.labels.names)

        if not video.processes:
            engines = _keep(engines, engines_that_fit(len(engines), runner, options.then))
        kind: Any = partial(PooledPipeline, engines=engines) if engines else Pipeline
        pipeline = kind(
            runner,
            options,
            outputs.take,
            fps=video.fps,
            track=video.track,
            decode=video.decode,
            draws=draws,
            side_by_side=True,
            end_video=outputs.end_video,
            statuses=statuses,
        )
        return run_through(pipeline, inputs, outputs.save)


def _keep(engines: list[PooledEngine], count: int) -> list[PooledEngine]:
    """Dismisses the others. One alone would be no faster than this process."""
    kept = engines[:count] if count > 1 else []
    for engine in engines[len(kept) :]:
        engine.dismiss()
    return kept


def _warn_of_lost_children(files: FileFlags, describe: Callable[[PictureResult], str]) -> None:
    for flag in files.without_children + ["--ext-output"] * (describe is darknet_text):
        log.warning("%s cannot hold a second model's results, and leaves them out. --json and --save have them", flag)


def _with_option_flags(signature: inspect.Signature) -> inspect.Signature:
    """A flag for each detection option, in place of `**chosen`."""
    *parameters, _ = signature.parameters.values()
    for name, option in DetectOptions.describe().items():
        flag: Any = Annotated[option.kind.type | None, _detection(help=option.help, show_default=option.default)]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag))
    return signature.replace(parameters=parameters)


vars(detect)["__signature__"] = _with_option_flags(inspect.signature(detect))
