"""Names for output files that neither collide nor leave their folder."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_LONGEST_STEM = 200  # bytes, which leaves room for dates and numbers in a file system's 255
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|@]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.I)


def safe_stem(text: str) -> str:
    """A name that is valid on Windows too."""
    cut = os.fsencode(text)[:_LONGEST_STEM].decode(errors="ignore")
    return _UNSAFE.sub("_", cut) or "_"


def distinct_names(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """The second `dog.jpg` becomes `dog-2.jpg`, and so does one that is `taken`.

    Case is ignored, as some file systems ignore it.
    """
    used = {name.casefold() for name in taken}
    wanted = {name.casefold() for name in names}  # a real `dog-2.jpg` keeps its name
    numbers: dict[str, itertools.count] = defaultdict(lambda: itertools.count(2))
    result = []
    for name in names:
        stem, _, suffix = name.rpartition(".")
        chosen = name
        while chosen.casefold() in used or (chosen != name and chosen.casefold() in wanted):
            chosen = f"{stem}-{next(numbers[name.casefold()])}.{suffix}"
        used.add(chosen.casefold())
        result.append(chosen)
    return result
