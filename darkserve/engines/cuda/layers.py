"""The launch for each step that is not a convolution."""

from darkserve.engines.cuda.arguments import Divisor, Map, Pointer, Pyramid, Window
from darkserve.engines.cuda.attention import attention_launch
from darkserve.engines.cuda.launch import Launch, LaunchContext, Module, blocks
from darkserve.graph import ops
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.fused import PoolPyramid
from darkserve.graph.plan import Step

THREADS = 256
SMOOTHED_LINES = 4  # as in kernels/pooling.cu
CHANNEL_NORMS = ("relu", "exp", "softmax", "l2")
PLAIN_SHARED_BYTES = 48 * 1024  # what every card gives a block


def layer_launch(step: Step, context: LaunchContext) -> Launch:
    source, target = step.inputs[0], step.outputs[0]
    maps, pixels = [context.map(view) for view in step.inputs], target.shape.height * target.shape.width
    elements = pixels * context.elements(target, target.padded_channels)
    vectors = elements // VECTOR
    out = context.map(target), Pointer(context.overflow)

    def launch(module: Module, function: str, threads: int, *arguments: object) -> Launch:
        return Launch(module, function, (blocks(threads, THREADS), context.batch), THREADS, arguments)

    def arithmetic(activation: str) -> Module:
        return context.module("arithmetic", TERMS=len(maps), activation=activation)

    movement, conversion, normalisation = map(context.module, ("movement", "conversion", "normalisation"))
    pooling = context.module("pooling", INT8=source.dtype is DType.INT8)
    match op := step.op:
        case ops.Quantize():
            return launch(
                conversion, "quantize", pixels * source.padded_channels // VECTOR, *maps, out[0], float(1 / op.scale)
            )
        case ops.Dequantize():
            return launch(conversion, "dequantize", vectors, *maps, *out, float(op.scale))
        case ops.Add():
            return launch(arithmetic(op.activation), "add", vectors, (Map * len(maps))(*maps), *out, context.table(op))
        case ops.Multiply():
            return launch(arithmetic(op.activation), "multiply", vectors, *maps, *out)
        case ops.Local():
            window = Window(*op.weights.shape[-2:], op.stride, op.stride, op.padding, op.padding, 1)
            weights = Pointer(context.filters[op].address), context.table(op)
            return launch(arithmetic(op.activation), "local", elements, *maps, *out, *weights, window)
        case ops.Upsample():
            return launch(movement, "upsample", vectors, *maps, *out, Divisor.of(op.factor))
        case ops.Slice() if (
            op.start == target.start % target.dtype.vector == target.padded_channels % target.dtype.vector == 0
            and target.padded_channels <= source.padded_channels
        ):
            return launch(movement, "upsample", vectors, *maps, *out, Divisor.of(1))
        case ops.Slice():
            return launch(movement, "copy_channels", elements, *maps, *out, op.start)
        case ops.Gather():
            return launch(movement, "gather", elements, *maps, *out, context.table(op), float(op.fill))
        case ops.Constant():
            return launch(movement, "constant", elements, *out, context.table(op))
        case ops.Pool(kind="mean", padding=(0, 0)) if op.size == source.shape[1:]:
            return launch(pooling, "global_mean", vectors * THREADS, *maps, out[0])
        case ops.Pool(kind="max", size=(2, 2), stride=(2, 2), before=(0, 0)):
            return launch(pooling, "halving_pool", vectors, *maps, *out)
        case ops.Pool(kind="mean", size=(2, 2), stride=(1, 1), padding=(0, 0)):
            threads = vectors // target.shape.height * blocks(target.shape.height, SMOOTHED_LINES)
            return launch(pooling, "smoothing_pool", threads, *maps, out[0])
        case ops.Pool():
            return launch(pooling, f"{op.kind}_pool", vectors, *maps, *out, Window(*op.size, *op.stride, *op.before, 1))
        case PoolPyramid():
            return _pyramid(op, step, context, pooling)
        case ops.Attention():
            return attention_launch(op, step, context)
        case ops.ChannelNorm():
            kind = CHANNEL_NORMS.index(op.kind)
            return launch(normalisation, "channel_norm", 32 * pixels, *maps, *out, kind, float(op.epsilon))
        case ops.ResponseNorm():
            factors = map(float, (op.alpha, op.beta, op.kappa))
            return launch(normalisation, "response_norm", elements, *maps, *out, op.size, *factors)
        case ops.Softmax():
            runs = context.table(op), len(op.starts), float(op.temperature)
            return launch(normalisation, "softmax", 32 * len(op.starts), *maps, out[0], *runs)
    raise TypeError(f"No kernel for {type(op).__name__}")


def _pyramid(op: PoolPyramid, step: Step, context: LaunchContext, pooling: Module) -> Launch:
    (source,) = step.inputs
    pixels, all_pieces = source.shape.height * source.shape.width, source.padded_channels * source.dtype.bytes // 16
    # Wider blocks use more of each memory transaction, while there are still enough of them to fill the card.
    fitting = (n for n in (4, 2) if all_pieces % n == 0 and 32 * n * pixels <= PLAIN_SHARED_BYTES)
    pieces = next((n for n in fitting if all_pieces // n * context.batch >= context.device.multiprocessors), 1)
    reaches = [(size - smaller) // 2 for smaller, size in zip((1, *op.sizes), op.sizes, strict=False)]
    pyramid = Pyramid(tuple(map(context.map, step.outputs)), tuple(reaches), len(reaches), Divisor.of(pieces))
    grid = all_pieces // pieces, context.batch
    return Launch(pooling, "pool_pyramid", grid, 512, (context.map(source), pyramid), 32 * pieces * pixels)
