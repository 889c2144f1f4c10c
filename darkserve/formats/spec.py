"""All that decides a network's graph but its weights: its definition, its input size and its input rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.architecture import Architecture, InputRules
from darkserve.formats.assembly import assemble
from darkserve.formats.darknet.cfg import Cfg
from darkserve.formats.darknet.network import build_network
from darkserve.formats.network import Network, Size
from darkserve.formats.records import Arrays
from darkserve.graph.graph import Graph
from darkserve.graph.ops import Conv
from darkserve.graph.preprocessing import DARKNET, Preprocessing

Definition = Cfg | Architecture  # a network's layers, with no weights and for any input size

_DARKNET_INPUT = InputRules(resize="align_corners", placement=DARKNET.placement, padding=255 * DARKNET.padding)


@dataclass(frozen=True, eq=False)
class NetworkSpec:
    source: str  # what messages call it
    definition: Definition
    size: Size | None = None  # in place of the definition's
    input_rules: Mapping[str, Any] = field(default_factory=dict)  # likewise

    @property
    def rules(self) -> InputRules:
        own = self.definition.input if isinstance(self.definition, Architecture) else _DARKNET_INPUT
        return own.model_copy(update=self.input_rules)

    def build(self, arrays: Arrays | None = None) -> Network:
        """With no `arrays`, the graph has the right shapes and weights of zero."""
        if isinstance(self.definition, Cfg):
            network = build_network(self.definition, arrays, size=self.size)
        else:
            try:
                network = assemble(self.definition, arrays, self.size)
            except ModelError as error:
                raise ModelError(f"{self.source}: {error}") from None
        return replace(network, graph=self._with_input_rules(network.graph))

    def _with_input_rules(self, graph: Graph) -> Graph:
        """Engines give every network RGB from 0 to 1. Another order or range goes into the first kernels."""
        rules = self.rules
        graph = replace(graph, preprocessing=Preprocessing(rules.resize, rules.placement, rules.padding / 255))
        reverse = rules.channel_order == "bgr" and graph.input_shape.channels == 3
        if not reverse and rules.input_range == 1:
            return graph
        nodes = list(graph.nodes)
        for index in graph.readers[0]:
            op = nodes[index].op if index < len(nodes) else None
            if not isinstance(op, Conv) or op.groups != 1:
                raise ModelError(
                    f"{self.source}: channel_order and input_range need a network that starts with a convolution "
                    "with no groups."
                )
            kernel = op.weights[:, ::-1] if reverse else op.weights
            weights = np.ascontiguousarray(kernel * np.float32(rules.input_range))
            nodes[index] = replace(nodes[index], op=replace(op, weights=weights))
        return replace(graph, nodes=tuple(nodes))
