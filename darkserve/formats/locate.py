"""From what a user calls a model to its files."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from darkserve.errors import ModelError
from darkserve.formats.darknet.side_files import TOOLS_NAMES_FILES, is_data_file, read_data
from darkserve.formats.settings import FILE_NAME, Settings, read_settings
from darkserve.formats.text import find_mentioned, quoted, suggestion

log = logging.getLogger(__name__)

BUILT_IN = "codes"

# A wheel holds cfg/ and models/ inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).resolve().parent.parent
_ROOT = _PACKAGE if (_PACKAGE / "cfg").is_dir() else _PACKAGE.parent

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


# darkserve reads the first three. It knows the others only to say what to use in their place.
Format = Literal["darknet", "packed", "onnx", "checkpoint", "converted"]

# Of a folder's files, those with the earliest of these endings are its model.
_SUFFIXES: dict[str, Format] = {
    ".cfg": "darknet",
    ".safetensors": "packed",
    ".onnx": "onnx",
    **dict.fromkeys([".pt", ".pth", ".torchscript"], "checkpoint"),
    **dict.fromkeys([".engine", ".trt", ".plan", ".tflite", ".mlmodel", ".rknn", ".hef"], "converted"),
}


@dataclass(frozen=True)
class ModelFiles:
    name: str
    path: Path  # the main file: a cfg, or a file that holds all of the model
    weights: Path | None  # None if a cfg's are not found
    names: Path | None  # None leaves them to the model's own file, or to a guess
    settings: Settings  # darkserve.toml's
    shipped: bool = False  # the cfg was found by its name

    def possible_inputs(self) -> list[Path | None]:
        """Every file that reading the model may open."""
        names = [self.names] if self.names else [find_names(self.path), *guess_names(self.path)]
        return [self.path, self.weights, *names, self.settings.source, self.settings.class_map]


def format_of(path: Path) -> Format:
    """By the file's first bytes, since it may have any name, or else by its ending."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(10)
            if start[4:] == b'\0\0\0\0{"':  # an 8-byte length, and a JSON object
                return "packed"
            if re.match(rb"\x08[\x03-\x1f]\x12", start):  # the format's version, and then the producer
                return "onnx"
    return _SUFFIXES.get(path.suffix.lower(), "darknet")


def as_path(path: AnyPath) -> Path:
    return Path(os.fsdecode(path))


def model_name(path: Path) -> str:
    """What the model in a folder or file is called. Bytes that are not UTF-8 are spelt out, as in `caf\\xe9`."""
    name = Path(os.path.abspath(path)).name if path.is_dir() else path.stem  # noqa: PTH100 (a link keeps its own name)
    return os.fsencode(name).decode(errors="backslashreplace")


def refuse_data_file(path: Path, role: str) -> None:
    """Darknet's own commands take the .data file first, and darknet.py takes it second."""
    if is_data_file(path):
        raise ModelError(
            f"{path} is a Darknet .data file, not {role}. Give the cfg as the model, with `--weights FILE.weights "
            f"--names {path}`; in Python, darkserve.load(cfg, weights, names={str(path)!r}). "
            f"To score its images, run `darkserve eval MODEL {path}`."
        )


def shipped_cfgs() -> dict[str, Path]:
    """The cfgs that may be given by name."""
    return {cfg.stem: cfg for folder in ("cfg", f"models/{BUILT_IN}") for cfg in files_in(_ROOT / folder, ".cfg")}


def locate_model(model: AnyPath | None) -> tuple[str, Path]:
    """A model's name and its main file."""
    given = BUILT_IN if model is None else os.fsdecode(model)
    if model is None or not os.path.exists(given):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        shipped = shipped_cfgs()
        if (name := given.removesuffix(".cfg")) in shipped:
            return name, shipped[name]
        raise ModelError(
            f"There is no model {given!r}: it is no file or folder, and none of {', '.join(shipped)}."
            f"{suggestion(name, shipped)}"
        )
    path = Path(given)
    if not path.is_dir():
        refuse_data_file(path, "a model")
        return model_name(path), path
    found = next(filter(None, (files_in(path, suffix) for suffix in _SUFFIXES)), [])
    if not found:
        raise ModelError(f"{path} holds no .cfg, .onnx or packed file")
    if len(found) > 1:
        raise ModelError(f"{path} holds several models: {_listed(found)}. Name one.")
    return model_name(path), found[0]


def locate_main_file(model: AnyPath | None) -> ModelFiles:
    """Finds as much as a model's shapes need: its main file and darkserve.toml."""
    name, path = locate_model(model)
    shipped = model is None or not as_path(model).exists()
    return ModelFiles(name, path, None, None, _settings_beside(path), shipped)


def locate(model: AnyPath | None, weights: AnyPath | None = None, names: AnyPath | None = None) -> ModelFiles:
    """Finds a model's files. It reads only darkserve.toml and .data files."""
    return with_other_files(locate_main_file(model), weights, names)


def with_other_files(files: ModelFiles, weights: AnyPath | None, names: AnyPath | None) -> ModelFiles:
    """With the weights and names that are given, or else darkserve.toml's. Both are also sought beside a cfg."""
    path = files.path
    settings = files.settings
    weights_file = as_path(weights) if weights else settings.file("weights")
    if weights_file is None:
        weights_file = _find_weights(path) if format_of(path) == "darknet" else path
    if weights_file:
        refuse_data_file(weights_file, "weights")
    names_file = as_path(names) if names else settings.file("names")
    if names_file and (names_file.suffix.lower() == ".data" or is_data_file(names_file)):
        names_file = _names_of_data(names_file)  # it is what Darknet's commands take
    if names_file is None and format_of(path) == "darknet":
        names_file = find_names(path)
    return replace(files, weights=weights_file, names=names_file)


def _settings_beside(path: Path) -> Settings:
    """The darkserve.toml beside a model's main file, unless it is another model's."""
    toml = path.with_name(FILE_NAME)
    if format_of(path) == "darknet" or not toml.exists():
        return read_settings(toml)
    if cfgs := files_in(path.parent, ".cfg"):
        why = f"it belongs to {cfgs[0].name}"
    elif "weights" in (settings := read_settings(toml)).paths:
        why = "it names weights, so it belongs to a cfg"
    else:
        return settings
    log.warning("%s is not used for %s: %s. Give %s a folder of its own.", toml, path.name, why, path.name)
    return Settings()


def models_in(folder: Path) -> list[Path]:
    """The subfolders, packed files and ONNX files of a folder of models. It warns once of each other model's file."""
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "__"))]
    formats = {path: format_of(path) for path in paths if not path.is_dir()}
    models = [path for path in paths if path.is_dir() or formats[path] == "packed"]
    taken = {model_name(path): path for path in models}
    for path, kind in formats.items():
        if kind == "onnx":  # it may be another model's export, or have been packed
            first = taken.setdefault(model_name(path), path)
            if first == path:
                models.append(path)
            else:
                _warn_once(f"{first} and {path} have the same name, so only one is served. Rename one of them.")
        elif kind in ("checkpoint", "converted"):
            _warn_once(f"{path.name} is not served: {unreadable(path)}")
        elif path.suffix.lower() == ".cfg":
            _warn_once(f"{path} is not served. Put it in a subfolder, with its weights and names.")
    return sorted(models)


def unreadable(path: Path) -> str:
    """Why a checkpoint or a converted model cannot be run, and what to use."""
    if format_of(path) == "checkpoint":
        return (
            f"{path} is a PyTorch file, which only its own code can run. Export it as ONNX, and give darkserve that "
            f"file. With Ultralytics: yolo export model={path.name} format=onnx"
        )
    runtime = "TensorRT" if path.suffix.lower() in (".engine", ".trt", ".plan") else "another program"
    return f"{path} was built for {runtime}. Give darkserve the ONNX file of the same model."


@lru_cache(maxsize=4096)
def _warn_once(message: str) -> None:
    """A watched folder is listed twice a second."""
    log.warning("%s", message)


def files_in(folder: Path, suffix: str) -> list[Path]:
    # Hidden files include the ._ twins that macOS leaves on shared drives and in archives.
    return sorted(
        path for path in folder.glob("*") if path.suffix.lower() == suffix and path.name[0] != "." and path.is_file()
    )


def _only(paths: list[Path]) -> Path | None:
    return paths[0] if len(paths) == 1 else None


def _listed(paths: list[Path]) -> str:
    return ", ".join(map(str, paths))


def _find_weights(cfg: Path) -> Path | None:
    candidates = files_in(cfg.parent, ".weights") + files_in(cfg.parent / "backup", ".weights")
    for ending in ("", "_best", "_final", "_last"):
        for candidate in candidates:
            if candidate.stem == cfg.stem + ending:
                return candidate
    others = [other.stem for other in files_in(cfg.parent, ".cfg") if other.name != cfg.name]
    if not others and len(candidates) == 1:
        return candidates[0]
    unclaimed = [path for path in candidates if not any(_belongs(path, stem) for stem in others)]
    if unclaimed:
        raise ModelError(
            f"It is not clear which weights belong to {cfg}. The candidates: {_listed(unclaimed)}. "
            "Choose with --weights, or with `weights` in darkserve.toml."
        )
    return None


def _belongs(weights: Path, stem: str) -> bool:
    """Darknet names a checkpoint after its cfg, with one word or number added."""
    return stem in (weights.stem, weights.stem.rpartition("_")[0])


def find_names(model: Path) -> Path | None:
    """The names beside a model's main file that are surely its own."""
    for candidate in files_in(model.parent, ".names"):
        if candidate.stem == model.stem:
            return candidate
    data = _only(list(filter(is_data_file, files_in(model.parent, ".data"))))  # ONNX weights have that ending too
    if data and (mention := _names_mention(data)):
        if found := find_mentioned(mention, data):
            return found
        log.warning("%s: its names file %r is not found", data, mention)
    return None


def guess_names(model: Path) -> list[Path]:
    """The files beside a model's main file that may hold its names, the likeliest first."""
    beside = {path.name.lower(): path for suffix in (".txt", ".labels") for path in files_in(model.parent, suffix)}
    guesses = [_only(files_in(model.parent, ".names")), *map(beside.get, (*TOOLS_NAMES_FILES, "labels.txt"))]
    return list(filter(None, guesses))


def _names_mention(data: Path) -> str | None:
    values = read_data(data)
    return values.get("names") or values.get("labels")


def _names_of_data(data: Path) -> Path:
    if not (mention := _names_mention(data)):
        raise ModelError(f"{data} has no line `names = FILE`. Give the names file itself, one label a line.")
    if not (found := find_mentioned(mention, data)):
        raise ModelError(f"{data}: its names file {quoted(mention)} is not found")
    return found
