import logging
import math
from contextlib import closing
from pathlib import Path
from typing import Annotated, get_args

import typer

from darkserve.bench.subject import Subject, prepare, weights_at_hand
from darkserve.bench.timing import Measurement, Reference, measure
from darkserve.cli import flags
from darkserve.cli.bench_report import print_json, print_text
from darkserve.cli.outputs import Overwrite, model_paths
from darkserve.engines.choose import choose_device, choose_precision, is_gpu
from darkserve.engines.engine import Precision
from darkserve.errors import OptionError
from darkserve.formats.loader import runner_of_graph
from darkserve.formats.locate import locate
from darkserve.options import chosen_precision, parse_count
from darkserve.system.outputs import Outputs
from darkserve.system.terminal import printable

log = logging.getLogger(__name__)

DEFAULT_MODEL = "yolov4-tiny"
LARGEST_BATCH = 1024


def _parse_batches(text: str) -> list[int]:
    batches = sorted({parse_count("--batch", word) for word in text.split(",")})
    if batches[-1] > LARGEST_BATCH:
        raise OptionError(f"--batch must be {LARGEST_BATCH} at most, not {text}")
    return batches


def _measure_all(
    subject: Subject, device: str, precisions: list[str], batches: list[int], seconds: float, check: bool, layers: bool
) -> list[Measurement]:
    reference = Reference(subject.graph) if check else None
    rows: dict[tuple[int, str], Measurement] = {}
    for precision in precisions:
        with closing(runner_of_graph(subject.graph, subject.name, device=device, precision=precision)) as runner:
            for batch in batches:
                key = (batch, runner.engine.precision)
                if key not in rows:  # an old card answers fp16 with fp32
                    log.info("Timing %s at batch %d", runner.engine.precision, batch)
                    rows[key] = measure(runner, subject, batch, seconds, reference, layers)
    for (batch, precision), row in rows.items():
        widest = rows.get((batch, "fp32")) or rows.get((batch, "fp16"))
        if widest and widest.precision != precision:
            row.speed_up = widest.forward_ms / row.forward_ms
    return sorted(rows.values(), key=lambda row: (row.batch, get_args(Precision).index(row.precision)))


def bench(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=flags.MODEL_HELP)] = None,
    batch: Annotated[str | None, typer.Option(help="Batch sizes.", show_default="1,32 on a GPU, else 1")] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="In place of a 640x480 sample.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare with NumPy; exit with 1 on a fail.")] = False,
    layers: Annotated[bool, typer.Option("--layers", help="Give each kernel's time, TFLOP/s and GB/s.")] = False,
    seconds: Annotated[
        float | None, typer.Option(help="How long to sustain each rate.", show_default="1, or 10 with --url")
    ] = None,
    save_weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the seeded weights for the image, and time nothing.")
    ] = None,
    overwrite: Overwrite = False,
    url: Annotated[str | None, typer.Option(help="Time a running server instead.")] = None,
    connections: Annotated[int | None, typer.Option(min=1, help="With --url.", show_default="16")] = None,
    as_json: flags.Json = False,
    device: flags.Device = "auto",
    precision: flags.Precision = None,
    half: flags.Half = False,
    size: flags.Size = None,
    weights: flags.Weights = None,
    names: flags.Names = None,
    class_map: flags.ClassMap = None,
) -> None:
    """Time a model (yolov4-tiny by default), with seeded weights if it has none.

    --half times fp32 beside fp16, and --precision int8 times fp16 beside int8.
    """
    if seconds is not None and not 0 < seconds < math.inf:
        raise OptionError(f"--seconds must be more than 0, not {seconds}")
    if url is not None:
        if model or batch or check or layers or save_weights:
            raise OptionError("--url takes no MODEL, --batch, --check, --layers or --save-weights")
        from darkserve.cli.bench_url import bench_url

        bench_url(url, image, connections or 16, seconds or 10, as_json)
        return
    if connections is not None:
        raise OptionError("--connections goes with --url")
    device = choose_device(device)
    batches = _parse_batches(batch or ("1,32" if is_gpu(device) else "1"))
    files = locate(flags.model_or_default(model) or DEFAULT_MODEL, weights, names)
    if save_weights:
        Outputs(overwrite, model_paths(files, names, class_map, image)).claim("--save-weights", save_weights)
    chosen = choose_precision(chosen_precision(precision, half), files.settings.precision)
    own_weights = None if save_weights else weights_at_hand(files)
    subject = prepare(files, own_weights, image, flags.parse_size(size), class_map, device, chosen)
    if subject.seeded:
        log.info("%s: using seeded weights, which serve for timing but detect nothing real", subject.name)
        if save_weights:
            subject.seeded.write(save_weights)
            print(printable(str(save_weights)))
            return
    # The smaller workspace first, since a device's workspace only grows.
    precisions: list[str] = [chosen, "fp32"] if half else [chosen, "fp16"] if chosen == "int8" else [chosen]
    rows = _measure_all(subject, device, precisions, batches, seconds or 1, check, layers)
    if as_json:
        print_json(rows)
    else:
        _, height, width = subject.graph.input_shape
        print_text(rows, f"{printable(subject.name)}, {width}x{height}, {subject.graph.flops / 1e9:.3g} GFLOPs")
    raise typer.Exit(int(any(row.check and not row.check.passed for row in rows)))
