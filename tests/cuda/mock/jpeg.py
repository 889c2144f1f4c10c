"""The JPEG decoder's kernels. The last puts a file together again from what the host described, for libjpeg-turbo."""

import re
import struct
from ctypes import c_int

import numpy as np
import simplejpeg

from darkserve.engines.cuda.arguments import Pointer
from darkserve.engines.cuda.jpeg import FILE
from tests.cuda.mock.kernels import kernel


@kernel(Pointer, names=["jpeg_count_bytes", "jpeg_unstuff", "jpeg_index", "jpeg_blocks"])
def _early(k, files):
    k.card.bytes(files, k.images * FILE.size)


@kernel(Pointer, c_int)
def jpeg_synchronize(k, _files, number):
    k.card.require(number < k.constants["PASSES"], "a tile has no room for this pass")


def _segment(marker, fields):
    return bytes([0xFF, marker]) + (len(fields) + 2).to_bytes(2) + fields


def _header(fields):
    width, height, _, _, _, count, interval, dc_choices, _, _ = struct.unpack_from("10i", fields)
    parts, frame, scan = [b"\xff\xd8"], struct.pack(">BHHB", 8, height, width, count), bytes([count])
    for number in range(count):
        across, down, first_block, ac, steps = struct.unpack_from("4i64s", fields, 40 + 80 * number)
        parts.append(_segment(0xDB, bytes([number]) + steps))
        frame += bytes([number + 1, across << 4 | down, number])
        scan += bytes([number + 1, (dc_choices >> first_block & 1) << 4 | ac])
    for name, table in zip((0, 1, 16, 17), struct.unpack_from("272s" * 4, fields, 280), strict=True):
        parts.append(_segment(0xC4, bytes([name]) + table[: 16 + sum(table[:16])]))
    parts += _segment(0xC0, frame), _segment(0xDD, (interval * (interval < 1 << 16)).to_bytes(2))
    return b"".join([*parts, _segment(0xDA, scan + b"\x00\x3f\x00")])


@kernel(Pointer)
def jpeg_pixels(k, files):
    for fields, size, *filled, scan, scratch, target, verdict in FILE.iter_unpack(
        k.card.bytes(files, k.images * FILE.size)
    ):
        if not size:
            continue
        width, height, across, down, mcu_blocks, *_, pitch = struct.unpack_from("10i", fields)
        k.card.require(not any(filled) and scan % 16 == scratch % 16 == target % 8 == 0, "a file is ill described")
        needed = k.constants["SCRATCH_PER_BYTE"] * size + k.constants["SCRATCH_PER_BLOCK"] * across * down * mcu_blocks
        k.card.bytes(scratch, k.constants["FIXED_SCRATCH"] + needed)[:] = 0xA5
        data = _header(fields) + k.card.bytes(scan, size).tobytes()
        if struct.pack(">HH", height, width) in re.findall(rb"(?s)\xff\xc0...(....)", data)[1:]:
            continue
        try:
            pixels = simplejpeg.decode_jpeg(data)
        except ValueError:
            continue
        k.array(target, np.uint8, height, pitch)[:, : 3 * width] = pixels.reshape(height, -1)
        k.array(verdict, np.int32, 1)[0] = 1
