"""Where the results of `darkserve detect` go: the files that its flags ask for, and the live view."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from darkserve.cli.running import Report
from darkserve.errors import OptionError
from darkserve.media.inputs import Inputs, is_video
from darkserve.media.video.status import SourceStatus
from darkserve.results import Detections
from darkserve.streams.json_lines import json_line
from darkserve.streams.pictures import PictureResult
from darkserve.streams.sinks.coco_file import CocoFile
from darkserve.streams.sinks.crops import Crops
from darkserve.streams.sinks.drawings import Drawings
from darkserve.streams.sinks.label_files import LabelFiles
from darkserve.streams.sinks.result_file import open_result_file
from darkserve.system import interrupts
from darkserve.system.outputs import Outputs, output_folder

if TYPE_CHECKING:
    from darkserve.api.live_view import LiveView


@dataclass(frozen=True, kw_only=True)
class FileFlags:
    """The flags that write files."""

    save: Path | None
    out: Path | None
    save_labels: bool
    overwrite_labels: bool
    save_crops: Path | None
    out_coco: Path | None
    overwrite: bool

    def __post_init__(self) -> None:
        if self.overwrite_labels and not self.save_labels:
            raise OptionError("--overwrite-labels goes with --save-labels")

    @property
    def folders(self) -> list[Path]:
        """Those that get images, and so need each picture's pixels."""
        return [folder for folder in (self.save, self.save_crops) if folder]

    @property
    def writes_files(self) -> bool:
        return bool(self.folders or self.out or self.save_labels or self.out_coco)

    @property
    def without_children(self) -> list[str]:
        """Those that are given, and whose files have no place for a second model's results."""
        flags = {
            "--out": self.out,
            "--save-labels": self.save_labels,
            "--save-crops": self.save_crops,
            "--out-coco": self.out_coco,
        }
        return [flag for flag, value in flags.items() if value]

    def check_inputs(self, inputs: Inputs) -> None:
        if (self.save_labels or self.out_coco) and all(map(is_video, inputs.files)):
            flag = "--save-labels" if self.save_labels else "--out-coco"
            raise OptionError(f"{flag} is for image files; for video, use --json or --out")


class DetectOutputs:
    """A context manager. Each file is claimed at once, so that a refusal comes before the model loads.

    An interrupted run completes its files with the results so far. A run that fails leaves the old ones.
    """

    def __init__(
        self, flags: FileFlags, inputs: Inputs, outputs: Outputs, describe: Callable[[PictureResult], str]
    ) -> None:
        self._flags = flags
        self._inputs = inputs
        self._outputs = outputs
        self._describe = describe
        self._drawings = Drawings(flags.save, inputs, outputs) if flags.save else None
        self._result_file = open_result_file(flags.out, outputs, inputs) if flags.out else None
        self._coco_file = CocoFile(flags.out_coco, outputs) if flags.out_coco else None
        overwrite_labels = flags.overwrite or flags.overwrite_labels
        self._label_files = LabelFiles(outputs, overwrite_labels) if flags.save_labels else None
        if flags.save_crops:
            output_folder("--save-crops", flags.save_crops)
        self._crops: Crops | None = None
        self._labels: Sequence[str] = ()
        self._view: LiveView | None = None
        self._view_ids: dict[int, int] = {}  # by input
        self._stack = ExitStack()

    def serve_view(self, address: str, statuses: dict[int, SourceStatus]) -> None:
        from darkserve.api.live_view import LiveView  # the web framework is slow to import

        self._view = self._stack.enter_context(LiveView(address, lambda: list(statuses.values())))
        self._view_ids = {index: k for k, index in enumerate(statuses)}

    def set_labels(self, labels: Sequence[str]) -> None:
        """The model's, before the first result."""
        self._labels = labels
        if self._flags.save_crops:
            self._crops = Crops(self._flags.save_crops, self._inputs, labels, self._outputs)

    def take(self, answer: PictureResult[Detections]) -> Report:
        """Does what needs the pixels. It is called from many threads, but in order for the frames of one source."""
        picture = answer.picture
        is_image = picture.frame is None
        text = self._describe(answer)
        if self._view:
            stream = self._view_ids.get(picture.input)
            line = partial(json_line, answer)
            self._view.publish(stream, answer.result, answer.rgb, line, answer.timing_ms, picture.pixel_aspect)
        problems = self._write_pictures(answer)
        found = answer.result if is_image or self._result_file else None
        return Report(text, picture.timestamp is not None, problems, picture.source, is_image, found)

    def end_video(self, index: int) -> None:
        """After the last `take` of a video file."""
        if self._drawings:
            self._drawings.end_video(index)
        if self._view:
            self._view.end_stream(self._view_ids[index])

    def save(self, reports: list[Report]) -> list[str]:
        """Writes the files that list results, in the inputs' order. Returns what it could not do."""
        problems = []
        with interrupts.deferred():  # half an entry would spoil a file
            for report in reports:
                if report.found is None:
                    continue
                if self._result_file:
                    problems += self._result_file.write(report.found, report.source)
                if self._label_files and report.is_image:
                    problems += self._label_files.write(report.found, report.source)
                if self._coco_file and report.is_image:
                    problems += self._coco_file.write(report.found, report.source, self._labels)
        return problems

    def _write_pictures(self, answer: PictureResult[Detections]) -> list[str]:
        picture = answer.picture
        rgb = cache(answer.rgb) if self._crops else answer.rgb
        problems = []
        if self._crops and answer.result:
            problems += self._crops.write(picture, rgb(), answer.result)
        if self._drawings and picture.frame is None:
            problems += self._drawings.write_image(picture, rgb(), answer.result)
        elif self._drawings:
            pixels = (lambda: rgb().copy()) if self._view else rgb  # the view's stay undrawn
            self._drawings.write_frame(picture, pixels, answer.result)
        return problems

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = isinstance(error, Exception)  # which KeyboardInterrupt is not
        with interrupts.deferred(), self._stack:
            for sink in self._result_file, self._coco_file, self._drawings:
                if sink:
                    self._stack.callback(sink.close, failed)
