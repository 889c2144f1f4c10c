"""The mock card notices what it should, and leaves nothing behind."""

import subprocess
import sys
from ctypes import c_int64

import pytest

from darkserve.engines import cuda
from darkserve.engines.cuda.arguments import Pointer
from darkserve.engines.cuda.launch import Launch, Module, Node, TensorMap
from tests.cuda.mock.card import Card, Misuse
from tests.cuda.mock.libraries import DEVICE_MODULES, plugged_in
from tests.graph import cases


def test_it_leaves_nothing_behind(tmp_path):
    def state():
        names = "cupy", "cupy.cuda", "nvidia", "cuda.bindings.driver", *(f"{cuda.__name__}.{n}" for n in DEVICE_MODULES)
        attributes = [getattr(cuda, name, None) for name in DEVICE_MODULES]
        return cuda.unavailable_reason(0), [sys.modules.get(name) for name in names], attributes, cuda.nvrtc.installed

    pytest.importorskip("cuda.bindings.driver")
    before, graph = state(), cases.csp()
    with plugged_in(Card(), tmp_path):
        assert cuda.unavailable_reason(0) is None
        cuda.open_engine(graph, "fp16", 0).warm(1)
    assert state() == before


def test_no_other_module_holds_cupy():
    """Such a module would keep the mock's, or the real one."""
    program = f"""
import importlib, pkgutil, sys
from darkserve.engines import cuda
sys.modules["cupy"] = sys.modules["cuda"] = None
for found in pkgutil.iter_modules(cuda.__path__):
    if found.name not in {DEVICE_MODULES}:
        importlib.import_module("darkserve.engines.cuda." + found.name)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def freed(driver):
    return driver.Buffer(64).address


def launch(driver, stream, address, **changes):
    arguments = Pointer(address), c_int64(1)
    plain = Launch(Module("weights", (("HALF", False),)), "split_filters", (1,), 32, arguments)
    driver.Gpu(0).graph([Node(plain._replace(**changes))]).launch(stream)


MISUSES = {
    "has been freed": lambda driver, stream, address: launch(driver, stream, freed(driver)),
    "past the end": lambda driver, stream, address: driver.copy(address + 1, address, 64, stream),
    "shared memory": lambda *given: launch(*given, shared_bytes=228 << 10),
    "the grid": lambda *given: launch(*given, grid=(1, 1 << 16)),
    "bad cluster": lambda *given: launch(*given, grid=(3,), cluster=2),
    "box is too large": lambda *given: launch(*given, arguments=(TensorMap(given[2], (64, 9), (128,), (64, 257)),)),
    "not aligned": lambda *given: launch(*given, arguments=(TensorMap(given[2], (60, 9), (120,), (64, 8)),)),
}


@pytest.mark.parametrize("complaint", MISUSES)
def test_it_notices(complaint, mock_card):
    card = mock_card()
    from darkserve.engines.cuda import driver

    stream, buffer = driver.new_stream(), driver.Buffer(64)
    with pytest.raises(Misuse, match=complaint):
        MISUSES[complaint](driver, stream, buffer.address)
        stream.synchronize()
    card.misuses.pop()
