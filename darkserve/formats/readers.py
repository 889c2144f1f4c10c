"""One reader for each format. Each gives a `StoredModel`, and the loader does the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from darkserve.formats.darknet.cfg import Cfg, read_cfg
from darkserve.formats.darknet.network import build_network, read_darknet_weights
from darkserve.formats.locate import Format, format_of, refuse_data_file
from darkserve.formats.network import Network, Size, Weights
from darkserve.formats.records import Arrays
from darkserve.formats.settings import Settings, stored_settings

Definition = Cfg  # a network's layers, with no weights and for any input size


@dataclass(frozen=True, eq=False)
class StoredModel:
    """What a model's main file holds."""

    definition: Definition
    read_weights: Callable[[Network], Weights] | None = None  # for the network that `build` gives with no arrays
    names: list[str] | None = None
    settings: Settings = field(default_factory=Settings)


def read_stored(path: Path) -> StoredModel:
    return _READERS[format_of(path)](path)


def read_weights(path: Path, definition: Definition, layout: Network, size: Size | None) -> Weights:
    """From a file other than the model's main one. `layout` is what `build` gives with no arrays."""
    refuse_data_file(path, "weights")
    if format_of(path) == "darknet":
        return read_darknet_weights(path, layout, resized=size is not None)
    other = read_stored(path)
    assert other.read_weights
    return other.read_weights(layout)


def build(definition: Definition, arrays: Arrays | None, size: Size | None) -> Network:
    """With no `arrays`, the graph has the right shapes and weights of zero that take no memory."""
    return build_network(definition, arrays, size=size)


def _read_darknet(path: Path) -> StoredModel:
    return StoredModel(read_cfg(path))


def _read_packed(path: Path) -> StoredModel:
    from darkserve.formats.packed import PackedFile

    file = PackedFile(path)
    settings = stored_settings(path, file.description.settings)
    return StoredModel(file.definition(), file.read_weights, file.description.names or None, settings)


_READERS: dict[Format, Callable[[Path], StoredModel]] = {"darknet": _read_darknet, "packed": _read_packed}
