"""The files that `darkserve eval` writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from darkserve.errors import OptionError
from darkserve.evaluation.confusion_picture import draw_confusion
from darkserve.evaluation.counts import confusion, mistakes_by_image
from darkserve.evaluation.dataset import Dataset
from darkserve.evaluation.mistakes_picture import draw_mistakes
from darkserve.evaluation.plot import plot_curves
from darkserve.evaluation.report import WORST_IMAGES, Evaluation
from darkserve.evaluation.results_file import is_results_file, write_results
from darkserve.media.signature import PLOT, is_plot, signed_image
from darkserve.results import Detections
from darkserve.system.outputs import Output, Outputs, Recogniser


class EvalOutputs:
    """Each is claimed before the run, so that a refusal costs no time."""

    def __init__(
        self, outputs: Outputs, out: Path | None, plot: Path | None, matrix: Path | None, mistakes: Path | None
    ) -> None:
        self._outputs = outputs
        self._folder = mistakes
        self._results = self._claim("--out", out, ".json", is_results_file)
        self._plot = self._claim("--plot", plot, ".png", is_plot)
        self._matrix = self._claim("--confusion", matrix, ".png", is_plot)
        self._mistakes: list[Output] = []
        self.need_labels = bool(plot or matrix or mistakes)

    def add_dataset(self, dataset: Dataset) -> None:
        self._outputs.protect([*dataset.files, *(sample.image for sample in dataset.samples)])
        if not self._folder:
            return
        for top in filter(Path.is_dir, dataset.files):
            if self._folder.resolve().is_relative_to(top.resolve()):
                raise OptionError(f"--mistakes lies inside {top}, so its pictures would join the data set")
        self._folder.mkdir(parents=True, exist_ok=True)
        paths = (self._folder / f"mistakes-{rank:02}.jpg" for rank in range(1, WORST_IMAGES + 1))
        self._mistakes = [self._outputs.claim("--mistakes", path, is_plot) for path in paths]

    def write_detections(self, dataset: Dataset, found: Sequence[Detections]) -> None:
        if self._results:
            with self._results.open() as file:
                write_results(file, dataset, found)

    def write_pictures(self, dataset: Dataset, runs: Mapping[str, Evaluation], labels: Sequence[str]) -> None:
        """The curves are of several runs; the other pictures, of the first."""
        first = next(iter(runs.values()))
        if self._plot:
            curves = plot_curves({name: run.scores for name, run in runs.items()}, labels)
            self._plot.write(signed_image(curves, ".png", PLOT))
        if self._matrix:
            title = "At threshold {threshold:g} and IoU {iou:g}".format_map(first.counts)
            picture = draw_confusion(confusion(first.outcome, first.counts["iou"]), labels, title)
            self._matrix.write(signed_image(picture, ".png", PLOT))
        worst = mistakes_by_image(first.outcome)
        for output, (number, _, _) in zip(self._mistakes, worst, strict=False):
            picture = draw_mistakes(dataset.samples[number].image, number, first.outcome, labels)
            output.write(signed_image(picture, ".jpg", PLOT))
        for output in self._mistakes[len(worst) :]:
            if is_plot(output.path):  # an earlier run's would pass for this one's
                output.path.unlink()

    def _claim(self, flag: str, path: Path | None, suffix: str, is_ours: Recogniser) -> Output | None:
        if path and path.suffix.lower() != suffix:
            raise OptionError(f"{flag} takes the name of a {suffix} file, not {path}")
        return self._outputs.claim(flag, path, is_ours) if path else None
