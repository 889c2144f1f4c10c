import logging
import re
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from darkserve.bench.subject import network_input
from darkserve.cli import flags
from darkserve.cli.outputs import Overwrite, model_paths
from darkserve.cli.progress import progress_bar
from darkserve.cli.quantize_report import Int8Report, Report, print_report
from darkserve.engines.choose import choose_device, choose_precision
from darkserve.errors import ModelError, OptionError
from darkserve.evaluation.image_lists import images_in
from darkserve.formats.loader import read_outline, runner_of_graph, weights_file
from darkserve.formats.locate import ModelFiles, format_of, locate
from darkserve.formats.packed import is_ours, layer_convolutions, scale_tensors, write_packed
from darkserve.formats.settings import Settings
from darkserve.formats.text import quoted
from darkserve.graph.graph import Graph
from darkserve.graph.int8 import int8_share
from darkserve.media.decode import decode
from darkserve.options import chosen_precision
from darkserve.quantization.calibration import images_that_fit
from darkserve.quantization.checking import Comparison, compare
from darkserve.quantization.int8 import eligible_nodes, with_scales, without_sensitive_layers
from darkserve.quantization.model import mean_bits, original_of, pack_model, unpacked
from darkserve.quantization.ranges import Rule
from darkserve.quantization.recipe import Recipe
from darkserve.system.outputs import Outputs

log = logging.getLogger(__name__)

_ENOUGH_TO_SPARE = 24
_MOST_UNSEEN = 64
_OTHER_SUFFIXES = (".cfg", ".weights", ".names", ".data", ".toml", ".onnx")  # it would be taken for one of these


def _parse_rule(text: str) -> Rule:
    match text.strip().lower():
        case "search" | "symmetric" | "sides" as name:
            return name
    with suppress(ValueError):
        if 0 < float(text) <= 100:
            return float(text)
    raise OptionError(f"--range must be search, symmetric, sides or a number above 0, such as 5, not {quoted(text)}")


def _parse_fp16_layers(text: str, graph: Graph) -> list[int]:
    """Those that are named. With `auto`, more may follow from measurement."""
    if text == "all":
        return list(layer_convolutions(graph))
    if text in ("auto", "none"):
        return []
    if not re.fullmatch(r"([0-9]{1,9}([ ,]+|$))+", text):
        raise OptionError(f"--fp16-layers must be auto, none, all or layer numbers such as 3,7, not {quoted(text)}")
    return [int(word) for word in text.replace(",", " ").split()]


def _spread(images: list[Path], most: int) -> list[Path]:
    return [images[index] for index in np.linspace(0, len(images) - 1, min(most, len(images))).astype(int)]


def _split(images: list[Path], most: int) -> tuple[list[Path], list[Path]]:
    """The images to calibrate on, and some that calibration never sees, if there are enough to spare."""
    unseen = _spread(images, min(len(images) // 4, _MOST_UNSEEN)) if len(images) >= _ENOUGH_TO_SPARE else []
    return _spread([image for image in images if image not in unseen], most), unseen


def _read_back(path: Path) -> Graph:
    """From the file alone, whatever lies beside it."""
    outline = read_outline(ModelFiles(path.stem, path, path, None, Settings()))
    return outline.network(outline.read_weights()).graph


def quantize(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as model.safetensors.")],
    model: flags.ModelArgument = None,
    bits: Annotated[int, typer.Option(help="For each weight: 1, 2, 4 or 8.")] = 8,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder or list of typical images; they need no labels.")
    ] = None,
    sensitive_bits: Annotated[int, typer.Option(help="The least for the first, head and depthwise layers.")] = 8,
    rule: Annotated[
        str, typer.Option("--range", help="search; a number of deviations, such as 5; for 1 bit, symmetric or sides.")
    ] = "search",
    feedback: Annotated[bool, typer.Option(help="Carry rounding errors into a filter's later weights.")] = True,
    fp16_layers: Annotated[
        str, typer.Option(help="The layers that int8 leaves in fp16: auto, none, all, or numbers such as 3,7.")
    ] = "auto",
    overwrite: Overwrite = False,
    as_json: flags.Json = False,
    device: flags.Device = "auto",
    precision: flags.Precision = None,
    half: flags.Half = False,
    size: flags.Size = None,
    weights: flags.Weights = None,
    names: flags.Names = None,
    class_map: flags.ClassMap = None,
) -> None:
    """Pack a model into one smaller file, which is used as any other MODEL is. With --calibrate, it can run in int8."""
    recipe = Recipe(bits, sensitive_bits, _parse_rule(rule), feedback)
    device = choose_device(device)
    checked_in = choose_precision(chosen_precision(precision, half))
    fp16_layers = fp16_layers.strip().lower()
    if not calibrate and (checked_in == "int8" or fp16_layers != "auto"):
        raise OptionError("--precision int8 and --fp16-layers go with --calibrate DIR, a folder of typical images")
    if output.suffix.lower() in _OTHER_SUFFIXES:
        raise OptionError(f"-o takes the name of a new file, such as model.safetensors, not {output}")
    if calibrate and not calibrate.exists():
        raise OptionError(f"--calibrate: there is no folder {calibrate}")
    images = images_in(calibrate, flag="--calibrate") if calibrate else []
    if calibrate and not images:
        raise OptionError(f"--calibrate: {calibrate} has no images")
    files = locate(model, weights, names)
    source = weights_file(files)
    for path in (files.path, source):
        if format_of(path) == "packed":
            raise ModelError(f"{path} is packed already, and rounding twice loses more. Pack the original model")
    outputs = Outputs(overwrite, [*model_paths(files, source, names, class_map), calibrate, *images])
    target = outputs.claim("-o", output, is_ours)
    outline = read_outline(files, size=size, class_map=class_map)
    original = original_of(outline, outline.read_weights(source))
    graph = original.network.graph
    if not original.kernels:
        raise ModelError(f"{files.path} has no layer with a kernel, so there is nothing to pack")
    eligible = eligible_nodes(graph, _parse_fp16_layers(fp16_layers, graph)) if images else []
    with closing(runner_of_graph(graph, files.name, device=device, precision="fp32")) as exact:
        if images and exact.task is None:
            raise OptionError(f"--calibrate needs a detector or a classifier, and {files.name} is neither")
        images, unseen = _split(images, images_that_fit(graph))
        if images:
            log.info("Calibrating on %d image%s", len(images), "s" * (len(images) > 1))
        inputs = [network_input(exact, decode(image, exact.channels))[None] for image in images]
        with progress_bar() as progress:
            task = progress.add_task("Layers", total=len(original.kernels))
            contents = pack_model(original, recipe, inputs, eligible, partial(progress.advance, task))
        if eligible:
            log.info("Measuring %d layer%s in int8", len(eligible), "s" * (len(eligible) > 1))
            scaled = with_scales(unpacked(original, contents), eligible, inputs)
            contents |= scale_tensors(without_sensitive_layers(scaled, inputs) if fp16_layers == "auto" else scaled)
        target.check()
        write_packed(output, original.description, contents)
        written = _read_back(output)

        def compared_in(precision: str) -> Comparison:
            with closing(runner_of_graph(written, output.stem, device=device, precision=precision)) as packed:
                return compare(exact, packed, unseen or images)

        comparison = compared_in("fp32" if checked_in == "int8" else checked_in)
        int8 = None
        if written.calibration:
            left = sorted(
                graph.nodes[index].layer for index in eligible_nodes(graph) if index not in written.calibration
            )
            int8 = Int8Report(int8_share(written), left, compared_in("int8"))

    sizes = (
        output.stat().st_size,
        sum(path.stat().st_size for path in (source, *outline.stored.data_files)),
        mean_bits(original, contents),
    )
    print_report(Report(output, *sizes, len(images), len(unseen), exact.task, comparison, int8), as_json)
