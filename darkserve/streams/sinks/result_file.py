"""Darknet's result.json, for `--out`."""

import logging
from contextlib import closing
from pathlib import Path

from darkserve.formats.darknet.output import is_result_json, result_entry
from darkserve.media.inputs import Inputs
from darkserve.results import Detections
from darkserve.streams.sinks.files import LiveFile, LivePipe, PendingFile, is_piped
from darkserve.system.atomic import is_pipe_or_device
from darkserve.system.outputs import Output, Outputs, failure_text

log = logging.getLogger(__name__)

_ENDING = b"\n]\n"


class ResultFile:
    """For inputs that can be run again."""

    def __init__(self, output: Output) -> None:
        self._pending = PendingFile(output)
        self._count = 0

    def write(self, found: Detections, source: str) -> list[str]:
        self._count += 1
        self._pending.write(_entry(found, source, self._count))
        return []

    def close(self, failed: bool) -> None:
        """After a failed run, the old file stays."""
        with closing(self._pending):
            if self._count and not failed:
                self._pending.write(_ENDING)
                self._pending.commit()


class LiveResultFile:
    """For cameras and pipes. A file is valid JSON after each result, and an earlier run's is kept beside it."""

    def __init__(self, file: LiveFile | LivePipe) -> None:
        self._file = file
        self._count = 0
        self._lost = 0
        self._is_failing = False

    def write(self, found: Detections, source: str) -> list[str]:
        """Returns why it could not, the first time in a row. A full disk does not stop the detection."""
        try:
            self._file.write(_entry(found, source, self._count + 1))
        except OSError as error:
            was_failing = self._is_failing
            self._is_failing = True
            self._lost += 1
            text = f"{failure_text(self._file.path, error)}. Results are left out of it until it can be written"
            return [] if was_failing else [text]
        self._count += 1
        self._is_failing = False
        return []

    def close(self, failed: bool) -> None:
        """What it holds stays, however the run ends."""
        if self._lost:
            log.error("%s lacks %d results, which could not be written", self._file.path, self._lost)
        self._file.close()


def open_result_file(path: Path, outputs: Outputs, inputs: Inputs) -> ResultFile | LiveResultFile:
    output = outputs.claim("--out", path, is_result_json)
    if is_pipe_or_device(path):
        return LiveResultFile(LivePipe(path, _ENDING)) if inputs.streams else ResultFile(output)
    if inputs.streams or any(map(is_piped, inputs.files)):
        return LiveResultFile(LiveFile(path, _ENDING, keep_name=True))
    return ResultFile(output)


def _entry(found: Detections, source: str, frame_id: int) -> bytes:
    separator = "[\n" if frame_id == 1 else ",\n"
    return (separator + result_entry(found, source, frame_id)).encode()
