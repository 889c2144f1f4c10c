"""Tells a camera that lags because of its decoder from one that waits for the model."""

WINDOW_SECONDS = 4.0  # longer than the catching up after a start


class DecoderLag:
    def __init__(self) -> None:
        self._begin(None)

    def _begin(self, now: float | None) -> None:
        self._since = now
        self._frames = 0
        self._late_frames = 0
        self._decode_seconds = 0.0

    def note_frame(self, now: float, decode_seconds: float, is_late: bool) -> bool:
        """True at the end of a window in which most frames were late, and most of the time went on decoding."""
        if self._since is None:
            self._begin(now)
            return False
        self._frames += 1
        self._late_frames += is_late
        self._decode_seconds += decode_seconds
        if now < self._since + WINDOW_SECONDS:
            return False
        lags = self._late_frames > self._frames / 2 and self._decode_seconds > (now - self._since) / 2
        self._begin(now)
        return lags
