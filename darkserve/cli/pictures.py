"""What `detect` and `classify` share: a pass over the inputs with progress, skipped files and an exit status."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Annotated, TypeVar

import orjson
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from darkserve.errors import OptionError
from darkserve.media.inputs import Inputs, is_video, other_files
from darkserve.runtime.pictures import Picture, PictureResult, Skipped
from darkserve.runtime.pipeline import Pipeline
from darkserve.system.terminal import printable

T = TypeVar("T")

InputArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="Images, folders, quoted patterns, videos, .txt lists of paths, rtsp://, rtmp:// or http:// streams, "
        "or a webcam's number. With none, a list or a video is read from standard input.",
    ),
]


def json_line(answer: PictureResult) -> str:
    """The HTTP reply, and where the picture came from."""
    picture = answer.picture
    place = {} if picture.frame is None else {"frame": picture.frame, "time": round(picture.seconds, 6)}
    if picture.timestamp is not None:
        place["timestamp"] = round(picture.timestamp, 6)
    # orjson is many times as fast as json, but it cannot write ASCII alone, or a file name that is not UTF-8.
    reply = orjson.dumps({**place, **answer.result.to_dict(), "timing_ms": answer.timing_ms}).decode()
    if not reply.isascii():
        reply = json.dumps(orjson.loads(reply), separators=(",", ":"))
    return f'{{"source":{json.dumps(picture.source)},{reply[1:]}'


def heading(picture: Picture) -> str:
    place = "" if picture.frame is None else f", frame {picture.frame} at {picture.seconds:.2f} s"
    return printable(picture.source) + place


def require_some(inputs: Inputs) -> None:
    """Fails before a model is loaded, which can take a while."""
    if not inputs.files and not inputs.streams:
        raise OptionError("\n".join(map(printable, inputs.problems)))


def _count_pictures(inputs: Inputs, fps: float | None) -> int | None:
    videos = [name for name in inputs.files if is_video(name)]
    if inputs.streams or len(videos) > 20 or (videos and fps):
        return None
    if not videos:
        return len(inputs.files)
    try:
        from darkserve.media.video.files import count_frames
    except OptionError:  # each video is reported when its turn comes
        return None
    counts = [count_frames(name) for name in videos]
    return None if None in counts else len(inputs.files) - len(videos) + sum(filter(None, counts))


def run_through(pipeline: Pipeline, inputs: Inputs, write: Callable[[list[T]], list[str]]) -> None:
    """Gives each batch of answers to `write`, which returns what it could not do. Any trouble means status 2."""
    console, total, start = Console(stderr=True), _count_pictures(inputs, pipeline.fps), time.monotonic()
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Rich would otherwise send the results to standard error
        disable=total == 1 or not console.is_terminal,
    )
    done = troubles = 0

    def report(problems: list[str]) -> None:
        nonlocal troubles
        for problem in problems:
            troubles += 1
            print(f"darkserve: {printable(problem)}", file=sys.stderr)

    report(inputs.problems)
    with progress, closing(pipeline.run(inputs)) as batches:  # its threads end before the outputs close
        task = progress.add_task("", total=total)
        for batch in batches:
            if answers := [item for item in batch if not isinstance(item, Skipped)]:
                report(write(answers))
            report([item.why for item in batch if isinstance(item, Skipped)])
            done += len(answers)
            progress.advance(task, len(batch))
    if done > 1:
        seconds, skipped = time.monotonic() - start, f"; {troubles} reported above" if troubles else ""
        print(f"{done:,} pictures in {seconds:.1f} s, {done / seconds:,.1f} a second{skipped}", file=sys.stderr)
    if inputs.left_out:
        print(printable(f"Left out {other_files(inputs.left_out)}"), file=sys.stderr)
    if count := len(inputs.in_skipped_folder):
        print(f"Left out {count:,} file{'s' * (count != 1)} in the folder of --save or --save-crops", file=sys.stderr)
    if troubles:
        raise typer.Exit(2)
