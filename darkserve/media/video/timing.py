"""Where frames get their times. Those of one source always rise, whatever its own clock does."""

import math

from darkserve.media.video.ffmpeg import av

_LEAST_STEP_SECONDS = 0.001
_MOST_DRIFT_SECONDS = 1.0  # between a camera's clock and ours
_USUAL_RATE = 25


def stamp_of(frame: av.VideoFrame, tick: float) -> float | None:
    """In seconds. Where a file gives frames no times of their own, FFmpeg takes those of its packets."""
    stamp = frame.best_effort_timestamp
    return stamp * tick if tick and stamp is not None else None


def frame_interval(stream: av.VideoStream) -> float:
    """The usual seconds between two of its frames."""
    return 1 / float(stream.guessed_rate or _USUAL_RATE)


class FileClock:
    """Seconds from a file's first frame. Where its stamps go back or are missing, time goes on at the same pace."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._seconds = -self._interval
        self._offset: float | None = None  # from a stamp to its time
        self._offset_before: float | None = None  # for one frame after a jump, which may be a lone wrong stamp

    def time_of(self, stamp: float | None) -> float:
        offsets = [offset for offset in (self._offset_before, self._offset) if offset is not None]
        self._offset_before = None
        if stamp is None:
            self._seconds += self._interval
            return self._seconds
        for offset in offsets:
            if stamp + offset > self._seconds + 1e-6:  # results give times to the microsecond
                self._offset = offset
                self._seconds = stamp + offset
                return self._seconds
        self._seconds += self._interval
        self._offset_before = self._offset
        self._offset = self._seconds - stamp
        return self._seconds


class CameraClock:
    """Seconds from `start`. Frames arrive in bursts, so it follows the camera's clock while that stays near ours."""

    def __init__(self, start: float) -> None:
        self._start = start
        self._seconds = -math.inf
        self._last_stamp: float | None = None

    def forget_stamp(self) -> None:
        """A new connection counts from another origin."""
        self._last_stamp = None

    def time_of(self, stamp: float | None, arrived: float) -> float:
        seconds = ours = arrived - self._start
        if stamp is not None and self._last_stamp is not None and stamp > self._last_stamp:
            theirs = self._seconds + stamp - self._last_stamp
            if theirs >= ours - _MOST_DRIFT_SECONDS:
                seconds = min(theirs, ours + _MOST_DRIFT_SECONDS)
        self._last_stamp = stamp
        self._seconds = max(seconds, self._seconds + _LEAST_STEP_SECONDS)
        return self._seconds


class RateLimit:
    """Passes the first frame in each 1/fps of a second."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._last_slot = -1

    def allows(self, seconds: float) -> bool:
        if self._fps is None:
            return True
        slot = math.floor((seconds + 0.001) * self._fps)  # files round times to milliseconds
        is_new = slot != self._last_slot
        self._last_slot = slot
        return is_new
