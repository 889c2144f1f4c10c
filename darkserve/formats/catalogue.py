"""The published weights of the cfgs that ship with darkserve, and their download into the user's cache folder."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from darkserve.errors import ModelError, root_cause
from darkserve.system.paths import cache_folder

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    url: str
    size: int
    checksum: str  # algorithm:digest


_ALEXEYAB = "https://github.com/AlexeyAB/darknet/releases/download"
_HANK_AI = "https://github.com/hank-ai/darknet/releases/download"

CATALOGUE = {
    "yolov3-tiny": Entry(f"{_HANK_AI}/v2.0/yolov3-tiny.weights", 35434956, "md5:3bcd6b390912c18924b46b26a9e7ff53"),
    "yolov3": Entry(f"{_HANK_AI}/v2.0/yolov3.weights", 248007048, "md5:c84e5b99d0e52cd466ae710cadf6d84c"),
    "yolov4-tiny": Entry(
        f"{_ALEXEYAB}/darknet_yolo_v4_pre/yolov4-tiny.weights",
        24251276,
        "sha256:cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
    ),
    "yolov4": Entry(
        f"{_ALEXEYAB}/darknet_yolo_v3_optimal/yolov4.weights",
        257717640,
        "sha256:e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
    ),
    # The publisher gives no checksum for these two. Two unrelated projects record each of these.
    "yolov7-tiny": Entry(
        f"{_ALEXEYAB}/yolov4/yolov7-tiny.weights",
        24967560,
        "sha256:06be302b1564f2e2c3e1db1f5ec02477ac05d0ae82405a8c1b2b8e4111101b66",
    ),
    "yolov7": Entry(
        f"{_ALEXEYAB}/yolov4/yolov7.weights",
        147898248,
        "sha256:4ecf7ca13ec5039ec7b79b0f25b156fda5eaf819d6c2bb6828ba55fe4f928332",
    ),
}


def weights_path(name: str) -> Path:
    """Where an entry's weights are, once pulled."""
    return cache_folder() / "weights" / f"{name}.weights"


def pull(name: str) -> Path:
    """The checked weights of a catalogue entry, downloaded unless they are in the cache already."""
    if name not in CATALOGUE:
        raise ModelError(f"{name!r} is not in the catalogue, which holds {', '.join(CATALOGUE)}")
    entry, path = CATALOGUE[name], weights_path(name)
    if path.exists():
        fault = _fault(entry, path)
        if fault is None:
            return path
        log.warning("%s is not the published file (%s); downloading it again", path, fault)
    try:
        _download(entry, path)
    except OSError as error:  # the errors of requests are among these
        raise ModelError(
            f"cannot download {name}: {root_cause(error)}\nFetch {entry.url} some other way, and save it as {path}"
        ) from error
    return path


def _fault(entry: Entry, path: Path) -> str | None:
    if (size := path.stat().st_size) != entry.size:
        return f"it has {size:,} bytes, not {entry.size:,}"
    with path.open("rb") as file:
        algorithm, _, expected = entry.checksum.partition(":")
        digest = hashlib.file_digest(file, algorithm).hexdigest()
        return None if digest == expected else f"its {algorithm} checksum is {digest}, not {expected}"


def _download(entry: Entry, path: Path) -> None:
    import pooch
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    def fetch_and_check(url: str, temporary: str, _registry: object) -> None:
        columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
        with Path(temporary).open("wb") as file, Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(path.name, total=entry.size)

            class Counted:
                flush = file.flush

                def write(self, chunk: bytes) -> None:
                    if file.tell() + len(chunk) > entry.size:
                        raise OSError(f"the server sent more than the {entry.size:,} bytes expected")
                    progress.advance(task, file.write(chunk))

            pooch.HTTPDownloader(chunk_size=1 << 18, timeout=30)(url, Counted(), None)
        if fault := _fault(entry, Path(temporary)):
            raise OSError(f"the server's file is not the published one: {fault}")

    log.info("Downloading %s", entry.url)
    # Pooch downloads to a temporary file, which it renames on success and deletes on any failure.
    pooch.core.stream_download(entry.url, path, known_hash=None, downloader=fetch_and_check)
