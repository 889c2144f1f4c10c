"""Running several weights files of one cfg over a data set, with each image decoded once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from darkserve.errors import ImageError, ModelError, OptionError
from darkserve.evaluation.darknet_order import Listed, Lister
from darkserve.evaluation.dataset import Dataset, DatasetError
from darkserve.evaluation.running import check_results
from darkserve.formats.locate import files_in
from darkserve.media.decode import decode, naming
from darkserve.model import Model
from darkserve.runtime.runner import Runner
from darkserve.system.resources import usable_cores

CHUNK_BYTES = 512 << 20  # of decoded images. Each checkpoint is loaded once for each such chunk.


def find_checkpoints(given: Sequence[Path]) -> list[Path]:
    """The files, and each folder's .weights files or else its .onnx files, each once."""
    found: dict[Path, Path] = {}
    for path in given:
        if not path.exists():
            raise ModelError(f"{path} does not exist")
        files = (files_in(path, ".weights") or files_in(path, ".onnx")) if path.is_dir() else [path]
        if not files:
            raise OptionError(f"--weights: {path} holds no .weights file, and no .onnx file")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def open_first(load: Callable[[Path], Runner], checkpoints: Sequence[Path]) -> Runner:
    """With the first that loads: one that had diverged must not stop the others."""
    errors = []
    for path in checkpoints:
        try:
            return load(path)
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def detect_with_each(
    runner: Runner,
    checkpoints: Sequence[Path],
    dataset: Dataset,
    lister: Lister,
    advance: Callable[[int], None],
) -> tuple[dict[Path, list[Listed]], list[str]]:
    """The detections of each checkpoint that can be used, and why the others cannot. It changes the runner."""
    runner.defaults = lister.options
    model = Model(runner)
    left_out = []
    found: dict[Path, list[Listed]] = {path: [] for path in checkpoints}
    for chunk in _decoded_chunks(dataset, runner.channels):
        for path, results in list(found.items()):
            try:
                model.load_weights(path)
                if results and results[0].model_version != model.version:
                    raise ModelError(f"{path} changed during the run, as training does to its newest checkpoint")
                for start in range(0, len(chunk), 32):
                    batch = model.detect_batch(chunk[start : start + 32])
                    results += map(lister.finish, batch)
                    advance(len(batch))
            except ModelError as error:
                left_out.append(str(error) if str(path) in str(error) else f"{path}: {error}")
                del found[path]
        chunk.clear()
    if not found:
        raise ModelError("\n".join(left_out))
    for results in found.values():
        check_results(dataset, results)
    return found, left_out


def _decoded_chunks(dataset: Dataset, channels: int) -> Iterator[list[np.ndarray]]:
    def read(path: Path) -> np.ndarray:
        try:
            return decode(path, channels)
        except ImageError as error:
            raise DatasetError(naming(path, error)) from None

    paths = [sample.image for sample in dataset.samples]
    threads = min(usable_cores(), 16)
    chunk: list[np.ndarray] = []
    held = 0
    with ThreadPoolExecutor(threads, "decode") as pool:
        for start in range(0, len(paths), threads):
            decoded = list(pool.map(read, paths[start : start + threads]))
            chunk += decoded
            held += sum(pixels.nbytes for pixels in decoded)
            if held >= CHUNK_BYTES or start + threads >= len(paths):
                yield chunk
                chunk = []
                held = 0
