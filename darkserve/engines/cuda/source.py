"""A module's whole source text. Headers are spliced in, so the text alone decides whether a cached build is good."""

import hashlib
import re
from functools import cache
from pathlib import Path

from darkserve.engines.cuda.launch import Constant, Module
from darkserve.graph.activations import ACTIVATIONS

KERNELS = Path(__file__).parent / "kernels"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8").replace("#pragma once\n", "")


def _splice(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    return _INCLUDE.sub(lambda match: _splice(match[1], seen), _read(name))


def _literal(value: Constant) -> str:
    return f"{{{', '.join(map(_literal, value))}}}" if isinstance(value, tuple) else str(int(value))


def _function(name: str, value: Constant) -> str | None:
    """The definition of a constant that names activations."""
    if isinstance(value, str):
        return f"DEVICE float {name}(float x) {{ return {ACTIVATIONS[value].cuda}; }}"
    if not isinstance(value, tuple) or not isinstance(value[0], str):
        return None
    cases = (f"if constexpr (K == {k}) return {ACTIVATIONS[str(each)].cuda};" for k, each in enumerate(value))
    return f"template <int K> DEVICE float {name}(float x) {{ {' '.join(cases)} }}"


def module_source(module: Module) -> str:
    seen: set[str] = set()
    macros = []
    functions = []
    for name, value in module.constants:
        if function := _function(name, value):
            functions.append(function)
        else:
            macros.append(f"#define {name} {_literal(value)}")
    return "\n".join([*macros, _splice("common.cuh", seen), *functions, _splice(f"{module.file}.cu", seen)])


@cache
def kernels_digest() -> str:
    """Changes whenever any kernel does."""
    return hashlib.sha256("".join(_read(path.name) for path in sorted(KERNELS.glob("*.cu*"))).encode()).hexdigest()[:16]
