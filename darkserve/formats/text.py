"""Reading a model's text files, and recognising what gets saved in their place."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from darkserve.errors import ModelError

MAX_TEXT_BYTES = 4 << 20

_IMPOSTORS = {
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": (
        "is a web page (HTML), not the file that the page shows. Download it again from the raw or direct link"
    ),
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    rb"PK\x03\x04": "is a zip archive or a PyTorch checkpoint. Unpack it, or export it as ONNX",
    rb"\xff\xfe|\xfe\xff": "is saved as UTF-16. Save it as UTF-8",
}


@contextmanager
def open_model_file(path: Path) -> Iterator[BinaryIO]:
    """The file, at its start, unless it is missing or plainly something else."""
    try:
        if not path.is_file():
            raise ModelError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        with path.open("rb") as file:
            start = file.read(1024)
            for pattern, complaint in _IMPOSTORS.items():
                if re.match(pattern, start):
                    raise ModelError(f"{path} {complaint}.")
            file.seek(0)
            yield file
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error


def read_text(path: Path, kind: str, errors: str = "strict") -> str:
    with open_model_file(path) as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if b"\0" in data:
        cure = " If it holds the weights, the cfg and the weights are swapped." if kind == "cfg" else ""
        raise ModelError(f"{path} is binary, but a {kind} file is UTF-8 text.{cure}")
    if len(data) > MAX_TEXT_BYTES:
        raise ModelError(f"{path} is too large for a {kind} file: the limit is {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line, stripped, with the number that an editor shows."""
    # Joining files leaves byte-order marks in the middle.
    return enumerate((line.strip() for line in re.split(r"\r*\n|\r", text.replace("\ufeff", ""))), 1)


def quoted(text: str) -> str:
    """A user's text, safe and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word.lower()[:60], list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def find_mentioned(mention: str, within: Path) -> Path | None:
    """The file that a cfg or .data file names, often by a path on the machine that trained the model."""
    folder, path = within.absolute().parent, Path(mention.replace("\\", "/"))
    for candidate in (folder / path, folder / ".." / path, path, folder / PureWindowsPath(mention).name):
        try:
            if candidate.is_file():
                return candidate
        except OSError:  # such as another user's home folder
            continue
    return None
