"""What the commands that write files share: `--overwrite`, and the model's files, which no output may replace."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from darkserve.formats.locate import ModelFiles, locate

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that darkserve did not write. Never an input.")
]


def model_paths(files: ModelFiles, *others: Path | None) -> list[Path | None]:
    """A model's files, for `Outputs.protect`. `others` are those of its flags."""
    return [*files.possible_inputs(), *others]


def find_model_paths(model: str | None, weights: Path | None, names: Path | None, *others: Path | None) -> list:
    """`model_paths`, for a command that leaves it to the loader to say which files it found."""
    logging.disable(logging.WARNING)
    try:
        return model_paths(locate(model, weights, names), names, *others)
    finally:
        logging.disable(logging.NOTSET)
