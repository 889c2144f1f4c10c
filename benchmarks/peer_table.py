"""What the peer benchmark measured, and its Markdown table."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from darkserve.graph.graph import Graph
from darkserve.graph.ops import Conv

PEERS = {"torch": "PyTorch", "compile": "torch.compile", "cudnn": "cuDNN, bare convolutions", "darkserve": "darkserve"}
OTHERS = {
    "compile-fp32": "torch.compile, float32",
    "fp32": "fp32",
    "fma": "fp32 as sm_75",
    "sm86": "fp16 as sm_86",
    "sm75": "fp16 as sm_75",
    "sm86-int8": "int8 as sm_86",
    "darkserve": "fp16",
    "int8": "int8",
}
# darkserve's precision, and the kind of card that it stands in for. Turing's fp32 is multiply-adds alone.
OURS = {
    "fp32": ("fp32", None),
    "fma": ("fp32", 75),
    "sm86": ("fp16", 86),
    "sm75": ("fp16", 75),
    "sm86-int8": ("int8", 86),
    "darkserve": ("fp16", None),
    "int8": ("int8", None),
}
RATIOS = (("fp32", "compile-fp32"), ("sm86", "cutlass"), ("sm75", "sm86"), ("sm86-int8", "sm86"))
EXERCISE = "conv-relu-pool"  # one layer rather than a network, so the means leave it out


class Ceilings(NamedTuple):
    teraflops: float  # of a large half-precision matrix product
    terabytes: float  # read and written each second by a copy


CARDS = {"H100 80GB HBM3": Ceilings(798, 3.0), "H200": Ceilings(798, 4.3)}


@dataclass
class Row:
    model: str
    batch: int
    name: str = ""
    size: str = ""
    hardware: str = ""
    versions: str = ""
    roofline_ms: float | None = None
    milliseconds: dict[str, float] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)  # from the outputs of the row's first peer
    failures: dict[str, str] = field(default_factory=dict)

    def ratio(self, peer: str, other: str) -> float | None:
        first, second = self.milliseconds.get(peer), self.milliseconds.get(other)
        return first / second if first and second else None

    def speed_up(self, peer: str) -> float | None:
        return self.ratio(peer, "darkserve")

    @property
    def roofline_share(self) -> float | None:
        ours = self.milliseconds.get("darkserve")
        return self.roofline_ms / ours if ours and self.roofline_ms else None


def roofline_ms(graph: Graph, batch: int, ceilings: Ceilings) -> float:
    """The sum over the convolutions of the longer of their arithmetic and their fp16 traffic."""
    seconds = 0.0
    for node in graph.nodes:
        if isinstance(node.op, Conv):
            values = batch * (graph.nodes[node.inputs[0]].shape.size + node.shape.size) + node.op.weights.size
            seconds += max(batch * node.op.flops(node.shape) / ceilings.teraflops, 2 * values / ceilings.terabytes)
    return seconds / 1e9


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _three_figures(value: float | None) -> str:
    return _cell(value, "{:.0f}" if value and value >= 99.95 else "{:#.3g}")


def markdown(rows: list[Row], peers: list[str]) -> str:
    rivals = [peer for peer in peers if peer != "darkserve"] if "darkserve" in peers else []
    table = [["Network", "Batch", *(PEERS[peer] for peer in peers), *(f"Over {PEERS[peer]}" for peer in rivals)]]
    table[0] += ["Roofline", "Share of roofline"]
    table.append(["---", *["---:"] * (len(table[0]) - 1)])
    for row in rows:
        times = [_three_figures(row.milliseconds.get(peer)) for peer in peers]
        ratios = [_cell(row.speed_up(peer), "{:.2f}x") for peer in rivals]
        roofline = [_three_figures(row.roofline_ms), _cell(row.roofline_share, "{:.0%}")]
        table.append([f"{row.name or row.model}, {row.size}".rstrip(", "), str(row.batch), *times, *ratios, *roofline])
    networks = [row for row in rows if row.name != EXERCISE]
    if rivals and len(networks) > 1:
        for title, summarise in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
            # A row that failed would flatter a summary of the rest, so there is none.
            columns = [[ratio for row in networks if (ratio := row.speed_up(peer))] for peer in rivals]
            ratios = [f"{summarise(column):.2f}x" if len(column) == len(networks) else "-" for column in columns]
            table.append([f"{title} of {len(networks)} network rows", "", *[""] * len(peers), *ratios, "", ""])
    return _page(rows, table)


def others_markdown(rows: list[Row]) -> str:
    """Each ratio is one time over another, so less is better."""
    titles = {"compile": PEERS["compile"]} | OTHERS | {"cutlass": "CUTLASS, bare"}
    peers = [peer for peer in titles if any(peer in row.milliseconds for row in rows)]
    pairs = [pair for pair in RATIOS if set(pair) <= set(peers)]
    table = [["Network", "Batch", *map(titles.__getitem__, peers), *(f"{titles[a]} / {titles[b]}" for a, b in pairs)]]
    table.append(["---", *["---:"] * (len(table[0]) - 1)])
    for row in rows:
        times = [_three_figures(row.milliseconds.get(peer)) for peer in peers]
        table.append([row.name, str(row.batch), *times, *(_cell(row.ratio(*pair), "{:.2f}") for pair in pairs)])
    columns = [[ratio for row in rows if (ratio := row.ratio(*pair))] for pair in pairs]
    for title, summarise in (("Geometric mean", statistics.geometric_mean), ("Worst", max)):
        ratios = [f"{summarise(column):.2f}" if len(column) == len(rows) else "-" for column in columns]
        table.append([title, "", *[""] * len(peers), *ratios])
    return _page(rows, table)


def _page(rows: list[Row], table: list[list[str]]) -> str:
    setting = dict.fromkeys(text for row in rows for text in (row.hardware, row.versions) if text)
    notes = [f"- {row.model}, batch {row.batch}, {peer}: {why}" for row in rows for peer, why in row.failures.items()]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([f"Milliseconds for one forward pass of the batch. {'; '.join(setting)}.", "", *lines, "", *notes])
