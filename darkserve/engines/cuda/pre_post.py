"""Pre- and post-processing: resizing or plain planes before the network; NMS or plain planes after it."""

from ctypes import sizeof
from typing import Literal, NamedTuple

from darkserve.engines.cuda.arguments import Chroma, Job, Pointer
from darkserve.engines.cuda.heads import detector_argument
from darkserve.engines.cuda.launch import Launch, LaunchContext, blocks
from darkserve.engines.engine import MAX_CANDIDATES
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.graph import Graph
from darkserve.graph.plan import Plan

Purpose = Literal["forward", "detect", "classify"]
SCRATCH_BYTES = MAX_CANDIDATES * (2 * 8 + 16 + 4)  # for each image: `Scratch` in kernels/detect.cu
THREADS, SEARCH_THREADS, SUPPRESS_THREADS = 256, 128, 512


class Header(NamedTuple):
    """What each call puts in the workspace: every image's overflow flag, count of candidates, job and chroma."""

    address: int
    batch: int

    @property
    def counts(self) -> int:
        return self.address + 4 * self.batch

    @property
    def jobs(self) -> int:
        return self.address + 8 * self.batch

    @property
    def chromas(self) -> int:
        return self.jobs + sizeof(Job) * self.batch

    @property
    def size(self) -> int:
        return (8 + sizeof(Job) + sizeof(Chroma)) * self.batch


def pre_post_launches(
    purpose: Purpose | None, graph: Graph, plan: Plan, context: LaunchContext, scratch: int, yuv: bool
) -> tuple[list[Launch], list[Launch]]:
    if purpose is None:
        return [], []
    header, (channels, height, width) = Header(context.overflow, context.batch), plan.input.shape
    jobs, flags, source = Pointer(header.jobs), Pointer(context.overflow), context.map(plan.input)
    if purpose == "forward":
        grid = blocks(plan.input.padded_channels * height * width, THREADS), context.batch
        first = Launch(context.module("movement"), "from_planes", grid, THREADS, (jobs, source, flags))
    else:
        grid = blocks(height * width, THREADS), context.batch
        rules = graph.preprocessing
        module = context.module("resize", CHANNELS=channels, HALF_PIXEL=rules.resize == "half_pixel", YUV=yuv)
        first = Launch(module, "resize", grid, THREADS, (jobs, source, float(rules.padding)))
    last = []
    if purpose != "forward" and context.dtype is DType.FP32:
        for view in plan.outputs if purpose == "detect" else plan.outputs[-1:]:
            grid = blocks(view.shape.height * view.shape.width * view.padded_channels, VECTOR * THREADS), context.batch
            last.append(
                Launch(context.module("movement"), "flag_not_finite", grid, THREADS, (context.map(view), flags))
            )
    if purpose == "detect":
        detector = detector_argument(graph, plan, context)
        module = context.module("detect", HEADS=len(plan.outputs), MAX_CANDIDATES=MAX_CANDIDATES)
        common = detector, jobs, Pointer(header.counts), Pointer(scratch)
        # Enough warps to fill the card, so that few boxes queue for one: a walk down a tree is long.
        warps = min(
            detector.boxes, max(blocks(detector.boxes, 32), 32 * context.device.multiprocessors // context.batch)
        )
        grid = blocks(32 * warps, SEARCH_THREADS), context.batch
        return [first], [
            *last,
            Launch(module, "find_candidates", grid, SEARCH_THREADS, common),
            Launch(module, "suppress", (context.batch,), SUPPRESS_THREADS, (*common, flags)),
        ]
    start = 0
    for view in plan.outputs if purpose == "forward" else plan.outputs[-1:]:
        grid = blocks(view.shape.size, THREADS), context.batch
        last.append(
            Launch(context.module("movement"), "to_planes", grid, THREADS, (jobs, context.map(view), flags, start))
        )
        start += view.shape.size
    return [first], last
