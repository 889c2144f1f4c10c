"""Pre- and post-processing: resizing or plain planes before the network; NMS or plain planes after it."""

from collections.abc import Sequence
from ctypes import sizeof
from typing import Literal, NamedTuple

from darkserve.engines.cuda.arguments import Chroma, Job, Pointer
from darkserve.engines.cuda.heads import detector_argument, head_constants
from darkserve.engines.cuda.launch import Launch, LaunchContext, blocks
from darkserve.engines.engine import MAX_CANDIDATES
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.graph import Graph
from darkserve.graph.plan import Plan, View

Purpose = Literal["forward", "detect", "classify", "table", "table of planes"]
RESIZE_RULES = ("align_corners", "half_pixel", "opencv")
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
    takes_planes = purpose in ("forward", "table of planes")
    first = _from_planes(plan, context) if takes_planes else _resize(graph, plan, context, yuv)
    if purpose == "forward":
        return [first], _to_planes(plan.outputs, context)
    views = plan.outputs[-1:] if purpose == "classify" else plan.outputs
    checks = [_finite_check(view, context) for view in views if context.dtype is DType.FP32]
    if purpose == "classify":
        return [first], checks + _to_planes(views, context)
    if purpose == "detect":
        return [first], checks + _detect(graph, plan, context, scratch)
    return [first], [*checks, _box_table(graph, plan, context)]


def _jobs(context: LaunchContext) -> Pointer:
    return Pointer(Header(context.overflow, context.batch).jobs)


def _from_planes(plan: Plan, context: LaunchContext) -> Launch:
    _, height, width = plan.input.shape
    grid = blocks(plan.input.padded_channels * height * width, THREADS), context.batch
    arguments = _jobs(context), context.map(plan.input), Pointer(context.overflow)
    return Launch(context.module("movement"), "from_planes", grid, THREADS, arguments)


def _resize(graph: Graph, plan: Plan, context: LaunchContext, yuv: bool) -> Launch:
    channels, height, width = plan.input.shape
    rules = graph.preprocessing
    module = context.module("resize", CHANNELS=channels, RULE=RESIZE_RULES.index(rules.resize), YUV=yuv)
    grid = blocks(height * width, THREADS), context.batch
    return Launch(module, "resize", grid, THREADS, (_jobs(context), context.map(plan.input), float(rules.padding)))


def _finite_check(view: View, context: LaunchContext) -> Launch:
    grid = blocks(view.shape.height * view.shape.width * view.padded_channels, VECTOR * THREADS), context.batch
    arguments = context.map(view), Pointer(context.overflow)
    return Launch(context.module("movement"), "flag_not_finite", grid, THREADS, arguments)


def _to_planes(views: Sequence[View], context: LaunchContext) -> list[Launch]:
    launches = []
    start = 0
    for view in views:
        grid = blocks(view.shape.size, THREADS), context.batch
        arguments = _jobs(context), context.map(view), Pointer(context.overflow), start
        launches.append(Launch(context.module("movement"), "to_planes", grid, THREADS, arguments))
        start += view.shape.size
    return launches


def _detect(graph: Graph, plan: Plan, context: LaunchContext, scratch: int) -> list[Launch]:
    detector = detector_argument(graph, plan, context)
    module = context.module("detect", **head_constants(graph), MAX_CANDIDATES=MAX_CANDIDATES)
    common = detector, _jobs(context), Pointer(Header(context.overflow, context.batch).counts), Pointer(scratch)
    # Enough warps to fill the card, so that few boxes queue for one: a walk down a tree is long.
    warps = min(detector.boxes, max(blocks(detector.boxes, 32), 32 * context.device.multiprocessors // context.batch))
    grid = blocks(32 * warps, SEARCH_THREADS), context.batch
    return [
        Launch(module, "find_candidates", grid, SEARCH_THREADS, common),
        Launch(module, "suppress", (context.batch,), SUPPRESS_THREADS, (*common, Pointer(context.overflow))),
    ]


def _box_table(graph: Graph, plan: Plan, context: LaunchContext) -> Launch:
    detector = detector_argument(graph, plan, context)
    module = context.module("box_table", **head_constants(graph))
    grid = blocks(32 * detector.boxes, THREADS), context.batch
    return Launch(module, "box_table", grid, THREADS, (detector, _jobs(context), Pointer(context.overflow)))
