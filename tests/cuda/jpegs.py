"""Seeded JPEGs of every kind, and the GPU's decoder on its own."""

import struct

import numpy as np
from PIL import Image

from darkserve.media.decode import for_device
from tests import networks

SAMPLINGS = {  # each component's blocks across and down an MCU, as in the file
    "grey": (0x11,),
    "grey, marked 2x2": (0x22,),
    "4:4:4": (0x11, 0x11, 0x11),
    "4:2:2": (0x21, 0x11, 0x11),
    "4:4:0": (0x12, 0x11, 0x11),
    "4:2:0": (0x22, 0x11, 0x11),
    "FFmpeg's 4:4:4": (0x12, 0x12, 0x12),
    "FFmpeg's 4:2:2": (0x22, 0x12, 0x12),
}


def photo(width=150, height=101, mode="RGB", orientation=1, grain=12, **settings):
    rng = np.random.default_rng([width, height])
    smooth = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = (np.asarray(smooth) + rng.integers(-grain, grain + 1, (height, width, 3))).clip(0, 255).astype(np.uint8)
    if orientation != 1:
        settings["exif"] = Image.Exif()
        settings["exif"][0x0112] = orientation
    return networks.encoded(Image.fromarray(pixels).convert(mode), "JPEG", **{"quality": 90, **settings})


def segment(marker, fields):
    return bytes([0xFF, marker]) + (len(fields) + 2).to_bytes(2) + fields


def _codes(table):
    codes, code, symbols = {}, 0, iter(table[16:])
    for length, count in enumerate(table[:16], 1):
        codes |= {next(symbols): f"{code + k:0{length}b}" for k in range(count)}
        code = (code + count) << 1
    return codes


def _coded(codes, run, value):
    size = abs(value).bit_length()
    return codes[run << 4 | size] + (f"{value - (value < 0) & (1 << size) - 1:0{size}b}" if size else "")


def _block(rng, dc, ac, difference):
    places = np.flatnonzero(rng.random(63) < rng.choice([0, 0.03, 0.2, 1])).tolist()
    bits, last = [_coded(dc, 0, difference)], -1
    for place in places:
        run, last = place - last - 1, place
        bits.append(ac[0xF0] * (run // 16) + _coded(ac, run % 16, int(rng.integers(-9, 9)) or 9))
    return "".join(bits) + ac[0] * (last < 62)


def mjpeg_frame(width, height, sampling, interval=0):
    """Random blocks with no Huffman tables, in any sampling. Pillow writes only three."""
    rng = np.random.default_rng([width, height, interval])
    codes = [*map(_codes, for_device(photo(8, 8), 64).header.huffman_tables)]
    factors = [divmod(each, 16) for each in sampling] if len(sampling) > 1 else [(1, 1)]
    mcus = -(-width // (8 * factors[0][0])) * -(-height // (8 * factors[0][1]))
    scan = b""
    for number, first in enumerate(range(0, mcus, interval or mcus)):
        bits, levels = "", [0] * 3
        for _ in range(first, min(first + (interval or mcus), mcus)):
            for c, (across, down) in enumerate(factors):
                for level in rng.integers(-150, 150, across * down).tolist():
                    bits += _block(rng, codes[c > 0], codes[2 + (c > 0)], level - levels[c])
                    levels[c] = level
        bits += "1" * (-len(bits) % 8)
        scan += bytes([0xFF, 0xD0 + (number - 1) % 8]) * (number > 0)
        scan += int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    count = len(sampling)
    frame = struct.pack(">BHHB", 8, height, width, count) + bytes(
        x for c in range(count) for x in (c + 1, sampling[c], c)
    )
    return b"".join(
        [
            b"\xff\xd8",
            *(segment(0xDB, bytes([c, *rng.integers(1, 8, 64)])) for c in range(count)),
            segment(0xC0, frame),
            segment(0xDD, interval.to_bytes(2)),
            segment(0xDA, bytes([count, *(1, 0, 2, 17, 3, 17)[: 2 * count], 0, 63, 0])),
            scan,
            b"\xff\xd9",
        ]
    )


def decode_on_device(workspace, files):
    """Each file's upright pixels, from one batch. None for a file that is left to the host."""
    from darkserve.engines.cuda import driver
    from darkserve.engines.cuda.transfer import Transfer, pixel_bytes

    jpegs = {k: jpeg for k, data in enumerate(files) if (jpeg := for_device(data, 10**7 * 2))}
    found = [None] * len(files)
    with workspace.gpu.current(), workspace.slot() as slot:
        transfer = Transfer(workspace, slot, list(jpegs.values()))
        for (k, jpeg), start, place in zip(jpegs.items(), transfer.starts, transfer.places, strict=True):
            stored = np.empty(pixel_bytes(jpeg), np.uint8)
            driver.copy(stored.ctypes.data, start, stored.size, slot.stream)
            found[k] = np.ndarray(jpeg.shape, np.uint8, stored, place.address - start, place.strides)
        slot.stream.synchronize()
        for number in transfer.undecoded():
            found[list(jpegs)[number]] = None
    return found
