"""The labels that a .data file names."""

import os
from pathlib import Path
from typing import NamedTuple

from darkserve.errors import ModelError
from darkserve.formats.darknet.side_files import read_data, read_names
from darkserve.formats.locate import AnyPath, as_path
from darkserve.formats.text import find_mentioned, quoted


class METADATA(NamedTuple):
    classes: int
    names: list[bytes]

    @property
    def labels(self) -> list[bytes] | list[str]:
        """The names as `detect` and `classify` give them."""
        return self.names


class TextMetadata(METADATA):
    """That of `performDetect`, after which darknet.py gives labels as text."""

    @property
    def labels(self) -> list[str]:
        return [name.decode() for name in self.names]


def load_meta(filename: AnyPath) -> METADATA:
    path = as_path(filename)
    keys = read_data(path)
    mention = keys.get("names") or keys.get("labels")
    if not mention:
        raise ModelError(f"{path} has no line `names = FILE`, so it is not a Darknet .data file")
    # Darknet looks in the working directory, so a file there comes first.
    found = Path(mention) if os.path.isfile(mention) else find_mentioned(mention, path)  # noqa: PTH113 (never raises)
    if not found:
        raise ModelError(f"{path}: its names file {quoted(mention)} is not found")
    written = keys.get("classes", "0")
    if not (written.isdecimal() and len(written) < 10):
        raise ModelError(f"{path}: classes must be a whole number, not {quoted(written)}")
    names = read_names(found, int(written))
    classes = int(written) or len(names)
    if len(names) < classes:
        raise ModelError(f"{path} has classes={classes}, but {found} has {len(names)} names")
    return METADATA(classes, [name.encode() for name in names[:classes]])
