"""The networks that the GPU benchmarks time."""

from dataclasses import replace

from darkserve.formats.darknet.cfg import read_cfg
from darkserve.formats.darknet.seeded import seeded_network
from darkserve.formats.loader import read_model
from darkserve.formats.locate import locate, locate_model
from darkserve.graph.graph import Graph
from darkserve.graph.passes import split_heads


def network_of(model: str) -> Graph:
    """A cfg gets seeded weights. It ends at its heads' last convolutions, so no peer pays for joining their maps."""
    _, path = locate_model(model)
    graph = seeded_network(read_cfg(path)).graph if path.suffix == ".cfg" else read_model(locate(model)).graph
    return replace(split_heads(graph), detector=None)
