from contextlib import closing
from typing import Annotated

import typer

from darkserve.cli import flags
from darkserve.cli.model_flags import ModelFlags
from darkserve.cli.result_text import classification_text
from darkserve.cli.running import InputArguments, Report, require_some, run_through
from darkserve.errors import OptionError
from darkserve.media.inputs import find_inputs
from darkserve.options import ClassifyOptions, parse_count
from darkserve.results import Classification
from darkserve.streams.json_lines import json_line
from darkserve.streams.pictures import PictureResult
from darkserve.streams.pipeline import Pipeline


def classify(
    arguments: InputArguments = None,
    model: flags.Model = None,
    top: Annotated[int, typer.Option(help="How many classes to give.")] = 5,
    as_json: flags.Json = False,
    device: flags.Device = "auto",
    precision: flags.Precision = None,
    half: flags.Half = False,
    size: flags.Size = None,
    weights: flags.Weights = None,
    names: flags.Names = None,
    class_map: flags.ClassMap = None,
) -> None:
    """Give the likeliest classes of images, or of the frames of videos."""
    if model is None:
        raise OptionError("classify needs a model: give --model, or set DARKSERVE_MODEL")
    options = ClassifyOptions(top=parse_count("--top", top))
    describe = json_line if as_json else classification_text

    def report(answer: PictureResult[Classification]) -> Report:
        return Report(describe(answer), is_live=answer.picture.timestamp is not None)

    inputs = find_inputs(arguments or [])
    require_some(inputs)
    model_flags = ModelFlags(model, weights, names, class_map, device, precision, half, size)
    with closing(model_flags.open()) as runner:
        runner.require("classify")
        status = run_through(Pipeline(runner, options, report, side_by_side=True), inputs)
    raise typer.Exit(status)
