"""The .weights file: a header, then bare float32 arrays in the order that the cfg implies."""

import hashlib
import logging
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.network import Weights
from darkserve.formats.records import Arrays, Record, refuse_unwritten
from darkserve.formats.text import open_model_file
from darkserve.system.atomic import atomic_write

log = logging.getLogger(__name__)

HEADER = struct.pack("<iiiQ", 0, 2, 5, 0)


def read_weights(path: Path, records: Sequence[Record], explain: Callable[[int], str]) -> Weights:
    """`explain` says why the arrays might take some other number of bytes than the records need."""
    with open_model_file(path) as file, ThreadPoolExecutor(1) as hasher:
        start = file.read(256)
        header_bytes, transposed = _read_header(path, start)
        actual, payload = os.fstat(file.fileno()).st_size, sum(record.bytes for record in records)
        if actual != (needed := header_bytes + payload):
            seeming = _seeming_header(start)
            if actual - payload != seeming:
                cause = explain(
                    actual - (seeming if not any(start[:12]) else header_bytes)
                )  # version 0.0.0 is a port's
                raise ModelError(f"{path} has {actual} bytes, but the cfg needs {needed}. {cause}")
            log.warning(
                "%s: its version number implies a %d-byte header, but its length fits one of %d bytes, as some PyTorch "
                "ports write. It is read that way.",
                *(path, header_bytes, seeming),
            )
            header_bytes = seeming
        file.seek(0)
        digest, arrays = hashlib.sha256(file.read(header_bytes)), {}
        for record in records:
            values = np.fromfile(file, "<f4", record.bytes // 4)
            if values.nbytes != record.bytes:
                raise ModelError(f"{path} changed while it was being read. Try again once it is written.")
            hasher.submit(digest.update, values.data)
            if not np.isfinite(values).all():
                raise ModelError(
                    f"{path}: the {record.role} of layer {record.layer} holds NaN or infinity. Training had diverged, "
                    "or the file is damaged: use an earlier checkpoint."
                )
            if record.flipped or (transposed and record.role == "matrix"):
                values = values.reshape(-1, record.shape[0]).T
            arrays[record.name] = np.ascontiguousarray(values).reshape(record.shape)
    refuse_unwritten(path, records, arrays)
    return Weights(path, arrays, digest.hexdigest())


def _read_header(path: Path, start: bytes) -> tuple[int, bool]:
    """The header's length, and whether the matrices of connected layers are transposed."""
    if start and b"\0" not in start:
        raise ModelError(
            f"{path} does not hold Darknet weights. If it is the cfg, the cfg and the weights are swapped."
        )
    if len(start) < 16:
        raise ModelError(f"{path} has only {len(start)} bytes, too few for a weights file. Download it again.")
    major, minor = struct.unpack_from("<II", start)
    if max(major, minor) > 0xFFFF:
        raise ModelError(f"{path} does not hold Darknet weights: it starts with no Darknet version number")
    wide_count = 10 * major + minor >= 2 and max(major, minor) < 1000
    return 20 if wide_count else 16, max(major, minor) > 1000


def _seeming_header(start: bytes) -> int:
    """The header's length by its fifth word, which is either the top half of the image count or the first weight.

    The length alone would take a file that has lost or gained four bytes for the other form, and shift every weight.
    """
    return 20 if int.from_bytes(start[16:20], "little") <= 0xFFFF else 16


def write_weights(target: Path, records: Sequence[Record], arrays: Arrays) -> None:
    with atomic_write(target) as file:
        file.write(HEADER)
        for record in records:
            values = arrays[record.name].reshape(record.shape[0], -1)
            file.write(np.ascontiguousarray(values.T if record.flipped else values, "<f4").data)
