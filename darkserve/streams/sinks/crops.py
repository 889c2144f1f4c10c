"""The images of `--save-crops`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from darkserve.errors import OptionError
from darkserve.media.inputs import Inputs
from darkserve.media.signature import DRAWING, is_drawing, signed_image
from darkserve.results import Detections
from darkserve.streams.pictures import Picture
from darkserve.streams.sinks.names import distinct_names, safe_stem
from darkserve.system.outputs import Output, Outputs, failure_text, output_folder


class Crops:
    """LABEL/STEM_N.jpg for an image's Nth box; for a video's, LABEL/STEM@FRAME_N.jpg."""

    def __init__(self, folder: Path, inputs: Inputs, labels: Sequence[str], outputs: Outputs) -> None:
        self._folder = output_folder("--save-crops", folder)
        self._outputs = outputs
        stems = inputs.stems()
        self._stems = _distinct_stems(stems[: len(inputs.files)])
        if inputs.streams:  # what a camera once showed cannot be made again
            earlier = [path.name.partition("@")[0] for path in folder.glob("*/*@*.jpg")]
            self._stems += _distinct_stems(stems[len(inputs.files) :], [*self._stems, *earlier])
        names = list(dict.fromkeys(labels))
        self._subfolders = dict(zip(names, _distinct_stems(names), strict=True))

    def write(self, picture: Picture, pixels: np.ndarray, found: Detections) -> list[str]:
        """Returns why it could not, if so. May be called from several threads."""
        stem = self._stems[picture.input] + ("" if picture.frame is None else f"@{picture.frame:06d}")
        problems = []
        for number, (label, crop) in enumerate(zip(found.labels, found.crops(pixels), strict=True), 1):
            path = self._folder / self._subfolders[label] / f"{stem}_{number}.jpg"
            try:
                if self._outputs.is_input(path) or self._outputs.is_claimed(path):
                    raise OptionError(f"--save-crops would overwrite {path}, which is an input or another output")
                path.parent.mkdir(exist_ok=True)
                output = Output("--save-crops", path, is_drawing, self._outputs.overwrite)
                output.write(signed_image(crop, ".jpg", DRAWING))
            except OptionError as error:
                problems.append(str(error))
            except (OSError, ValueError) as error:
                problems.append(failure_text(path, error))
        return problems


def _distinct_stems(texts: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    names = distinct_names([f"{safe_stem(text)}.jpg" for text in texts], [f"{stem}.jpg" for stem in taken])
    return [name.removesuffix(".jpg") for name in names]
