"""Finding the files of a list whose paths start on another machine, or in another folder.

One rule is applied to the whole list: the same leading folders are dropped from every path, and the rest is sought
under one root. So a missing file is reported, and never replaced by a namesake from another folder.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

_Parts = tuple[str, ...]
_NAME_ALONE = -1  # as a count of dropped parts: each path keeps only its last


class Located(NamedTuple):
    paths: list[Path]  # one for each entry
    missing: list[int]  # the places of those that are not there
    where: str  # the rule, in words; empty where it is the obvious one, or found nothing


def locate_all(
    entries: Sequence[str],
    source: Path,
    first: Path | None = None,
    homes: Sequence[Path] = (),
    exists: Callable[[Path], object] = os.path.isfile,
) -> Located:
    """`source` is the file that lists the entries. `first` is the user's --images; `homes` are other likely roots."""
    parts = [_split(entry) for entry in entries]
    is_folder = cache(os.path.isdir)  # saves asking for each file under a wrong root
    best = Located([Path(*path) for path in parts], list(range(len(parts))), "")
    for rules in _rules(parts, source, first, homes, is_folder):
        for root, dropped in rules:
            texts = [os.path.join(root, *path[dropped:]) for path in parts]  # noqa: PTH118 (ten times as fast)
            there = [is_folder(os.path.dirname(text)) and exists(Path(text)) for text in texts]  # noqa: PTH120
            missing = [place for place, found in enumerate(there) if not found]
            if len(missing) < len(best.missing):
                best = Located(list(map(Path, texts)), missing, _describe(parts, source, root, dropped))
            if not best.missing:
                return best
        if len(best.missing) < len(parts):  # the list belongs here, and a looser rule would only find namesakes
            break
    return best


def _split(entry: str) -> _Parts:
    return Path(entry.replace("\\", "/")).parts or (".",)


def _rules(
    parts: list[_Parts], source: Path, first: Path | None, homes: Sequence[Path], is_folder: Callable[[Path], bool]
) -> Iterator[list[tuple[Path, int]]]:
    """Groups of equally likely rules, the likeliest first. A rule is a root, and a count of leading parts to drop."""
    shared = len(os.path.commonprefix([path[:-1] for path in parts]))  # noqa: RUF071
    flat = all(len(path) == shared + 1 for path in parts)
    keep_a_folder = range(shared + (not flat))
    distinct = len({path[-1] for path in parts}) == len(set(parts))

    def by_name_alone(roots: list[Path], others: Sequence[Path] = ()) -> list[tuple[Path, int]]:
        # Where the folder that the list names is there, its files are missing, not moved.
        named = [(root, root.joinpath(*parts[0][k:-1])) for root in (*roots, *others) for k in keep_a_folder]
        moved = not any(is_folder(path) for root, path in named if path != root and (others or root in path.parents))
        return [(root, _NAME_ALONE) for root in roots if distinct and moved]

    if first:
        relative = not any(Path(path[0]).is_absolute() for path in parts)
        yield from ([(first, dropped)] for dropped in keep_a_folder if dropped or relative)
        yield by_name_alone([first])
    folder = Path(os.path.abspath(source)).parent  # noqa: PTH100 (the folders above a link are the user's)
    own = list(dict.fromkeys([folder, *(home.absolute() for home in homes)]))
    yield [(root, 0) for root in dict.fromkeys([*own, folder.parent, Path.cwd()])]
    for roots in (own, list(dict.fromkeys([*folder.parents[:-1], Path.cwd()]))):
        for dropped in keep_a_folder:
            yield [(root, dropped) for root in roots]
    yield by_name_alone(own, [folder.parent, Path.cwd()])


def _describe(parts: list[_Parts], source: Path, root: Path, dropped: int) -> str:
    if dropped == _NAME_ALONE and any(len(path) > 1 for path in parts):
        return f"in {root}, by their names alone"
    if dropped > 0:
        return f"under {root}, in place of {Path(*parts[0][:dropped])}"
    obvious = root == source.absolute().parent or all(Path(path[0]).is_absolute() for path in parts)
    return "" if obvious else f"under {root}"
