"""A network's trained arrays, as both the .weights file and the packed file list them."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from darkserve.errors import ModelError

# A matrix is a connected layer's kernel; a mix is a shortcut's weights.
Role = Literal["bias", "scale", "mean", "variance", "kernel", "matrix", "mix", "constant"]

Arrays = Mapping[str, np.ndarray]  # by Record.name

_LEAST_GAP = 16  # zeros in a row; a trained array may end in fewer by chance


class Record(NamedTuple):
    """One array of the file."""

    layer: int
    role: Role
    shape: tuple[int, ...]
    flipped: bool = False  # the file holds it with its first axis last
    filter_axis: int = 0  # of a kernel

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.role}"

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)


def refuse_unwritten(path: Path, records: Sequence[Record], arrays: Arrays) -> None:
    """Refuses the zeros that a copier or a download leaves, if it sets the file's length before it writes."""
    layer = _layer_of_zeros(records, arrays)
    if layer is None and records:
        last = records[-1]
        if _ends_in_gap(last, arrays[last.name], only_layer=last.layer == records[0].layer):
            layer = last.layer
    if layer is not None:
        raise ModelError(
            f"{path}: the weights of layer {layer} are zeros, so the file is only partly written. "
            "Wait until its copy or download has ended, or make that again."
        )


def _layer_of_zeros(records: Sequence[Record], arrays: Arrays) -> int | None:
    """The first layer that has a kernel and nothing but zeros. Pruning leaves a layer some of its weights."""
    for layer, group in groupby(records, key=lambda record: record.layer):
        own = {record.role: arrays[record.name].ravel() for record in group}
        has_kernel = "kernel" in own or "matrix" in own
        if has_kernel and not any(values[:_LEAST_GAP].any() or values.any() for values in own.values()):
            return layer
    return None


def _ends_in_gap(record: Record, array: np.ndarray, only_layer: bool) -> bool:
    """Whether the file's last array ends in a run of zeros that is not like the rest of it, as pruning's would be."""
    values = (np.moveaxis(array, 0, -1) if record.flipped else array).ravel()
    if len(values) < _LEAST_GAP or values[-_LEAST_GAP:].any():
        return False
    written = np.trim_zeros(values, "b")
    if not len(written):
        return not only_layer  # a network that is one layer of biases was made so, to give fixed answers
    zero_share = 1 - int(np.count_nonzero(written)) / len(written)
    return zero_share < 0.01 or len(values) - len(written) >= len(values) // len(array) >= _LEAST_GAP
