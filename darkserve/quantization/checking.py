"""How far a packed model's answers are from the original's."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkserve.bench.subject import bench_pixels, network_input
from darkserve.evaluation.agreement import NEARLY, agreement
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.runtime.runner import Runner

_POOR_AGREEMENT = 0.9
_POOR_OUTPUT_ERROR = 0.1
_ENOUGH_ANSWERS = 20


class Comparison(NamedTuple):
    output_error: float  # relative, in the L2 norm
    agreement: float | None  # of the confident boxes, or of a classifier's best class
    answers: int  # how many of those there were

    @property
    def poor(self) -> bool:
        if self.agreement is not None and self.answers >= _ENOUGH_ANSWERS:
            return self.agreement < _POOR_AGREEMENT
        return not self.output_error <= _POOR_OUTPUT_ERROR


def compare(original: Runner, packed: Runner, images: Sequence[Path | None]) -> Comparison:
    """With no images, on the sample that ships with darkserve."""
    error = norm = 0.0
    found: tuple[list, list] = [], []
    for image in images or [None]:
        pixels = bench_pixels(image, original.channels if original.task else 3)
        x = network_input(original, pixels)[None]
        for exact, rounded in zip(original.forward(x), packed.forward(x), strict=True):
            error += np.square(exact - rounded, dtype=float).sum()
            norm += np.square(exact, dtype=float).sum()
        for runner, answers in zip((original, packed), found, strict=True):
            if runner.task == "detect":
                answers += runner.run([pixels], DetectOptions(threshold=NEARLY))
            elif runner.task == "classify":
                answers.append(runner.run([pixels], ClassifyOptions(top=1))[0].class_ids[0])
    output_error = float(np.sqrt(error / (norm or 1)))
    if original.task == "detect":
        share, boxes, _ = agreement(*found)
        return Comparison(output_error, share, boxes)
    return Comparison(output_error, float(np.equal(*found).mean()) if found[0] else None, len(found[0]))
