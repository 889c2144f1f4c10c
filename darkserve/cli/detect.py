import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from darkserve.cli import flags
from darkserve.cli.drawings import Drawings
from darkserve.cli.outputs import Outputs, Overwrite, find_model_paths
from darkserve.cli.pictures import InputArguments, heading, json_line, require_some, run_through
from darkserve.cli.prelabels import CocoFile, Crops
from darkserve.cli.saving import LabelFiles, ResultFile, output_folder
from darkserve.errors import OptionError
from darkserve.formats.darknet import output as darknet_output
from darkserve.formats.loader import open_runner
from darkserve.media.drawing import draw
from darkserve.media.inputs import find_inputs, is_video
from darkserve.media.video.status import SourceStatus
from darkserve.options import DEFAULT_DECODE, DetectOptions, parse_count, parse_decode, parse_rate
from darkserve.results import Detections
from darkserve.runtime.pictures import PictureResult
from darkserve.runtime.pipeline import Pipeline, statuses_of
from darkserve.runtime.sharding.pipeline import ShardedPipeline, shard_count
from darkserve.system.terminal import printable

_detection = partial(typer.Option, rich_help_panel="Detection")
_video = partial(typer.Option, rich_help_panel="Video and streams")
_output = partial(typer.Option, rich_help_panel="Output")


class _Finished(NamedTuple):
    """As little as will do, since the answers of videos that run side by side wait on disk."""

    source: str
    is_image: bool
    found: Detections | None  # where a file will hold them
    text: str
    problems: list[str]


def _plain_text(answer: PictureResult[Detections]) -> str:
    found = answer.result
    count = f"{len(found)} object{'s' * (len(found) != 1)}" + (", and more left out" if found.truncated else "")
    labels = list(map(printable, found.labels))
    if found.track_ids is not None:
        labels = [f"{label} #{track_id}" for label, track_id in zip(labels, found.track_ids.tolist(), strict=True)]
    width = max(map(len, labels), default=0)
    rows = zip(labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    lines = [
        f"  {label:{width}}  {score:4.0%}  ({x1:.0f}, {y1:.0f}) to ({x2:.0f}, {y2:.0f})"
        for label, score, (x1, y1, x2, y2) in rows
    ]
    return "\n".join([f"{heading(answer.picture)}: {count}", *lines])


def _darknet_text(answer: PictureResult[Detections]) -> str:
    return darknet_output.console_text(answer.result, heading(answer.picture), answer.timing_ms["infer"])


@contextmanager
def _live_view(address: str, statuses: dict[int, SourceStatus]) -> Iterator[Callable[[PictureResult], None]]:
    """Gives the function that shows a result."""
    from darkserve.view import LiveView  # the web framework is slow to import

    ids = {index: k for k, index in enumerate(statuses)}
    with LiveView(address, lambda: list(statuses.values())) as view:

        def show(answer: PictureResult) -> None:
            picture, line = answer.picture, partial(json_line, answer)
            view.publish(
                ids.get(picture.input), answer.result, answer.rgb, line, answer.timing_ms, picture.pixel_aspect
            )

        yield show


def detect(
    arguments: InputArguments = None,
    model: Annotated[str | None, typer.Option("--model", "-m", metavar="MODEL", help=flags.MODEL_HELP)] = None,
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
    fps = None if fps is None else parse_rate("--fps", fps)
    where = parse_decode("--decode", decode)
    processes = None if processes is None else parse_count("--processes", processes)
    if (processes or 1) > 1 and sys.platform == "win32":
        raise OptionError("--processes does not work on Windows, except under WSL2")
    if as_json and ext_output:
        raise OptionError("--json and --ext-output both print the results; choose one")
    if overwrite_labels and not save_labels:
        raise OptionError("--overwrite-labels goes with --save-labels")
    describe = json_line if as_json else _darknet_text if ext_output else _plain_text
    inputs = find_inputs(arguments or [], skip_folders=[folder for folder in (save, save_crops) if folder])
    require_some(inputs)
    if (save_labels or out_coco) and all(map(is_video, inputs.files)):
        flag = "--save-labels" if save_labels else "--out-coco"
        raise OptionError(f"{flag} is for image files; for video, use --json or --out")
    if (track or view is not None) and not inputs.has_video:
        raise OptionError(f"{'--track' if track else '--view'} is for videos and streams, and the inputs hold none")

    with ExitStack() as stack:
        shards = stack.enter_context(ExitStack())  # they end last, since the outputs read pixels from them
        outputs = Outputs(overwrite)
        if out or save or save_labels or save_crops or out_coco:
            outputs.protect([*inputs.files, *inputs.lists, *inputs.in_skipped_folder])
            outputs.protect(find_model_paths(model, weights, names, class_map))
        statuses = statuses_of(inputs)
        show = None if view is None else stack.enter_context(_live_view(view, statuses))
        drawings = stack.enter_context(Drawings(save, inputs, outputs)) if save else None
        result_file = stack.enter_context(ResultFile(out, outputs)) if out else None
        label_files = LabelFiles(outputs, overwrite or overwrite_labels) if save_labels else None
        coco_file = stack.enter_context(CocoFile(out_coco, outputs)) if out_coco else None
        crops_folder = output_folder("--save-crops", save_crops) if save_crops else None
        runner = open_runner(
            model,
            weights,
            names,
            device=device,
            precision=flags.chosen_precision(precision, half),
            size=flags.parse_size(size),
            class_map=class_map,
        )
        stack.enter_context(closing(runner))
        runner.require("detect")
        options = runner.defaults.updated(chosen)
        runner.labels.allowed(options.classes)  # an unknown class is refused once, not for each image
        crops = Crops(crops_folder, inputs, runner.labels.names, outputs) if crops_folder else None

        def finish(answer: PictureResult[Detections]) -> _Finished:
            picture, found, problems = answer.picture, answer.result, []
            text = describe(answer)
            if show:
                show(answer)
            rgb = cache(answer.rgb) if crops else answer.rgb
            if crops and found:
                problems += crops.write(picture, rgb(), found)
            if drawings and picture.frame is None:
                problems += drawings.write_image(picture, draw(rgb(), found))
            elif drawings:
                drawings.write_frame(picture, (lambda: rgb().copy()) if show else rgb, found)  # the view's stay undrawn
            is_image = picture.frame is None
            return _Finished(picture.source, is_image, found if is_image or result_file else None, text, problems)

        def write(batch: list[_Finished]) -> list[str]:
            problems = []
            for source, is_image, found, _, earlier in batch:
                problems += earlier
                if found is None:
                    continue
                if result_file:
                    result_file.write(found, source)
                if label_files and is_image:
                    problems += label_files.write(found, source)
                if coco_file and is_image:
                    problems += coco_file.write(found, source, runner.labels.names)
            print("\n".join(finished.text for finished in batch), flush=True)
            return problems

        # Every frame that is drawn or cropped would have to be sent here, which costs more than the processes gain.
        draws = bool(save or save_crops)
        count = processes or (1 if draws else shard_count(runner, inputs, track))
        kind: Any = partial(ShardedPipeline, shards=count, owner=shards) if count > 1 else Pipeline
        pipeline = kind(
            runner,
            options,
            finish,
            fps=fps,
            track=track,
            decode=where,
            draws=draws,
            side_by_side=True,
            statuses=statuses,
        )
        if drawings:
            pipeline.end_video = drawings.end_video
        run_through(pipeline, inputs, write)


def _with_option_flags(signature: inspect.Signature) -> inspect.Signature:
    """A flag for each detection option, in place of `**chosen`."""
    *parameters, _ = signature.parameters.values()
    for name, option in DetectOptions.describe().items():
        flag: Any = Annotated[option.kind.type | None, _detection(help=option.help, show_default=option.default)]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag))
    return signature.replace(parameters=parameters)


vars(detect)["__signature__"] = _with_option_flags(inspect.signature(detect))
