"""The flags that name a model and say how it runs, taken together."""

from dataclasses import dataclass
from pathlib import Path

from darkserve.cli import flags
from darkserve.cli.outputs import find_model_paths
from darkserve.formats.loader import open_runner, open_second
from darkserve.options import chosen_precision
from darkserve.runtime.runner import Runner


@dataclass(frozen=True)
class ModelFlags:
    model: str | None
    weights: Path | None
    names: Path | None
    class_map: Path | None
    device: str
    precision: str | None
    half: bool
    size: str | None

    def paths(self) -> list[Path | None]:
        """The model's files, which no output may replace."""
        return find_model_paths(self.model, self.weights, self.names, self.class_map)

    def open(self) -> Runner:
        return open_runner(
            self.model,
            self.weights,
            self.names,
            device=self.device,
            precision=chosen_precision(self.precision, self.half),
            size=flags.parse_size(self.size),
            class_map=self.class_map,
        )

    def open_second(self, first: Runner, model: str) -> Runner:
        """The model of `--then`. Of these flags, only the device and the precision apply to it."""
        return open_second(model, first, self.model, chosen_precision(self.precision, self.half))
