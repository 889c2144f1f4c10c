import json

from darkserve.cli import flags
from darkserve.formats.loader import read_outline
from darkserve.formats.locate import locate_main_file
from darkserve.formats.network import Network, dimensions
from darkserve.system.terminal import printable

_LONGEST_LICENSE = 500


def _print_table(name: str, network: Network) -> None:
    from darkserve.cli.tables import print_table

    graph = network.graph
    print_table(
        ["Layer>", "Section", "Details", "Input>", "Output>", "GFLOPs>"],
        [
            [
                str(layer.number),
                layer.section,
                layer.description,
                dimensions(layer.input_shape),
                dimensions(layer.output_shape),
                f"{layer.flops / 1e9:.3f}" if layer.flops else "",
            ]
            for layer in network.layers
        ],
    )
    classes = f"{graph.detector.classes} classes, " if graph.detector else ""
    print(
        f"{printable(name)}: input {dimensions(graph.input_shape)} (width, height, channels), "
        f"{len(network.layers)} layers, {classes}{_gflops(network):.3f} GFLOPs, "
        f"{network.weights_bytes:,} bytes of weights"
    )


def _gflops(network: Network) -> float:
    return sum(layer.flops for layer in network.layers) / 1e9


def inspect(
    model: flags.ModelArgument = None,
    size: flags.Size = None,
    as_json: flags.Json = False,
) -> None:
    """Print a model's layers with their shapes and GFLOPs. A cfg needs no weights for this."""
    files = locate_main_file(model)
    name = files.name
    outline = read_outline(files, size=size)
    network = outline.layout
    license = outline.stored.license
    if not as_json:
        _print_table(name, network)
        if license:
            print(f"Licence: {printable(license[:_LONGEST_LICENSE])}")
        return
    layers = [
        {
            "layer": layer.number,
            "section": layer.section,
            "details": layer.description,
            "input": layer.input_shape,
            "output": layer.output_shape,
            "gflops": layer.flops / 1e9,
        }
        for layer in network.layers
    ]
    summary = {"model": name, "input": network.graph.input_shape, "gflops": _gflops(network)}
    if license:
        summary["license"] = license
    print(json.dumps({**summary, "weights_bytes": network.weights_bytes, "layers": layers}))
