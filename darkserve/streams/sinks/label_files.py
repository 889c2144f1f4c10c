"""The .txt files of `--save-labels`."""

from pathlib import Path

from darkserve.errors import OptionError
from darkserve.formats.darknet.output import label_path, label_text
from darkserve.results import Detections
from darkserve.system.outputs import Identity, Output, Outputs, failure_text, identity


class LabelFiles:
    """They cannot be signed, so one that exists may be someone's ground truth."""

    def __init__(self, outputs: Outputs, overwrite: bool) -> None:
        self._outputs = outputs
        self._overwrite = overwrite
        self._written: dict[Identity | None, Identity | None] = {}  # the image of each label file

    def write(self, found: Detections, source: str) -> list[str]:
        """Returns why it wrote nothing, if so."""
        path = label_path(Path(source))
        if self._outputs.is_input(path) or self._outputs.is_claimed(path):
            return [f"{source}: no labels written, since {path} is an input or another output"]
        existing = identity(path)
        if existing and existing in self._written:
            given_twice = self._written[existing] == identity(source)
            return [] if given_twice else [f"{source}: no labels written, since another image of that name has {path}"]
        if existing and not self._overwrite:
            return [f"{path} exists and is kept; --overwrite-labels replaces it"]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            Output("--save-labels", path, None, self._overwrite).write(label_text(found).encode())
        except (OSError, OptionError) as error:
            return [failure_text(path, error)]
        self._written[identity(path)] = identity(source)
        return []
