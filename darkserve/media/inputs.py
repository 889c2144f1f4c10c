"""From the INPUT arguments to the images, videos and streams that they name."""

import glob
import io
import os
import re
import sys
from codecs import BOM_UTF8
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
from darkserve.media.video import addresses
from darkserve.media.video.addresses import STDIN
from darkserve.media.video.settings import ConnectionSettings
from darkserve.redaction import STREAM_SCHEMES, redact_address

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .3gp .3g2 .mkv .webm .avi .wmv .asf .flv .f4v .ogv .mxf .mpg .mpeg .vob .ts .mts .m2ts "  # noqa: SIM905
    ".qt .lrv .dav .dv .divx .tod .rm .rmvb .nut .ivf .y4m "
    ".avc .m1v .h264 .264 .h265 .265 .hevc .m2v .mjpeg .mjpg".split()
)
_MOST_KINDS = 5
_HEAD_BYTES = 4096
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_FAULTY_ADDRESS = f"an address must start with one of {', '.join(f'{scheme}://' for scheme in STREAM_SCHEMES)}"
# No list holds these control codes, unless it is UTF-16. Y4M's pixels may hold none.
_VIDEO_HEAD = re.compile(rb"YUV4MPEG2|(?!\xff\xfe|\xfe\xff).*[\x01-\x08\x0e-\x19]", re.DOTALL)

_exists = os.path.exists  # unlike Path.exists, it takes a line that is too long to be a name


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def is_video(name: str) -> bool:
    return _suffix(name) in VIDEO_SUFFIXES or name == STDIN


@dataclass
class Inputs:
    """Names are kept as the user gave them, since the results repeat them."""

    files: list[str] = field(default_factory=list)  # images and videos, in order
    streams: list[str] = field(default_factory=list)  # addresses, with their secrets
    lists: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # the arguments that gave nothing, and why
    left_out: list[str] = field(default_factory=list)  # the files of folders and patterns that are no image or video
    in_skipped_folder: list[str] = field(default_factory=list)  # the user's own images and videos there
    stdin_head: bytes = b""  # what has been read of a video on standard input
    connection: ConnectionSettings = field(default_factory=ConnectionSettings)  # for the streams

    @property
    def has_video(self) -> bool:
        return bool(self.streams) or any(map(is_video, self.files))

    def stream_names(self) -> list[str]:
        """The `source` of each stream. No two are alike, and none holds a secret."""
        return addresses.source_names(self.streams)

    def stems(self) -> list[str]:
        """What the outputs of each file, and then of each stream, are named after."""
        of_files = ["stdin" if name == STDIN else Path(name).stem for name in self.files]
        of_streams = [addresses.file_stem(name) for name in self.stream_names()]
        return of_files + of_streams


def find_inputs(
    arguments: Sequence[str], skip_folders: Sequence[Path] = (), connection: ConnectionSettings | None = None
) -> Inputs:
    """With no argument, or `-`, a list or a video is read from standard input. Searches skip `skip_folders`."""
    if not arguments and sys.stdin.isatty():
        raise OptionError("name an image, a folder, a video or a stream, or send a list of images to standard input")
    inputs = Inputs(connection=connection or ConnectionSettings())
    for argument in arguments or [STDIN]:
        found_before = len(inputs.files) + len(inputs.streams)
        left_out_before = len(inputs.left_out)
        try:
            _add_argument(argument, skip_folders, inputs)
            if len(inputs.files) + len(inputs.streams) == found_before:
                others = inputs.left_out[left_out_before:]
                only = f", only {other_files(others)}" if others else ""
                raise OptionError(f"no image or video found{only}")
        except (OptionError, OSError) as error:
            inputs.problems.append(f"{_shown(argument)}: {getattr(error, 'strerror', None) or error}")
    return inputs


def _add_argument(argument: str, skip_folders: Sequence[Path], inputs: Inputs) -> None:
    path = Path(argument)
    if addresses.is_stream(argument):
        inputs.streams.append(argument)
    elif _is_faulty_address(argument):
        raise OptionError(_FAULTY_ADDRESS)
    elif argument == STDIN:
        _add_stdin(inputs)
    elif argument and path.is_dir():
        inputs.files += _in_folder(argument, skip_folders, inputs)
    elif path.is_file() and _suffix(argument) == ".txt":
        inputs.lists.append(argument)
        _add_list(path.read_bytes(), argument, inputs)
    elif argument and path.exists():
        inputs.files.append(argument)
    elif glob.escape(argument) != argument:
        inputs.files += _matching(argument, inputs)
    else:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            path.stat()  # from Python 3.14, exists() hides other causes, such as a missing permission
        raise OptionError("no such file or folder")


def _is_faulty_address(text: str) -> bool:
    return addresses.looks_like_address(text) and not _exists(text)


def _shown(argument: str) -> str:
    if argument == STDIN:
        return "standard input"
    return redact_address(argument) if _is_faulty_address(argument) else argument


def _add_stdin(inputs: Inputs) -> None:
    if inputs.stdin_head:
        raise OptionError("its video can be read only once")
    inputs.lists.append("/dev/stdin")  # which may be a file that no output must replace
    stdin = cast(io.BufferedReader, sys.stdin.buffer)
    head = b""
    while len(head) < _HEAD_BYTES:
        more = stdin.read1(_HEAD_BYTES)  # unlike read, it buffers nothing ahead
        if not more:
            break
        head += more
        if _VIDEO_HEAD.match(head):
            inputs.stdin_head = head
            inputs.files.append(STDIN)
            return
    _add_list(head + stdin.read() if more else head, STDIN, inputs)


def _add_list(data: bytes, list_name: str, inputs: Inputs) -> None:
    """A line that cannot be used is reported by its number, since it may hold a password."""
    if b"\0" in data:
        raise OptionError("a list must be UTF-8 text with one path to a line, and this is binary or UTF-16")
    text = data.removeprefix(BOM_UTF8).decode(sys.getfilesystemencoding(), "surrogateescape")  # as file names are
    folder = Path(list_name).parent
    for number, line in enumerate(text.splitlines(), 1):
        try:
            _add_line(line.strip(), folder, inputs)
        except OptionError as error:
            inputs.problems.append(f"{_shown(list_name)}, line {number}: {error}")


def _add_line(line: str, folder: Path, inputs: Inputs) -> None:
    path = _find_file(line.strip('"'), folder)
    if path:
        inputs.files.append(path)
        return
    if not line.strip('"') or line.startswith("#"):
        return
    entry = addresses.expand_variables(_bare(line))
    if addresses.is_stream(entry) and not entry.isdigit():  # a column of numbers is no list of webcams
        inputs.streams.append(entry)
    elif _is_faulty_address(entry):
        raise OptionError(_FAULTY_ADDRESS)
    else:
        inputs.files.append(_find_file(entry, folder) or _bare(line))  # a variable's value may be a secret


def _bare(line: str) -> str:
    """Without its quotes, and an address without the comment after it."""
    if addresses.looks_like_address(line) or line.startswith("${"):
        line = re.sub(r"\s+#[^@]*$", "", line)
    return line.strip(_QUOTES)


def _find_file(name: str, folder: Path) -> str | None:
    """A relative path starts in the working directory, as in Darknet; failing that, in the list's folder."""
    if not name or addresses.is_stream(name):
        return None
    if _exists(name):
        return name
    return str(folder / name) if _exists(folder / name) else None


def other_files(names: Sequence[str]) -> str:
    """Such as "3 other files (.txt, .xml)"."""
    counts = Counter(Path(name).suffix.lower() or "no ending" for name in names)
    kinds = [suffix for suffix, _ in counts.most_common(_MOST_KINDS)]
    if len(counts) > _MOST_KINDS:
        kinds.append("...")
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
            elif Path(name).suffix or _exists(name):
                inputs.left_out.append(name)
            else:  # as for a folder on a drive that is not mounted
                inputs.problems.append(f"{name}: the link's target is missing")


def _walk(top: str, real_top: Path, problems: list[str]) -> Iterator[tuple[str, Path, list[str]]]:
    """Each folder once, with its real path and its files. One that lies under `top` goes by its own name.

    Hidden files are left out: the `._photo.jpg` that macOS leaves beside a photo is no image.
    """
    seen = set(real_top.parents)  # a link up the tree would bring in the neighbours of `top`

    def report(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}")

    for folder, subfolders, names in os.walk(top, onerror=report, followlinks=True):
        real = Path(folder).resolve()
        given = Path(folder).relative_to(top)
        own = real.relative_to(real_top) if real.is_relative_to(real_top) else given
        if real in seen or (own != given and not any(part.startswith(".") for part in own.parts)):
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield folder, real, sorted(name for name in names if not name.startswith("."))
