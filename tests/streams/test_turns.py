"""When a camera may decode and run its next frame."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from darkserve.streams import turns


@pytest.mark.parametrize(("quick_seconds", "decodes_ahead"), [(1000, True), (0, False)])
def test_a_camera_decodes_ahead_only_while_its_frames_are_quick(monkeypatch, quick_seconds, decodes_ahead):
    monkeypatch.setattr(turns, "QUICK_FRAME_SECONDS", quick_seconds)
    slot = turns.FrameSlot()
    slot.acquire()
    slot.release()
    slot.acquire()
    with ThreadPoolExecutor(2) as threads:
        decoding, running = threads.submit(slot.wait_to_decode), threads.submit(slot.wait_until_free)
        wait([decoding], timeout=10 if decodes_ahead else 0.1)
        states = decoding.done(), running.done()
        slot.release()
    assert states == (decodes_ahead, False)
