"""The served models' files: finding them, reading them, and noticing that they have changed."""

import math
import os
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from darkserve.errors import ModelError, OptionError
from darkserve.formats.loader import HostModel, read_model, weights_file
from darkserve.formats.locate import ModelFiles, locate_main_file, locate_model, model_name, models_in, with_other_files
from darkserve.formats.settings import FILE_NAME
from darkserve.serve.settings import Settings

Stamp = set[tuple[Path, int, int, int]]


class ModelOnDisk:
    """One served model's files."""

    def __init__(self, name: str, model: str | None, settings: Settings, required: bool) -> None:
        self.name = name
        self.required = required  # named on the command line, so the server does not start without it
        self.path = Path(model) if model and os.path.lexists(model) else None  # None for a shipped model
        self.retry_at = math.inf  # for another read, though no file has changed
        self.retry_pause = 0.0
        self._model = model
        self._settings = settings
        self._ahead: Future[HostModel] | None = None
        self._last_present = time.monotonic()
        self.forget_files()

    def forget_files(self) -> None:
        self._files: ModelFiles | None = None  # once they have been read, the choice holds
        self._wanted: list[Path | None] = []  # by darkserve.toml, whether or not they exist yet
        self._tried: Stamp | None = None  # the files as they were at the last read, good or bad
        self._seen: Stamp | None = None

    def has_changed(self) -> bool:
        """Whether the files have changed since the last read, and have been at rest since the last call."""
        earlier = self._seen
        self._seen = self._stamp()
        return earlier == self._seen != self._tried

    def seconds_away(self) -> float:
        if self.path is None or os.path.exists(self.path):  # noqa: PTH110 (Path.exists raises for some faults)
            self._last_present = time.monotonic()
        return time.monotonic() - self._last_present

    def _stamp(self, files: ModelFiles | None = None) -> Stamp:
        paths: list[Path | None] = [*self._wanted, self._settings.weights, self._settings.names]
        files = files or self._files
        if files:
            names = files.names or files.path.with_suffix(".names")
            paths += [files.path, files.weights, names, files.path.with_name(FILE_NAME)]
        elif self.path:
            with suppress(OSError):
                paths += [*self.path.glob("*"), *self.path.glob("backup/*")]
                paths += [self.path, self.path.with_suffix(".weights")] if self.path.is_file() else []
        return _stamp_of(paths)

    def read_ahead(self) -> None:
        """Begins the next `read` in the background."""
        self._ahead = ThreadPoolExecutor(1, "read").submit(self._read)

    def read(self) -> HostModel:
        ahead = self._ahead
        self._ahead = None
        return ahead.result() if ahead else self._read()

    def _locate(self) -> ModelFiles:
        """Finds the files. One that has been chosen stays chosen, until darkserve.toml names another."""
        self._tried = self._stamp()
        files = locate_main_file(self._model)
        named = files.settings.paths
        self._wanted = [files.path.parent / path.replace("\\", "/") for path in named.values()]
        self._tried = self._stamp()
        weights = self._settings.weights
        names = self._settings.names
        chosen = self._files
        if chosen and chosen.path == files.path:
            if named.get("weights") == chosen.settings.paths.get("weights"):
                weights = chosen.weights
            if named.get("names") == chosen.settings.paths.get("names"):
                names = chosen.names
        files = with_other_files(files, weights, names)
        return replace(files, name=self.name, weights=weights_file(files))

    def _read(self, tries: int = 3) -> HostModel:
        settings = self._settings
        files = self._locate()
        before = self._stamp(files)
        model = read_model(files, precision=settings.precision, size=settings.size, class_map=settings.class_map)
        if not model.labels.names:
            raise ModelError(f"{files.path} neither detects nor classifies, so there is nothing to serve")
        if self._stamp(files) != before:
            if tries == 1:
                raise ModelError(f"The files of {self.name} keep changing while they are read")
            return self._read(tries - 1)  # what was read may be half old and half new
        second = model.defaults.then
        if second and os.path.exists(second):  # noqa: PTH110 (Path.exists raises for some faults)
            model = replace(model, defaults=model.defaults.updated({"then": model_name(Path(second))}))
        self._files = files
        self._wanted += model.paths
        known = {path for path, *_ in before}
        self._tried = before | _stamp_of(path for path in model.paths if path not in known)
        return model


def _stamp_of(paths: Iterable[Path | None]) -> Stamp:
    stamp = set()
    for path in filter(None, paths):
        with suppress(OSError, ValueError):
            status = path.stat()
            stamp.add((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return stamp


def in_folder(settings: Settings) -> list[ModelOnDisk]:
    """One for each model of --models."""
    models = models_in(settings.models_folder) if settings.models_folder else []
    return [ModelOnDisk(model_name(path), str(path), settings, required=False) for path in models]


def find_models(settings: Settings) -> list[ModelOnDisk]:
    """All that there is to serve, the default model first if the flags fix one. No weights are read."""
    named: tuple[str | None, ...] = settings.models or (() if settings.models_folder else (None,))
    if settings.models_folder and not settings.models_folder.is_dir():
        raise OptionError(f"--models takes a folder of model folders, and {settings.models_folder} is no folder")
    models = [ModelOnDisk(locate_model(model)[0], model, settings, required=True) for model in named]
    models += in_folder(settings)
    names = [on_disk.name for on_disk in models]
    if not names and not settings.watch:
        raise OptionError(
            f"{settings.models_folder} has no subfolder, ONNX file or packed file. For one model, drop --models"
        )
    for name in {name for name in names if names.count(name) > 1}:
        raise OptionError(f"Two models are called {name}. Rename the folder or the cfg of one")
    if (settings.weights or settings.names or settings.class_map) and (len(names) > 1 or settings.models_folder):
        raise OptionError("--weights, --names and --map go with one MODEL. Give each of several its darkserve.toml")
    if settings.default_model and settings.default_model not in names:
        raise OptionError(f"--default-model is {settings.default_model!r}, but the models are {', '.join(names)}")
    return sorted(models, key=lambda on_disk: on_disk.name != settings.default_model)
