"""An `Architecture` and its weights, as a graph."""

import numpy as np

from darkserve.errors import ModelError, OptionError
from darkserve.formats import architecture as specs
from darkserve.formats.architecture import IMAGE, Architecture, HeadSpec, LayerSpec
from darkserve.formats.network import (
    MAX_CHANNELS,
    MAX_LAYERS,
    MAX_MAP_VALUES,
    MAX_SIDE,
    MAX_WEIGHTS_BYTES,
    Layer,
    Network,
    Size,
    dimensions,
)
from darkserve.formats.records import Arrays, Record, Role
from darkserve.graph import ops
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.heads import AnchorHead, Detector, DistanceHead, Head
from darkserve.graph.ops import Shape

MAX_ATTENTION_PAIRS = 1 << 29  # of one layer's tokens, over all its heads


class Assembly:
    """Adds layers to a graph one by one, and checks each. With no `arrays`, weights are zeros that take no memory."""

    def __init__(self, input_shape: Shape, arrays: Arrays | None = None) -> None:
        self.builder = GraphBuilder()
        self.builder.add(ops.Input(input_shape))
        self.records: list[Record] = []
        self.rows: list[Layer] = []
        self.weights_bytes = 0
        self._channels = 0
        self._arrays = arrays
        self._require(input_shape.size <= MAX_MAP_VALUES, f"an input of {dimensions(input_shape)} is too large")

    def shape(self, layer: int) -> Shape:
        self._require(IMAGE <= layer < len(self.rows), f"it reads layer {layer}, which is not an earlier one")
        return self.builder.nodes[layer + 1].shape

    def add(self, layer: LayerSpec) -> int:
        """Gives the layer's number. Its node is the next one, since node 0 is the image."""
        number = len(self.rows)
        self._require(number < MAX_LAYERS, f"there are too many layers; the limit is {MAX_LAYERS}")
        shapes = [self.shape(source) for source in layer.inputs]
        op, details = self._operation(layer, shapes)
        shape = op.shape(*shapes)
        self._require(min(shape) >= 1, "the map that comes in is too small for it")
        self._channels += shape.channels
        self._require(
            shape.size <= MAX_MAP_VALUES and self._channels <= MAX_CHANNELS,
            f"a map of {dimensions(shape)} is too large: the limit is {MAX_MAP_VALUES} values a map, "
            f"and {MAX_CHANNELS} channels in all",
        )
        self.builder.add(op, *(source + 1 for source in layer.inputs), layer=number)
        if layer.inputs != (number - 1,):
            details += f" from {', '.join(map(str, dict.fromkeys(layer.inputs)))}"
        self.rows.append(Layer(number, layer.kind, details.strip(), shapes[0], shape, op.flops(shape)))
        return number

    def head(self, spec: HeadSpec) -> Head:
        _, height, width = self.shape(IMAGE)
        channels, rows, columns = self.shape(spec.layer)
        self._require(not (height % rows or width % columns), f"a grid of {columns}x{rows} does not divide the input")
        head: AnchorHead | DistanceHead
        if spec.kind == "distances":
            head = DistanceHead(spec.classes, spec.bins)
        elif spec.kind == "offsets":
            head = AnchorHead(spec.classes, np.array([[1 / columns, 1 / rows]], np.float32), linear_xy=True)
        else:
            anchors = np.reshape(spec.anchors, (-1, 2)) / (width, height)
            head = AnchorHead(spec.classes, anchors.astype(np.float32), scale_xy=2, activated=True)
        boxes = len(head.anchors) if isinstance(head, AnchorHead) else 1
        self._require(channels == boxes * head.entries, f"a head does not fit the {channels} channels that it reads")
        return head

    def _require(self, condition: object, complaint: str) -> None:
        if not condition:
            raise ModelError(f"layer {len(self.rows)}: {complaint}.")

    def _operation(self, layer: LayerSpec, shapes: list[Shape]) -> tuple[ops.Op, str]:
        """The layer's operation, and its details for the layer table."""
        first = shapes[0]
        count = {"attention": 3, "multiply": 2, "add": len(shapes), "concat": len(shapes)}.get(layer.kind, 1)
        self._require(len(shapes) == count, f"it takes {count} inputs")
        sizes = {shape[1:] if layer.kind in ("concat", "attention") else shape for shape in shapes}
        self._require(len(sizes) == 1, f"the maps {' and '.join(map(dimensions, shapes[:4]))} do not fit together")
        match layer:
            case specs.Convolution():
                return self._convolution(layer, first)
            case specs.Pooling():
                size = layer.size or first[1:]
                fits = all(total - total // 2 < side for total, side in zip(layer.padding, size, strict=True))
                self._require(fits, "its padding is wider than its window")
                pool = ops.Pool("max" if layer.kind == "max_pool" else "mean", size, layer.stride, layer.padding)
                return pool, _window(size, layer.stride)
            case specs.Channels():
                self._require(layer.stop <= first.channels, "it takes channels that its input lacks")
                return ops.Slice(layer.start, layer.stop), f"{layer.start}:{layer.stop}"
            case specs.Sum():
                return ops.Add(activation=layer.activation), _shown(layer.activation)
            case specs.Upsampling():
                return ops.Upsample(layer.factor), f"x{layer.factor}"
            case specs.SelfAttention():
                return self._attention(layer, *shapes)
        if layer.kind == "scale":
            return ops.Add(self._take("mix", 1, first.channels)), ""
        if layer.kind == "softmax":
            return ops.Softmax(np.zeros(1, np.int32)), ""
        return ops.Concat() if layer.kind == "concat" else ops.Multiply(), ""

    def _convolution(self, layer: specs.Convolution, source: Shape) -> tuple[ops.Op, str]:
        divides = source.channels % layer.groups == layer.filters % layer.groups == 0
        self._require(divides, "its groups do not divide its channels")
        bias = self._take("bias", layer.filters)
        kernel = self._take("kernel", layer.filters, source.channels // layer.groups, *layer.size)
        op = ops.Conv(kernel, bias, layer.stride, layer.padding, layer.dilation, layer.groups, layer.activation)
        groups = f"{layer.groups} groups" if layer.groups > 1 else ""
        details = [str(layer.filters), _window(layer.size, layer.stride), groups, _shown(layer.activation)]
        return op, " ".join(filter(None, details))

    def _attention(self, layer: specs.SelfAttention, queries: Shape, keys: Shape, values: Shape) -> tuple[ops.Op, str]:
        divides = queries.channels % layer.heads == values.channels % layer.heads == 0
        self._require(queries == keys and divides, "its heads do not divide its channels")
        pixels = values.height * values.width
        self._require(pixels % layer.areas == 0, f"its {layer.areas} areas do not divide its {pixels} pixels")
        pairs = layer.heads * pixels * pixels // layer.areas
        self._require(pairs <= MAX_ATTENTION_PAIRS, f"attention over {pixels} pixels is too large")
        areas = f", {layer.areas} areas" if layer.areas > 1 else ""
        return ops.Attention(layer.heads, layer.scale, layer.areas), f"{layer.heads} heads{areas}"

    def _take(self, role: Role, *shape: int) -> np.ndarray:
        record = Record(len(self.rows), role, shape)
        self.weights_bytes += record.bytes
        self._require(
            self.weights_bytes <= MAX_WEIGHTS_BYTES,
            f"the weights are too large: the limit is {MAX_WEIGHTS_BYTES >> 30} GiB",
        )
        self.records.append(record)
        return np.broadcast_to(np.float32(0), shape) if self._arrays is None else self._arrays[record.name]


def assemble(architecture: Architecture, arrays: Arrays | None, size: Size | None = None) -> Network:
    """The network at `size`, or at its own. Its input rules are not applied."""
    if size is None or size == architecture.size:
        return _assemble(architecture, arrays, architecture.size)
    if not all(1 <= side <= MAX_SIDE for side in size):
        raise OptionError(f"size: each side must be from 1 to {MAX_SIDE}, not {size[0]}x{size[1]}")
    own = _assemble(architecture, None, architecture.size).graph
    step = max(own.input_shape.width // shape.width for shape in own.output_shapes) if own.detector else 1
    if any(side % step for side in size):
        below = "x".join(str(max(side // step, 1) * step) for side in size)
        above = "x".join(str(-(-side // step) * step) for side in size)
        raise ModelError(
            f"the input size {size[0]}x{size[1]} does not suit this network. Make width and height multiples of "
            f"{step}; the nearest: {' and '.join(dict.fromkeys([below, above]))}."
        )
    return _assemble(architecture, arrays, size)


def _assemble(architecture: Architecture, arrays: Arrays | None, size: Size) -> Network:
    assembly = Assembly(Shape(architecture.channels, size[1], size[0]), arrays)
    for layer in architecture.layers:
        assembly.add(layer)
    if architecture.heads:
        if len({head.classes for head in architecture.heads}) > 1:
            raise ModelError("its heads differ in their number of classes.")
        heads = tuple(map(assembly.head, architecture.heads))
        detector = Detector(heads, letterbox=True, defaults=architecture.defaults.model_dump())
        graph = assembly.builder.finish(*(head.layer + 1 for head in architecture.heads), detector=detector)
    else:
        graph = assembly.builder.finish(len(architecture.layers))
    return Network(graph, tuple(assembly.rows), tuple(assembly.records), assembly.weights_bytes)


def _window(size: tuple[int, int], stride: tuple[int, int]) -> str:
    steps = str(stride[0]) if stride[0] == stride[1] else f"{stride[1]}x{stride[0]}"
    return f"{size[1]}x{size[0]}/{steps}"


def _shown(activation: str) -> str:
    return "" if activation == "linear" else activation
