"""When large blocks go back to the system at once, and when they are used again."""

import platform
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.camera_rig import write_clip

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")

KEPT_AFTER_FREEING = """
import sys
import psutil
from darkserve.media.video.files import read_frames
from darkserve.system.heap import free_large_blocks_at_once

free_large_blocks_at_once()
for name in sys.argv[1:]:
    next(read_frames(name))
process = psutil.Process()
block = b"1" * 20_000_000
before = process.memory_info().rss
del block
print(before - process.memory_info().rss < 10_000_000)
"""


@pytest.mark.parametrize("has_frames_on_the_host", [False, True])
def test_large_blocks_are_kept_only_once_frames_come_to_the_host(tmp_path, has_frames_on_the_host):
    clips = [write_clip(tmp_path / "a.mp4", [np.zeros((64, 64, 3), np.uint8)] * 3)] * has_frames_on_the_host
    kept = subprocess.check_output([sys.executable, "-c", KEPT_AFTER_FREEING, *clips], text=True)
    assert kept.strip() == str(has_frames_on_the_host)
