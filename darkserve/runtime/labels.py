"""What a model's class ids are called, and which of them a request selects."""

import reprlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from darkserve.errors import OptionError
from darkserve.graph.heads import WordTree
from darkserve.options import suggestion

_HIDDEN = "dont_show"  # Darknet never reports a class whose name starts so


class Labels:
    """`names` has one entry for each class id; `node_names`, one for each node of the tree."""

    def __init__(
        self,
        names: Sequence[str],
        tree: WordTree | None = None,
        node_names: Sequence[str] | None = None,
        class_map: np.ndarray | None = None,
        named: bool = True,
    ) -> None:
        self.names = tuple(names)
        self._name_array = np.array(self.names, object)
        self.named = named  # False where class numbers stand in for a missing names file
        self._parents: list[int] | None = None if tree is None else tree.parents.tolist()
        self._nodes = np.arange(len(names)) if class_map is None else class_map
        self._node_names = self.names if class_map is None or tree is None else tuple(node_names or tree.names)
        shown = np.array([not name.startswith(_HIDDEN) for name in names])
        self._shown = None if shown.all() else shown

    def of(self, class_ids: np.ndarray) -> list[str]:
        return self._name_array.take(class_ids).tolist()

    def paths(self, class_ids: np.ndarray) -> list[list[str]] | None:
        """The labels from the root down to each class; None without a tree."""
        if self._parents is None:
            return None
        paths = []
        for class_id in class_ids.tolist():
            path = [self.names[class_id]]
            node = self._parents[self._nodes[class_id]]
            while node >= 0:
                path.append(self._node_names[node])
                node = self._parents[node]
            paths.append(path[::-1])
        return paths

    def allowed(self, classes: Sequence[str | int] | None, option: str = "classes") -> np.ndarray | None:
        """A bool for each class id, or None for all. `option` is their name in a refusal."""
        if classes is None:
            return self._shown
        nodes = [node for wanted in dict.fromkeys(classes) for node in self._find(wanted, option)]
        allowed = np.isin(self._nodes, nodes if self._parents is None else _with_descendants(nodes, self._parents))
        return allowed if self._shown is None else allowed & self._shown

    @cached_property
    def _nodes_by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for name, node in zip(self.names, self._nodes.tolist(), strict=True):
            found.setdefault(name, []).append(node)
        if self._parents is not None:
            for node, name in enumerate(self._node_names):
                found.setdefault(name, []).append(node)
        return found

    def _find(self, wanted: str | int, option: str) -> list[int]:
        """Text is a label before it is an id: a digit reader's labels are numbers."""
        if isinstance(wanted, str):
            if wanted in self._nodes_by_name:
                return self._nodes_by_name[wanted]
            if not (wanted.isdecimal() and len(wanted) < 10):
                hint = suggestion(wanted, self._nodes_by_name)
                raise OptionError(f"{option}: this model has no label {reprlib.repr(wanted)}.{hint}")
        if not 0 <= int(wanted) < len(self.names):
            raise OptionError(f"{option}: this model's ids run from 0 to {len(self.names) - 1}, so not {wanted}")
        return [int(self._nodes[int(wanted)])]


def _with_descendants(nodes: list[int], parents: list[int]) -> list[int]:
    found = set(nodes)
    for node, parent in enumerate(parents):
        if parent in found:
            found.add(node)
    return list(found)
