"""The command as a user runs it, and the files that it reads."""

import io
import json
import logging
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image

from darkserve.cli import main
from tests.networks import scene

COMMAND = [sys.executable, "-m", "darkserve"]


def _call_main(arguments):
    """As a process would end, without the second that starting one takes."""
    out, log, logger = io.StringIO(), io.StringIO(), logging.getLogger("darkserve")
    with ExitStack() as stack, redirect_stdout(out), redirect_stderr(log), pytest.raises(SystemExit) as stop:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(logger.setLevel, logger.level)
        stack.enter_context(mock.patch.object(logging.root, "handlers", []))
        stack.enter_context(mock.patch.object(sys, "argv", ["darkserve", *arguments]))
        main()
    return subprocess.CompletedProcess(arguments, stop.value.code, out.getvalue(), log.getvalue())


def darkserve(*arguments, status=0, **settings):
    """With any of subprocess.run's `settings`, the command gets a process of its own."""
    words = list(map(str, arguments))
    done = (
        subprocess.run(COMMAND + words, capture_output=True, text=True, **settings) if settings else _call_main(words)
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def json_lines(*arguments, **settings):
    return [json.loads(line) for line in darkserve(*arguments, "--json", **settings).stdout.splitlines()]


def refusal(*arguments, **settings):
    """The one message of a command that is given bad input."""
    done = darkserve(*arguments, status=2, **settings)
    assert done.stdout == ""
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("darkserve: ")]
    return message


def disk_of(size):
    """Settings under which writing past `size` bytes of a file fails, as on a full disk."""
    return {"preexec_fn": partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))}


def on_cpu(command, cfg):
    return command, "-m", cfg, "--device", "cpu"


def write_scene(path, cells=None, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene(cells, **settings)).save(path)
    return path


def labels(line):
    return [detection["label"] for detection in line["detections"]]


def write_video(path, frames, rate=25, turn_left=0, **options):
    """Lossless H.264. `turn_left` is the note, in degrees, that a phone leaves for the player."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264rgb", rate, {"qp": "0", "preset": "ultrafast"}, pix_fmt="rgb24")
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if turn_left:
            stream.set_display_rotation(turn_left)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")))
        container.mux(stream.encode(None))
    return path
