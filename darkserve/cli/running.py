"""What `detect` and `classify` share: a pass over the inputs that prints results, problems and progress."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from darkserve.cli.live_output import QueuedStream, queued_output
from darkserve.errors import DarkserveError, OptionError
from darkserve.media.inputs import Inputs, is_video, other_files
from darkserve.results import Detections
from darkserve.streams.pictures import Skipped
from darkserve.streams.pipeline import Pipeline
from darkserve.system.terminal import printable

InputArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="Images, folders, quoted patterns, videos, .txt lists, rtsp://, rtmp:// or http:// streams, "
        "or a webcam's number. With none, a list or a video is read from standard input.",
    ),
]


class Report(NamedTuple):
    """What is left to do for one picture. It is small, since those of videos that run side by side wait on disk."""

    text: str  # to print
    is_live: bool  # it is a camera's frame
    problems: Sequence[str] = ()
    source: str = ""
    is_image: bool = False
    found: Detections | None = None  # where a file will hold them


Save = Callable[[list[Report]], list[str]]  # writes them to files, and returns what it could not do


def require_some(inputs: Inputs) -> None:
    """Fails before a model is loaded, which can take a while."""
    if not inputs.files and not inputs.streams:
        raise OptionError("\n".join(map(printable, inputs.problems)))


def run_through(pipeline: Pipeline, inputs: Inputs, save: Save = lambda _: []) -> int:
    """Saves and prints each `Report` that the pipeline gives. Returns the exit status: 2 after any problem."""
    start = time.monotonic()
    done = 0
    # The pipeline's threads end first, so none of them prints to a stream that has closed.
    with closing(_Printer(_count_pictures(inputs, pipeline.fps))) as printer, closing(pipeline.run(inputs)) as batches:
        printer.problems(inputs.problems)
        for batch in batches:
            reports = [item for item in batch if isinstance(item, Report)]
            if reports:
                unsaved = save(reports)
                printer.results(reports)
                printer.problems([*(problem for report in reports for problem in report.problems), *unsaved])
            printer.problems([item.why for item in batch if isinstance(item, Skipped)])
            printer.advance(len(batch))
            done += len(reports)
    _print_summary(inputs, done, time.monotonic() - start, printer.problem_count)
    return 2 if printer.problem_count else 0


class _Printer:
    """Files wait for the reader of the results. Cameras do not, and have no progress bar."""

    def __init__(self, total: int | None) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # Rich would otherwise send the results to standard error
            disable=total == 1 or not console.is_terminal,
        )
        self._task = self._progress.add_task("", total=total)
        self._stack = ExitStack()
        self._stack.enter_context(self._progress)
        self._queues: list[QueuedStream] = []
        self.problem_count = 0

    def results(self, reports: list[Report]) -> None:
        if reports[0].is_live and not self._queues:
            self._stack.close()
            self._queues = self._stack.enter_context(queued_output())
        with _naming_standard_output():
            print("\n".join(report.text for report in reports), flush=True)
            for queue in self._queues:
                queue.check()

    def problems(self, problems: list[str]) -> None:
        self.problem_count += len(problems)
        for problem in problems:
            print(f"darkserve: {printable(problem)}", file=sys.stderr)

    def advance(self, pictures: int) -> None:
        self._progress.advance(self._task, pictures)

    def close(self) -> None:
        self._stack.close()


@contextmanager
def _naming_standard_output() -> Iterator[None]:
    """Typer would end without a word on a closed pipe."""
    try:
        yield
    except OSError as error:
        with suppress(OSError):  # or Python fails again at exit, on what is still buffered
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        cause = "its reader has gone" if isinstance(error, BrokenPipeError) else error.strerror
        raise DarkserveError(f"The run has stopped, since standard output cannot be written: {cause}") from error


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


def _print_summary(inputs: Inputs, done: int, seconds: float, problems: int) -> None:
    if done > 1:
        skipped = f"; {problems} reported above" if problems else ""
        print(f"{done:,} pictures in {seconds:.1f} s, {done / seconds:,.1f} a second{skipped}", file=sys.stderr)
    if inputs.left_out:
        print(printable(f"Left out {other_files(inputs.left_out)}"), file=sys.stderr)
    if inputs.in_skipped_folder:
        count = len(inputs.in_skipped_folder)
        print(f"Left out {count:,} file{'s' * (count != 1)} in the folder of --save or --save-crops", file=sys.stderr)
