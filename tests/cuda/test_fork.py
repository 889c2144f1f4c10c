"""CUDA does not survive a fork, so a child must be told, and must not touch the parent's context."""

import multiprocessing
import os

import pytest

import darkserve
from tests.networks import scene


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_gets_a_clear_error_and_can_use_the_cpu(either_card, detector_cfg):
    model = darkserve.load(detector_cfg, device="cuda")
    assert model.detect(scene()).labels == ["red"]

    def in_child():
        for call in lambda: model.detect(scene()), lambda: darkserve.load(detector_cfg):
            with pytest.raises(darkserve.DeviceError, match=r"forked.*spawn"):
                call()
        model.close()
        assert darkserve.load(detector_cfg, device="reference").detect(scene()).labels == ["red"]

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert model.detect(scene()).labels == ["red"]
