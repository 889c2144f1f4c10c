"""The host's side of the JPEG decoder in kernels/jpeg.cu: describing a batch of files to it, and starting it."""

import struct
from functools import lru_cache
from typing import NamedTuple

from darkserve.engines.cuda.arguments import Pointer
from darkserve.engines.cuda.launch import Launch, Module, Node, blocks
from darkserve.engines.engine import Jpeg, JpegComponent, JpegHeader
from darkserve.graph.fused import round_up

THREADS = 256
BLOCK_THREADS = 128
WARM_UP = 32  # chunks of 512 bits. A 4:2:0 photo is nearly always in step after so many.
PASSES = 3
FIXED_SCRATCH = 28 << 10
SCRATCH_PER_BYTE = 2
SCRATCH_PER_BLOCK = 76
MODULE = Module(
    "jpeg",
    (
        ("HALF", False),
        ("THREADS", THREADS),
        ("BLOCK_THREADS", BLOCK_THREADS),
        ("WARM_UP", WARM_UP),
        ("PASSES", PASSES),
        ("FIXED_SCRATCH", FIXED_SCRATCH),
        ("SCRATCH_PER_BYTE", SCRATCH_PER_BYTE),
        ("SCRATCH_PER_BLOCK", SCRATCH_PER_BLOCK),
    ),
)

# `File` in kernels/jpeg_file.cuh: what a header settles, and then the rest.
_HEADER = struct.Struct("10i" + "4i64s" * 3 + "272s" * 4)
FILE = struct.Struct(f"{_HEADER.size}s4i4Q")
_NO_COMPONENT = JpegComponent(0, 0, 0, 0, b"")


class Geometry(NamedTuple):
    """What all files with one header have in common."""

    fields: bytes
    pitch: int  # of the decoded rows, in bytes
    pixel_bytes: int
    scratch_bytes: int  # less that for the scan's bytes


@lru_cache(maxsize=256)
def geometry(header: JpegHeader) -> Geometry:
    luma = header.components[0]
    mcus_across = blocks(header.width, 8 * luma.across)
    mcus_down = blocks(header.height, 8 * luma.down)
    mcus = mcus_across * mcus_down
    components: list[int | bytes] = []
    mcu_blocks = dc_choices = ac_choices = 0
    for each in (*header.components, _NO_COMPONENT, _NO_COMPONENT)[:3]:
        components += each.across, each.down, mcu_blocks, each.ac_table, each.quantization
        for _ in range(each.across * each.down):
            dc_choices |= each.dc_table << mcu_blocks
            ac_choices |= each.ac_table << mcu_blocks
            mcu_blocks += 1
    pitch = 3 * round_up(header.width, 8)
    fields = _HEADER.pack(
        *(header.width, header.height, mcus_across, mcus_down, mcu_blocks, len(header.components)),
        *(min(header.restart_interval or mcus, mcus), dc_choices, ac_choices, pitch),
        *components,
        *header.huffman_tables,
    )
    scratch_bytes = FIXED_SCRATCH + round_up(SCRATCH_PER_BLOCK * mcus * mcu_blocks, 256)
    return Geometry(fields, pitch, round_up(pitch * header.height, 256), scratch_bytes)


def working_bytes(jpeg: Jpeg) -> int:
    """What decoding takes on the device beside the file itself: its pixels, and after them its scratch."""
    sizes = geometry(jpeg.header)
    padded_scan = (jpeg.data.size - jpeg.scan_start + 511) // 256 * 256
    return sizes.pixel_bytes + sizes.scratch_bytes + SCRATCH_PER_BYTE * padded_scan


def describe(jpeg: Jpeg, scan: int, working: int, verdict: int) -> bytes:
    """The file's `File`, given the addresses of its scan, its working memory and its verdict."""
    sizes = geometry(jpeg.header)
    size = jpeg.data.size - jpeg.scan_start
    return FILE.pack(sizes.fields, size, 0, 0, 0, scan, working + sizes.pixel_bytes, working, verdict)


def bucket(files: int) -> int:
    """How many files the CUDA graph for so many takes. The rest are zeros."""
    return files if files <= 2 else 1 << (files - 1).bit_length()


def graph_nodes(files: int, count: int, multiprocessors: int) -> list[Node]:
    """`files` is the address of `count` of `File`. Each block loops over its file, so any size fits the grid."""

    def launch(name: str, width: int, *more: int, threads: int = THREADS) -> Launch:
        return Launch(MODULE, name, (width, count), threads, (Pointer(files), *more))

    def width(per_multiprocessor: int) -> int:
        """Enough for a batch to fill the card, and for one large file among small ones to get a fair part of it."""
        return max(blocks(per_multiprocessor * multiprocessors, count), multiprocessors // 4)

    shares = min(width(4), THREADS)
    launches = [
        launch("jpeg_count_bytes", shares),
        launch("jpeg_unstuff", shares),
        *(launch("jpeg_synchronize", width(5), number) for number in range(PASSES)),
        launch("jpeg_index", width(5)),
        launch("jpeg_blocks", width(8), threads=BLOCK_THREADS),
        launch("jpeg_pixels", width(8)),
    ]
    return [Node(each, (k - 1,) if k else ()) for k, each in enumerate(launches)]
