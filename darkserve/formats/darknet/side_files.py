"""The small files beside a cfg: names, .data, data.yaml, WordTree and class map."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.text import numbered_lines, open_model_file, quoted, read_text
from darkserve.graph.heads import WordTree

TOOLS_NAMES_FILES = ("classes.txt", "_darknet.labels")  # as labelImg and Label Studio, and Roboflow, write them
YAML_SUFFIXES = (".yaml", ".yml")

_DATA_KEYS = {"classes", "train", "valid", "names", "labels", "backup"}


def read_names(path: Path, classes: int) -> list[str]:
    """The labels, however many there are. A blank line is a class only where the count needs it to be."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return yaml_names(read_yaml(path), path)
    lines = [line for _, line in numbered_lines(read_text(path, "names").rstrip())]
    if len(lines) == classes:
        return [line or str(number) for number, line in enumerate(lines)]
    return [line for line in lines if line]


def path_value(value: str) -> str:
    """A path may hold blanks, `#` and `;`, so its comment must follow a blank."""
    return re.split(r"\s[#;]", value, maxsplit=1)[0].strip().strip("\"'")


def read_data(path: Path) -> dict[str, str]:
    """A .data file's keys, in lower case, and values. Of a repeated key, the first counts."""
    values: dict[str, str] = {}
    for _, line in numbered_lines(read_text(path, ".data", errors="replace")):
        key, _, value = line.partition("=")
        if not line.startswith(("#", ";")) and (value := path_value(value)):
            values.setdefault(key.strip().lower(), value)
    return values


def is_data_file(path: Path) -> bool:
    """Whether it holds a .data file's keys, whatever it is called. A cfg has some of them too, but in sections."""
    with suppress(ModelError):
        with open_model_file(path) as file:
            start = file.read(1024)  # weights and packed models are large
        if b"\0" not in start and _DATA_KEYS & read_data(path).keys():
            return not any(line.startswith("[") for _, line in numbered_lines(read_text(path, ".data", "replace")))
    return False


def read_yaml(path: Path) -> dict[str, Any]:
    """An Ultralytics data.yaml, with keys in lower case. Scalars stay text, so a class may be called `no` or `007`."""
    import yaml

    text = read_text(path, "YAML")
    try:
        keys = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise ModelError(f"{path}{place}: this is not valid YAML: {getattr(error, 'problem', error)}") from None
    if not isinstance(keys, dict):
        raise ModelError(f"{path} is no data.yaml: it needs lines such as `val: FOLDER` and `names: [cat, dog]`")
    return {key.lower(): value for key, value in keys.items()}


def yaml_names(keys: dict[str, Any], path: Path) -> list[str]:
    """Empty if it has none."""
    names = keys.get("names") or []
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ModelError(f"{path}: names must be a list, or a name for each class number from 0 up")
    return [name.strip() for name in names]


def parse_tree(text: str, source: str) -> WordTree:
    names: list[str] = []
    parents: list[int] = []
    for number, line in numbered_lines(text):
        if not line:
            continue
        *name, last = line.rsplit(maxsplit=1)
        if not name or not re.fullmatch(r"-1|[0-9]{1,9}", last):
            raise ModelError(
                f"{source}, line {number}: expected a name and its parent's number (-1 for a root), not {quoted(line)}"
            )
        parent = int(last)
        if parent >= len(parents):
            raise ModelError(
                f"{source}, line {number}: node {len(parents)} has the parent {parent}, which is out of order or "
                "makes a cycle. A parent must come before its children; nodes are numbered from 0."
            )
        if parent < 0 and parents and parents[-1] >= 0:
            raise ModelError(f"{source}, line {number}: this root is out of order. All roots must come first.")
        names += name
        parents.append(parent)
    if not parents:
        raise ModelError(f"{source} is empty, but a tree needs one line for each class")
    return WordTree(np.array(parents, np.int32), tuple(names))


def read_tree(path: Path) -> WordTree:
    return parse_tree(read_text(path, "tree"), str(path))


def read_class_map(path: Path, nodes: int) -> np.ndarray:
    """The tree node of each class that is to be reported."""
    chosen = []
    for number, line in numbered_lines(read_text(path, "map")):
        if not line:
            continue
        if not re.fullmatch(r"[0-9]{1,9}", line) or int(line) >= nodes:
            raise ModelError(f"{path}, line {number}: expected a tree node from 0 to {nodes - 1}, not {quoted(line)}")
        chosen.append(int(line))
    if not 0 < len(chosen) <= nodes:
        raise ModelError(f"{path} has {len(chosen)} lines, but a map for this tree has from 1 to {nodes}")
    return np.array(chosen, np.int32)
