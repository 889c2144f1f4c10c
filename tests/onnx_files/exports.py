"""Small networks with seeded weights, laid out as exporters lay out each family of YOLO."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

SIZE = (96, 64)  # width, height
STRIDES = (8, 16)
ANCHORS = np.array([[[10, 13], [16, 30], [33, 23]], [[30, 61], [62, 45], [59, 119]]])


class Export:
    """`batch` is a number, or None for a file whose batch and size are free."""

    def __init__(self, opset=17, batch=1, seed=0, size=SIZE):
        self.opset = opset
        self.batch = batch
        self.size = size
        self.rng = np.random.default_rng(seed)
        self.nodes = []
        self.constants = []
        self.channels = {"images": 3}

    def node(self, op, *inputs, outputs=1, channels=None, **attributes):
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        names = [f"{op}_{len(self.nodes)}_{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        self.channels.update(dict.fromkeys(names, channels or self.channels.get(inputs[0])))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        value = np.asarray(value)
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value.astype("f4") if value.dtype.kind == "f" else value, name))
        return name

    def with_list(self, op, x, name, values, since=13, **more):
        """Some lists are attributes in early opsets, and inputs later."""
        return self.node(op, x, values, **more) if self.opset >= since else self.node(op, x, **{name: values}, **more)

    def split(self, x, lengths, axis=1):
        return self.with_list("Split", x, "split", lengths, axis=axis, outputs=len(lengths), channels=lengths[0])

    def concat(self, *parts, axis=1):
        channels = sum(self.channels.get(part) or 0 for part in parts if isinstance(part, str))
        return self.node("Concat", *parts, axis=axis, channels=channels)

    def slice(self, x, start, stop, axis=1, step=1):
        return self.node("Slice", x, [start], [stop], [axis], [step])

    def reshape(self, x, *sides):
        """The batch comes first."""
        if self.batch:
            return self.node("Reshape", x, [self.batch, *sides])
        return self.node("Reshape", x, self.concat(self.slice(self.node("Shape", "images"), 0, 1, 0), sides, axis=0))

    def transpose(self, x, *order):
        return self.node("Transpose", x, perm=order)

    def conv(self, x, filters, size=1, stride=1, groups=1, silu=True, gain=2.0, bias=0.0):
        depth = self.channels[x] // groups
        kernel = self.rng.normal(0, gain / np.sqrt(depth * size * size), (filters, depth, size, size))
        geometry = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": groups}
        y = self.node("Conv", x, kernel, self.rng.normal(bias, 0.1, filters), channels=filters, **geometry)
        return self.node("Mul", y, self.node("Sigmoid", y)) if silu else y

    def upsample(self, x, factor=2):
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.node("Resize", x, np.zeros(0), [1.0, 1.0, factor, factor], **modes)

    def grid(self, stride):
        return self.size[1] // stride, self.size[0] // stride

    def save(self, path, *outputs, names=None, **metadata):
        shape = [self.batch, 3, *self.size[::-1]] if self.batch else ["batch", 3, "height", "width"]
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self.constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="pytorch")
        metadata["imgsz"] = str(list(self.size[::-1]))
        if names is not None:
            metadata["names"] = names if isinstance(names, str) else str(dict(enumerate(names)))
        helper.set_model_props(model, metadata)
        onnx.save(model, path)
        return path


def attention(net, x):
    """Two heads, whose keys are half as long as their values."""
    height, width = net.grid(16)
    joined = net.reshape(net.conv(x, 32, silu=False, gain=1), 2, 16, height * width)
    queries, keys, values = net.split(joined, [4, 4, 8], axis=2)
    logits = net.node("Mul", net.node("MatMul", net.transpose(queries, 0, 1, 3, 2), keys), 0.5)
    mixed = net.node("MatMul", values, net.transpose(net.node("Softmax", logits, axis=3), 0, 1, 3, 2))
    mixed, values = (net.reshape(each, 16, height, width) for each in (mixed, values))
    net.channels[mixed] = net.channels[values] = 16
    return net.node("Add", mixed, net.conv(values, 16, 3, groups=16, silu=False))


def area_attention(net, x):
    """Over four runs of pixels, with a weight for each channel on the way back."""
    height, width = net.grid(16)
    tokens = net.transpose(net.reshape(net.conv(x, 48, silu=False, gain=1), 48, -1), 0, 2, 1)
    joined = net.transpose(net.node("Reshape", tokens, [-1, height * width // 4, 2, 24]), 0, 2, 3, 1)
    queries, keys, values = net.split(joined, [8, 8, 8], axis=2)
    logits = net.node("MatMul", net.transpose(net.node("Mul", queries, 8**-0.5), 0, 1, 3, 2), keys)
    mixed = net.node("MatMul", net.node("Softmax", logits, axis=-1), net.transpose(values, 0, 1, 3, 2))
    mixed = net.transpose(net.reshape(net.transpose(mixed, 0, 2, 1, 3), height, width, 16), 0, 3, 1, 2)
    return net.node("Add", x, net.node("Mul", net.rng.uniform(0.5, 1, (1, 16, 1, 1)), mixed))


def pooled(net, x):
    """YOLOv9's mean of four pixels, and its sum of a stack of maps."""
    means = net.node("AveragePool", x, kernel_shape=[2, 2], count_include_pad=1)
    coarse = net.node("MaxPool", means, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    stack = [net.with_list("Unsqueeze", each, "axes", [0]) for each in (x, net.upsample(coarse))]
    return net.with_list("ReduceSum", net.concat(*stack, axis=0), "axes", [0], keepdims=0, channels=16)


def focus(net, x):
    parts = [net.slice(net.slice(x, row, 1 << 62, 2, 2), column, 1 << 62, 3, 2) for column in (0, 1) for row in (0, 1)]
    return net.concat(*parts)


def features(net, block=None, stem=None):
    """A map for each of STRIDES."""
    x = stem or net.conv("images", 8, 3, 2)
    first, second = net.split(net.conv(net.conv(x, 16, 3, 2), 16, 3, 2), [8, 8])
    fine = net.conv(net.concat(first, second, net.node("Add", second, net.conv(second, 8, 3))), 16, gain=1)
    coarse = net.conv(fine, 16, 3, 2, gain=1)
    wide = net.node("MaxPool", coarse, kernel_shape=[5, 5], pads=[2] * 4)
    coarse = net.conv(net.concat(coarse, wide), 16, gain=1)
    coarse = block(net, coarse) if block else coarse
    return net.conv(net.concat(net.upsample(coarse), fine), 16), coarse


def cells(net, stride):
    """(2, cells): the column and row of each."""
    return np.indices(net.grid(stride), float)[::-1].reshape(2, -1)


def distances(net, maps, classes=3, bins=16, as_corners=False, centre=0.5, extra=0):
    """(batch, 4 + classes + extra, cells). The coarse level's class map comes before its box map in the file."""
    boxes = []
    scores = []
    extras = []
    for level, x in enumerate(maps):
        for branch in ("boxes", "scores")[:: -1 if level else 1]:
            if branch == "boxes":
                boxes.append(net.reshape(net.conv(x, 4 * bins, silu=False, gain=0.5, bias=2), 4 * bins, -1))
            else:
                scores.append(net.reshape(net.conv(x, classes, silu=False, bias=-1), classes, -1))
        if extra:
            extras.append(net.reshape(net.conv(x, extra, silu=False), extra, -1))
    sides = net.concat(*boxes, axis=2)
    if bins > 1:
        shares = net.node("Softmax", net.transpose(net.reshape(sides, 4, bins, -1), 0, 3, 1, 2), axis=3)
        means = net.node("Conv", net.transpose(shares, 0, 3, 2, 1), np.arange(float(bins)).reshape(1, -1, 1, 1))
        sides = net.reshape(means, 4, -1)
    centres = np.hstack([cells(net, stride) for stride in STRIDES])[None] + centre
    low = net.node("Sub", centres, net.slice(sides, 0, 2))
    high = net.node("Add", centres, net.slice(sides, 2, 4))
    parts = (
        [low, high] if as_corners else [net.node("Div", net.node("Add", low, high), 2.0), net.node("Sub", high, low)]
    )
    strides = np.hstack([np.full(cells(net, stride).shape[1], float(stride)) for stride in STRIDES])
    parts = [net.node("Mul", net.concat(*parts), strides), net.node("Sigmoid", net.concat(*scores, axis=2))]
    return net.concat(*parts, *([net.concat(*extras, axis=2)] if extra else []))


def anchors(net, maps, classes=3):
    """(batch, boxes, 5 + classes)."""
    levels = []
    for x, stride, sizes in zip(maps, STRIDES, ANCHORS, strict=True):
        grid = net.grid(stride)
        logits = net.reshape(net.conv(x, 3 * (5 + classes), silu=False), 3, 5 + classes, *grid)
        xy, wh, rest = net.split(net.node("Sigmoid", net.transpose(logits, 0, 1, 3, 4, 2)), [2, 2, 1 + classes], 4)
        xy = net.node("Add", net.node("Mul", xy, 2.0), cells(net, stride).T.reshape(*grid, 2) - 0.5)
        wh = net.node("Mul", net.node("Pow", net.node("Mul", wh, 2.0), 2.0), sizes.reshape(3, 1, 1, 2).astype(float))
        levels.append(net.reshape(net.concat(net.node("Mul", xy, float(stride)), wh, rest, axis=4), -1, 5 + classes))
    return net.concat(*levels)


def offsets(net, maps, classes=3):
    """(batch, cells, 5 + classes), undecoded."""
    levels = []
    for x in maps:
        scores, boxes, objectness = (net.conv(x, count, silu=False, gain=1) for count in (classes, 4, 1))
        joined = net.concat(boxes, net.node("Sigmoid", objectness), net.node("Sigmoid", scores))
        levels.append(net.reshape(joined, 5 + classes, -1))
    return net.transpose(net.concat(*levels, axis=2), 0, 2, 1)


def best_pairs(net, table, classes, count):
    """(1, count, 6), with no NMS."""
    boxes, scores = net.split(net.transpose(table, 0, 2, 1), [4, classes], 2)
    best, places = net.node("TopK", net.reshape(scores, -1), [count], outputs=2)
    rows = net.node("Expand", net.reshape(net.node("Div", places, classes), -1, 1), [1, 1, 4])
    class_ids = net.node("Cast", net.node("Mod", places, classes), to=TensorProto.FLOAT)
    columns = [net.reshape(each, -1, 1) for each in (best, class_ids)]
    return net.concat(net.node("GatherElements", boxes, rows, axis=1), *columns, axis=2)


def suppressed(net, table, classes, count, threshold, overlap, agnostic=False):
    """(1, count, 6), with rows of zeros at the end."""
    boxes, scores = net.split(net.transpose(net.node("Gather", table, 0), 1, 0), [4, classes])
    best = net.node("ReduceMax", scores, axes=[1])
    class_ids = net.node("Cast", net.node("ArgMax", scores, axis=1), to=TensorProto.FLOAT)
    passing = net.node("NonZero", net.node("Reshape", net.node("Greater", best, threshold), [-1]))
    rows = net.node("GatherND", net.concat(boxes, best, class_ids), net.transpose(passing, 1, 0))
    apart = net.node("Add", net.slice(rows, 0, 4), net.node("Mul", net.slice(rows, 5, 6), 0.0 if agnostic else 1e3))
    inputs = net.reshape(apart, -1, 4), net.reshape(net.slice(rows, 4, 5), 1, -1)
    kept = net.node("Gather", net.node("NonMaxSuppression", *inputs, [count], [overlap]), 2, axis=1)
    return net.reshape(
        net.slice(net.concat(net.node("Gather", rows, kept), np.zeros((count, 6)), axis=0), 0, count, 0), count, 6
    )


def classifier(net, classes=5, softmax=True):
    means = net.node("Flatten", net.node("GlobalAveragePool", features(net)[1]))
    logits = net.node("Gemm", means, net.rng.normal(0, 1, (classes, 16)), net.rng.normal(0, 1, classes), transB=1)
    return net.node("Softmax", logits, axis=1) if softmax else logits


def write_detector(path, block=attention, names=("cat", "dog", "fox"), seed=0, **metadata):
    net = Export(seed=seed)
    return net.save(path, distances(net, features(net, block)), names=names, **metadata)


def picture(size=SIZE):
    coarse = np.random.default_rng(1).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    return coarse.repeat(4, 0).repeat(4, 1)


def run_file(path, x):
    """ONNX Runtime's first output for one (H, W, C) input."""
    session = onnxruntime.InferenceSession(path)
    (source,) = session.get_inputs()
    batch = source.shape[0] if isinstance(source.shape[0], int) else 1
    x = x.transpose(2, 0, 1)[None].repeat(batch, 0).astype("f2" if "16" in source.type else "f4")
    return session.run(None, {source.name: x})[0][0].astype(float)


def rows_of(boxes, scores, threshold=0.25):
    """Corners, score and class of each box's best class, from centres and sizes."""
    rows = np.column_stack(
        [boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2, scores.max(1), scores.argmax(1)]
    )
    return rows[rows[:, 4] > threshold]


def assert_same_boxes(found, rows, score=1e-4, pixels=0.02, threshold=0.25):
    """Each clear box of either has a twin in the other."""
    rows = np.column_stack([rows[:, :4].clip(0, found.image_size * 2), rows[:, 4:]])
    ours = np.column_stack([found.boxes, found.scores, found.class_ids])
    twins = (np.abs(ours[:, None] - rows) <= [pixels] * 4 + [score, 0]).all(axis=2)
    clear = rows[:, 4] > threshold + score
    assert clear.sum() >= 3
    assert twins.any(axis=0)[clear].all()
    assert twins.any(axis=1)[ours[:, 4] > threshold + score].all()
