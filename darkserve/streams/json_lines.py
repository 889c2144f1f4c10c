"""A result as a line of `--json` and of /events."""

import json
from typing import Any

import orjson

from darkserve.streams.pictures import PictureResult


def json_line(answer: PictureResult, camera: str | None = None) -> str:
    """The HTTP reply, and where the picture came from."""
    picture = answer.picture
    place: dict[str, Any] = {"camera": camera} if camera else {}
    if picture.frame is not None:
        place["frame"] = picture.frame
        place["time"] = round(picture.seconds, 6)
    if picture.timestamp is not None:
        place["timestamp"] = round(picture.timestamp, 6)
    # orjson is many times as fast as json, but it cannot write ASCII alone, or a file name that is not UTF-8.
    reply = orjson.dumps({**place, **answer.result.to_dict(), "timing_ms": answer.timing_ms}).decode()
    if not reply.isascii():
        reply = json.dumps(orjson.loads(reply), separators=(",", ":"))
    return f'{{"source":{json.dumps(picture.source)},{reply[1:]}'
