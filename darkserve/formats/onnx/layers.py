"""The layers that have been found so far, with their arrays."""

from collections.abc import Sequence

import numpy as np

from darkserve.formats.architecture import IMAGE, Activation, Channels, Convolution, LayerSpec, Plain, Sum
from darkserve.formats.assembly import Assembly
from darkserve.formats.onnx.views import View, sampling_of
from darkserve.formats.records import Arrays
from darkserve.graph.ops import Shape


class Layers:
    def __init__(self, input_shape: Shape) -> None:
        self.input_shape = input_shape
        self.specs: list[LayerSpec] = []
        self.arrays: list[dict[str, np.ndarray]] = []  # each layer's, by role
        self._assembly = Assembly(input_shape)
        self._chosen: dict[tuple[int, bytes], int] = {}

    def view(self, layer: int) -> View:
        return View(layer, self._assembly.shape(layer))

    def add(self, spec: LayerSpec, **arrays: np.ndarray) -> View:
        layer = self._assembly.add(spec)
        self.specs.append(spec)
        self.arrays.append(arrays)
        return self.view(layer)

    def activate(self, layer: int, activation: Activation) -> bool:
        """Gives a layer the activation, if it can take one and has none."""
        spec = None if layer == IMAGE else self.specs[layer]
        if not isinstance(spec, Convolution | Sum) or spec.activation != "linear":
            return False
        self.specs[layer] = spec.model_copy(update={"activation": activation})
        return True

    def activated(self, layer: int, activation: Activation) -> int:
        """A new layer: the given one, and then the activation."""
        twin = self.add(self.specs[layer], **self.arrays[layer]).layer
        return twin if self.activate(twin, activation) else self.add(Sum(inputs=(twin,), activation=activation)).layer

    def layer_of(self, view: View) -> int | None:
        """The layer whose output is the view, added if need be. None if the view is no map."""
        layer = view.layer
        if view.index is not None:
            sampling = sampling_of(view)
            if sampling is None or sampling.step != 1:
                return None
            layer = self.choose(layer, sampling.channels)
        if view.scale != 1:
            layer = self.scale(layer, np.full(view.shape[1], view.scale)).layer
        return layer

    def scale(self, layer: int, gains: np.ndarray) -> View:
        return self.add(Plain(kind="scale", inputs=(layer,)), mix=gains[None])

    def choose(self, layer: int, channels: np.ndarray) -> int:
        """A layer that has those channels of another."""
        key = layer, channels.astype(np.int64).tobytes()
        if key not in self._chosen:
            self._chosen[key] = self._choose(layer, channels)
        return self._chosen[key]

    def _choose(self, layer: int, channels: np.ndarray) -> int:
        runs = np.split(channels, np.flatnonzero(np.diff(channels) != 1) + 1)
        if len(runs) == 1:
            if len(channels) == self.view(layer).source.channels:
                return layer
            return self.add(Channels(inputs=(layer,), start=int(channels[0]), stop=int(channels[-1]) + 1)).layer
        spec = None if layer == IMAGE else self.specs[layer]
        if isinstance(spec, Convolution) and spec.groups == 1:  # choosing its filters saves a copy
            arrays = {role: values[channels] for role, values in self.arrays[layer].items()}
            return self.add(spec.model_copy(update={"filters": len(channels)}), **arrays).layer
        return self.add(Plain(kind="concat", inputs=tuple(self.choose(layer, run) for run in runs))).layer

    def finish(self, outputs: Sequence[int]) -> tuple[tuple[LayerSpec, ...], Arrays, list[int]]:
        """The layers that `outputs` need, numbered afresh; their arrays; and the new numbers of `outputs`."""
        needed = set(outputs)
        for layer in reversed(range(len(self.specs))):
            if layer in needed:
                needed.update(self.specs[layer].inputs)
        kept = sorted(needed - {IMAGE})
        numbers = {IMAGE: IMAGE} | {old: new for new, old in enumerate(kept)}
        specs = []
        arrays = {}
        for old in kept:
            inputs = tuple(numbers[source] for source in self.specs[old].inputs)
            specs.append(self.specs[old].model_copy(update={"inputs": inputs}))
            for role, values in self.arrays[old].items():
                arrays[f"{numbers[old]}.{role}"] = np.ascontiguousarray(values, np.float32)
        return tuple(specs), arrays, [numbers[layer] for layer in outputs]
