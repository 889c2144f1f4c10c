import json
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from darkserve.cli import flags
from darkserve.cli.eval_outputs import EvalOutputs
from darkserve.cli.eval_report import Report, print_report
from darkserve.cli.outputs import Overwrite, find_model_paths
from darkserve.cli.progress import progress_bar
from darkserve.engines.choose import choose_precision, require_calibration
from darkserve.errors import OptionError
from darkserve.evaluation.agreement import agreement
from darkserve.evaluation.checkpoints import detect_with_each, find_checkpoints, open_first
from darkserve.evaluation.darknet_order import Listed, Lister
from darkserve.evaluation.dataset import Dataset
from darkserve.evaluation.report import Criteria, Evaluation, unscored
from darkserve.evaluation.running import (
    check_paths,
    detect_all,
    images_per_second,
    read_dataset,
    require_labels,
)
from darkserve.formats.loader import open_runner
from darkserve.options import DetectOptions, chosen_precision
from darkserve.runtime.runner import Runner
from darkserve.system.outputs import Outputs

log = logging.getLogger(__name__)

_detection = partial(typer.Option, rich_help_panel="Detection")
_scoring = partial(typer.Option, rich_help_panel="Scoring")
_output = partial(typer.Option, rich_help_panel="Output")


def _parse_precisions(compare: str | None, single: str | None) -> list[str | None]:
    """A comparison always starts with fp32, by which the others are judged."""
    if compare is None:
        return [single]
    named = [choose_precision(word) for word in compare.split(",") if word.strip()]
    precisions: list[str | None] = list(dict.fromkeys(["fp32", *named]))
    if len(precisions) < 2:
        raise OptionError("--compare takes the precisions to set beside fp32, such as fp32,fp16")
    if single and choose_precision(single) not in precisions:
        raise OptionError(f"--compare lists all the precisions to run, so add {single} there")
    return precisions


@dataclass
class _Runs:
    """The runs over one data set, in the order in which they are reported."""

    dataset: Dataset
    labels: tuple[str, ...]
    criteria: Criteria
    chosen: dict[str, Any]  # the detection options of the flags
    scored: dict[str, Evaluation] = field(default_factory=dict)
    reports: list[Report] = field(default_factory=list)

    def run(self, runner: Runner) -> list[Listed]:
        precision = runner.engine.precision
        lister = Lister(runner, self.chosen)
        with progress_bar() as progress:
            task = progress.add_task(precision, total=len(self.dataset.samples))
            found = detect_all(runner, self.dataset, lister, partial(progress.advance, task))
        if self.dataset.labelled:
            self.scored[precision] = Evaluation(self.dataset, found, self.labels, precision, self.criteria)
        self.reports.append(self.scored[precision].to_dict() if self.scored else unscored(found, precision))
        return found

    def compare(self, runner: Runner, others: list[Callable[[], Runner]]) -> None:
        """Each is loaded once the one before is closed."""
        baseline: list[Listed] = []
        for load in [lambda: runner, *others]:
            with closing(load()) as current:
                found = self.run(current)
                baseline = baseline or found
                share, boxes, change = agreement(baseline, found)
                rate = images_per_second(current, self.dataset, self.chosen)
            self.reports[-1].update(agreement=share, agreement_boxes=boxes, score_change=change, images_per_s=rate)

    def rank(self, runner: Runner, checkpoints: list[Path]) -> list[str]:
        """Gives the reasons why any were left out."""
        precision = runner.engine.precision
        lister = Lister(runner, self.chosen)
        with progress_bar() as progress:
            task = progress.add_task(precision, total=len(self.dataset.samples) * len(checkpoints))
            found, left_out = detect_with_each(
                runner, checkpoints, self.dataset, lister, partial(progress.advance, task)
            )
        runs = {path: Evaluation(self.dataset, found[path], self.labels, precision, self.criteria) for path in found}
        for rank, path in enumerate(sorted(runs, key=lambda path: (-runs[path].darknet_map, -runs[path].ap)), 1):
            self.scored[f"{rank}. {path.stem[-24:]}"] = runs[path]
            self.reports.append({"rank": rank, "weights": str(path), **runs[path].to_dict()})
        return left_out


def eval(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=flags.MODEL_HELP)],
    source: Annotated[
        Path, typer.Argument(metavar="DATASET", help="A COCO .json, a .data file, a data.yaml, a list, or a folder.")
    ],
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to look first for the images.")] = None,
    compare: Annotated[str | None, typer.Option(help="Precisions to set side by side: fp32,fp16,int8.")] = None,
    threshold: Annotated[float, _scoring(help="The score at which TP, FP and FN are counted.")] = Criteria.threshold,
    iou: Annotated[float, _scoring(help="The overlap for those counts and Darknet's mAP.")] = Criteria.iou,
    points: Annotated[int, _scoring(help="Recalls at which Darknet's mAP is read: 11, 101, or 0 for all.")] = 0,
    out: Annotated[Path | None, _output(metavar="FILE.json", help="Write the detections as COCO results.")] = None,
    plot: Annotated[Path | None, _output(metavar="FILE.png", help="Draw precision against recall.")] = None,
    confusion: Annotated[Path | None, _output(metavar="FILE.png", help="Draw the confusion matrix.")] = None,
    mistakes: Annotated[Path | None, _output(metavar="DIR", help="Draw the images with the most mistakes.")] = None,
    overwrite: Overwrite = False,
    as_json: flags.Json = False,
    nms: Annotated[
        float | None, _detection(help="The overlap limit; 0 turns NMS off.", show_default="the model's")
    ] = None,
    letterbox: Annotated[bool | None, _detection(help="Keep the aspect ratio.", show_default="the model's")] = None,
    tile: Annotated[str | None, _detection(help="Also search tiles: auto, or a side in pixels.")] = None,
    device: flags.Device = "auto",
    precision: flags.Precision = None,
    half: flags.Half = False,
    size: flags.Size = None,
    weights: flags.Checkpoints = None,
    names: flags.Names = None,
    class_map: flags.ClassMap = None,
) -> None:
    """Score a detector on labelled images: COCO's AP, and Darknet's mAP and counts."""
    criteria = Criteria(threshold, iou, points)
    chosen = {"nms": nms, "letterbox": letterbox, "tile": tile}
    DetectOptions().updated(chosen)  # a bad value is refused before the model loads
    first, *others = _parse_precisions(compare, chosen_precision(precision, half))
    checkpoints = find_checkpoints(weights or [])
    ranking = len(checkpoints) > 1 or any(map(Path.is_dir, weights or []))
    if ranking and compare:
        raise OptionError("--compare takes one weights file. Rank the weights first")
    if out and (compare or ranking):
        raise OptionError("--out writes the detections of one run, so it cannot go with --compare or several weights")
    check_paths(source, images)

    one = next(iter(checkpoints), None)
    load = partial(open_runner, model, names=names, device=device, size=flags.parse_size(size), class_map=class_map)
    inputs = [source, *checkpoints, *find_model_paths(model, one, names, class_map)]
    files = EvalOutputs(Outputs(overwrite, inputs), out, plot, confusion, mistakes)
    runner = open_first(partial(load, precision=first), checkpoints) if ranking else load(one, precision=first)
    with closing(runner):
        runner.require("detect")
        for later in others:  # now, and not after a run over the whole data set
            require_calibration(runner.graph, later, runner.name)
        dataset = read_dataset(source, runner.labels, images)
        if files.need_labels or not compare:
            require_labels(dataset, source)
        files.add_dataset(dataset)
        runs = _Runs(dataset, runner.labels.names, criteria, chosen)
        found = []
        left_out = []
        if ranking:
            left_out = runs.rank(runner, checkpoints)
        elif compare:
            runs.compare(runner, [partial(load, one, precision=later) for later in others])
        else:
            found = runs.run(runner)

    if as_json:
        print("\n".join(map(json.dumps, runs.reports)))
    else:
        print_report(runs.reports, len(runs.labels))
    files.write_detections(dataset, found)
    if files.need_labels:
        files.write_pictures(dataset, runs.scored, runs.labels)
    for why in left_out:
        log.warning("Left out of the ranking: %s", why)
    if left_out:
        raise typer.Exit(2)
