"""From the INPUT arguments to the images, videos and streams that they name."""

import glob
import io
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import cast

from darkserve.errors import OptionError
from darkserve.media.image import SUFFIXES as IMAGE_SUFFIXES
from darkserve.media.signature import is_drawing
from darkserve.media.video.addresses import SCHEMES, STDIN, camera_name, is_stream, without_password

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .3gp .3g2 .mkv .webm .avi .wmv .asf .flv .f4v .ogv .mxf .mpg .mpeg .vob .ts .mts .m2ts "  # noqa: SIM905
    ".qt .lrv .dav .dv .divx .tod .rm .rmvb .nut .ivf .y4m "
    ".avc .m1v .h264 .264 .h265 .265 .hevc .m2v .mjpeg .mjpg".split()
)
_MOST_KINDS = 5
_HEAD_BYTES = 4096
# No list holds these control codes, unless it is UTF-16. Y4M's pixels may hold none.
_VIDEO_HEAD = re.compile(rb"YUV4MPEG2|(?!\xff\xfe|\xfe\xff).*[\x01-\x08\x0e-\x19]", re.DOTALL)


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def is_video(name: str) -> bool:
    return _suffix(name) in VIDEO_SUFFIXES or name == STDIN


@dataclass
class Inputs:
    """Names are kept as the user gave them, since the results repeat them."""

    files: list[str] = field(default_factory=list)  # images and videos, in order
    streams: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # the arguments that gave nothing, and why
    left_out: list[str] = field(default_factory=list)  # the files of folders and patterns that are no image or video
    in_skipped_folder: list[str] = field(default_factory=list)  # the user's own images and videos there
    stdin_head: bytes = b""  # what has been read of a video on standard input

    @property
    def has_video(self) -> bool:
        return bool(self.streams) or any(map(is_video, self.files))

    def stems(self) -> list[str]:
        """What the outputs of each file, and then of each stream, are named after."""
        return [
            *("stdin" if name == STDIN else Path(name).stem for name in self.files),
            *map(camera_name, self.streams),
        ]


def find_inputs(arguments: Sequence[str], skip_folders: Sequence[Path] = ()) -> Inputs:
    """With no argument, or `-`, a list or a video is read from standard input. Searches skip `skip_folders`."""
    if not arguments and sys.stdin.isatty():
        raise OptionError("name an image, a folder, a video or a stream, or send a list of images to standard input")
    inputs = Inputs()
    for argument in arguments or [STDIN]:
        path, known, others_known = Path(argument), len(inputs.files), len(inputs.left_out)
        if is_stream(argument):
            inputs.streams.append(argument)
            continue
        try:
            if "://" in argument:
                raise OptionError(f"of addresses, only these are read: {', '.join(SCHEMES)}")
            elif argument == STDIN:
                inputs.lists.append("/dev/stdin")  # which may be a file that no output must replace
                inputs.files += _from_stdin(inputs)
            elif argument and path.is_dir():
                inputs.files += _in_folder(argument, skip_folders, inputs)
            elif path.is_file() and _suffix(argument) == ".txt":
                inputs.lists.append(argument)
                inputs.files += _listed(path.read_bytes(), path.parent)
            elif argument and path.exists():
                inputs.files.append(argument)
            elif glob.escape(argument) != argument:
                inputs.files += _matching(argument, inputs)
            else:
                with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                    path.stat()  # from Python 3.14, exists() hides other causes, such as a missing permission
                raise OptionError("no such file or folder")
            if len(inputs.files) == known:
                others = inputs.left_out[others_known:]
                raise OptionError("no image or video found" + f", only {other_files(others)}" * bool(others))
        except (OptionError, OSError) as error:
            name = "standard input" if argument == STDIN else without_password(argument)
            inputs.problems.append(f"{name}: {getattr(error, 'strerror', None) or error}")
    return inputs


def _from_stdin(inputs: Inputs) -> list[str]:
    if inputs.stdin_head:
        raise OptionError("its video can be read only once")
    head, stdin = b"", cast(io.BufferedReader, sys.stdin.buffer)
    while len(head) < _HEAD_BYTES and (more := stdin.read1(_HEAD_BYTES)):  # unlike read, it buffers nothing ahead
        head += more
        if _VIDEO_HEAD.match(head):
            inputs.stdin_head = head
            return [STDIN]
    return _listed(head + stdin.read() if more else head, Path())


def other_files(names: Sequence[str]) -> str:
    """Such as "3 other files (.txt, .xml)"."""
    counts = Counter(Path(name).suffix.lower() or "no ending" for name in names)
    kinds = [suffix for suffix, _ in counts.most_common(_MOST_KINDS)] + ["..."] * (len(counts) > _MOST_KINDS)
    return f"{len(names):,} other file{'s' * (len(names) != 1)} ({', '.join(kinds)})"


def _is_readable(name: str) -> bool:
    return _suffix(name) in IMAGE_SUFFIXES or is_video(name)


def _matching(pattern: str, inputs: Inputs) -> list[str]:
    """A file that the pattern reaches twice, through a linked folder, is taken once."""
    real_folder = cache(os.path.realpath)
    places: dict[tuple[str, str], str] = {}
    for name in sorted(glob.glob(os.path.expanduser(pattern), recursive=True)):  # noqa: PTH111, PTH207
        folder, last = os.path.split(name)
        places.setdefault((real_folder(folder), last), name)
    inputs.left_out += [name for name in places.values() if not _is_readable(name) and Path(name).is_file()]
    return list(filter(_is_readable, places.values()))


def _in_folder(top: str, skip_folders: Sequence[Path], inputs: Inputs) -> Iterator[str]:
    real_top = Path(top).resolve()
    skipped = [folder for folder in map(Path.resolve, skip_folders) if not real_top.is_relative_to(folder)]
    for folder, real_folder, names in _walk(top, real_top, inputs.problems):
        in_skipped = any(map(real_folder.is_relative_to, skipped))
        prefix = folder.rstrip(os.sep) + os.sep
        for name in (prefix + name for name in names):
            if _is_readable(name):
                if not in_skipped:
                    yield name
                elif Path(name).is_file() and not is_drawing(Path(name)):
                    inputs.in_skipped_folder.append(name)
            elif Path(name).suffix or os.path.exists(name):  # noqa: PTH110
                inputs.left_out.append(name)
            else:  # as for a folder on a drive that is not mounted
                inputs.problems.append(f"{name}: the link's target is missing")


def _walk(top: str, real_top: Path, problems: list[str]) -> Iterator[tuple[str, Path, list[str]]]:
    """Each folder once, with its real path and its files. One that lies under `top` goes by its own name.

    Hidden files are left out: the `._photo.jpg` that macOS leaves beside a photo is no image.
    """
    seen = set(real_top.parents)  # a link up the tree would bring in the neighbours of `top`
    report = lambda error: problems.append(f"{error.filename}: {error.strerror}")  # noqa: E731
    for folder, subfolders, names in os.walk(top, onerror=report, followlinks=True):
        real, given = Path(folder).resolve(), Path(folder).relative_to(top)
        own = real.relative_to(real_top) if real.is_relative_to(real_top) else given
        if real in seen or (own != given and not any(part.startswith(".") for part in own.parts)):
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield folder, real, sorted(name for name in names if not name.startswith("."))


def _listed(data: bytes, folder: Path) -> list[str]:
    """A relative path starts in the working directory, as in Darknet; failing that, in the list's folder."""
    if b"\0" in data:
        raise OptionError("a list must be UTF-8 text with one path to a line, and this is binary or UTF-16")
    names = (line.strip().strip('"') for line in data.decode("utf-8-sig", "surrogateescape").splitlines())
    exists = os.path.exists  # unlike Path.exists, it takes a line that is too long to be a name
    return [name if exists(name) or not exists(folder / name) else str(folder / name) for name in names if name]
