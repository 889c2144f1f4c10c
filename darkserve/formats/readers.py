"""One reader for each format. Each gives a `StoredModel`, and the loader does the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from darkserve.errors import ModelError
from darkserve.formats.darknet.cfg import Cfg, read_cfg
from darkserve.formats.darknet.network import read_darknet_weights
from darkserve.formats.locate import Format, format_of, refuse_data_file, unreadable
from darkserve.formats.network import Network, Weights
from darkserve.formats.settings import Settings, stored_settings
from darkserve.formats.spec import Definition, NetworkSpec


@dataclass(frozen=True, eq=False)
class StoredModel:
    """What a model's main file holds."""

    definition: Definition
    read_weights: Callable[[Network], Weights] | None = None  # for the network that is built with no arrays
    names: list[str] | None = None
    settings: Settings = field(default_factory=Settings)
    license: str | None = None
    data_files: tuple[Path, ...] = ()  # in which it keeps its weights


def read_stored(path: Path) -> StoredModel:
    return _READERS[format_of(path)](path)


def read_weights(path: Path, spec: NetworkSpec, layout: Network) -> Weights:
    """From a file other than the model's main one. `layout` is what `spec` builds with no arrays."""
    refuse_data_file(path, "weights")
    has_cfg = isinstance(spec.definition, Cfg)
    if format_of(path) == "darknet":
        if not has_cfg:
            raise ModelError(f"{path} is no ONNX or packed file, and only those hold weights for {spec.source}.")
        return read_darknet_weights(path, layout, resized=spec.size is not None)
    other = read_stored(path)
    if not (has_cfg and isinstance(other.definition, Cfg)) and other.definition != spec.definition:
        raise ModelError(f"{path} holds another network than {spec.source} does. Give it as the model.")
    assert other.read_weights
    return other.read_weights(layout)


def _read_darknet(path: Path) -> StoredModel:
    return StoredModel(read_cfg(path))


def _read_packed(path: Path) -> StoredModel:
    from darkserve.formats.packed import PackedFile

    file = PackedFile(path)
    settings = stored_settings(path, file.description.settings)
    own = file.description
    return StoredModel(file.definition(), file.read_weights, own.names or None, settings, own.license)


def _read_onnx(path: Path) -> StoredModel:
    from darkserve.formats.onnx.reader import read_onnx

    model = read_onnx(path)
    return StoredModel(
        model.architecture, lambda _: model.weights, model.names, license=model.license, data_files=model.data_files
    )


def _refuse(path: Path) -> StoredModel:
    raise ModelError(unreadable(path))


_READERS: dict[Format, Callable[[Path], StoredModel]] = {
    "darknet": _read_darknet,
    "packed": _read_packed,
    "onnx": _read_onnx,
    "checkpoint": _refuse,
    "converted": _refuse,
}
