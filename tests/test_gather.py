import sys

import numpy as np
import pytest

from darkserve.system import gather as module


@pytest.mark.parametrize("count", [1, 40, 1024, 1025])  # Linux takes at most 1,024
@pytest.mark.parametrize("forbidden", [False, True])
def test_the_target_gets_every_source_and_nothing_beside_it_changes(monkeypatch, count, forbidden):
    if forbidden:
        monkeypatch.setattr(module, "_process_vm_readv", lambda *_: -1)
    rng = np.random.default_rng(count)
    files = [rng.bytes(size) for size in rng.integers(0, 40_000, count) * (np.arange(count) != 7)]
    around = np.full(sum(map(len, files)) + 2, 7, np.uint8)
    module.gather([np.frombuffer(file, np.uint8) for file in files], around[1:-1])
    assert around.tobytes() == b"".join([b"\7", *files, b"\7"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_linux_copies_a_large_batch_in_one_call(monkeypatch):
    copied, call = [], module._process_vm_readv
    monkeypatch.setattr(module, "_process_vm_readv", lambda *given: copied.append(call(*given)) or copied[-1])
    module.gather([np.ones(100_000, np.uint8)] * 32, np.empty(3_200_000, np.uint8))
    assert copied == [3_200_000]
