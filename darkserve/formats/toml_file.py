"""A TOML file that a user wrote, and the line on which each of its keys stands."""

import tomllib
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from darkserve.errors import ModelError
from darkserve.formats.text import numbered_lines, read_text


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = [line for _, line in numbered_lines(read_text(path, "TOML"))]
        try:
            self.table = tomllib.loads("\n".join([*self._lines, ""]))
        except (ValueError, RecursionError) as error:
            fault = str(error).replace("at end of document", f"at the end, line {len(self._lines)}")
            raise ModelError(f"{path} is not valid TOML: {fault}. Text and paths go in single quotes.") from None

    @property
    def is_blank(self) -> bool:
        return not any(self._lines)

    def line_of(self, keys: Sequence[str]) -> int:
        """Where that key is first set. tomllib keeps no places, so this finds the shortest start that has the key."""
        return 1 + bisect_left(range(1, len(self._lines)), True, key=lambda line: _has(self._table_to(line), keys))

    def _table_to(self, line: int) -> dict[str, Any]:
        """Of the lines up to the end of the statement that `line` belongs to."""
        for end in range(line, len(self._lines)):
            with suppress(tomllib.TOMLDecodeError):
                return tomllib.loads("\n".join(self._lines[:end]))
        return self.table


def _has(table: Any, keys: Sequence[str]) -> bool:
    for key in keys:
        if not isinstance(table, dict) or key not in table:
            return False
        table = table[key]
    return True
