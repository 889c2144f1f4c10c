"""An array that is already on the GPU gives the boxes that it gives on the host."""

import numpy as np
import pytest

import darkserve
from darkserve.media import decode
from tests.networks import scene

RGB = scene({(0, 1): "red", (3, 2): "green"})
FORMS = {  # what is stored, and the view of it that is the image
    "plain": (RGB, lambda x: x),
    "planar": (RGB.transpose(2, 0, 1).copy(), lambda x: x.transpose(1, 2, 0)),
    "cropped": (np.pad(RGB.repeat(2, 0), ((4, 0), (7, 0), (0, 0))), lambda x: x[4::2, 7:]),
    "with alpha": (np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)]), lambda x: x),
}


@pytest.fixture
def model(either_card, detector_cfg):
    if either_card:
        either_card.tunes = False
    decode._gpu_reader.cache_clear()
    with darkserve.load(detector_cfg, device="cuda") as model:
        yield model
    decode._gpu_reader.cache_clear()


@pytest.mark.parametrize("settings", [{}, {"bgr": True}, {"tile": 128}, {"bgr": True, "tile": 128}], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_boxes_are_the_same(model, form, settings):
    import cupy

    stored, view = FORMS[form]
    want = model.detect(view(stored), **settings)
    assert len(want)
    assert model.detect(view(cupy.asarray(stored)), **settings).to_dict() == want.to_dict()


def test_a_generator_may_reuse_its_array(model):
    import cupy

    from darkserve.engines.cuda import driver

    colours = ["red", "green", "blue"]

    def reused():
        array = cupy.asarray(RGB)
        cupy.cuda.get_current_stream().synchronize()
        stream = driver.new_stream()
        for colour in colours:
            pixels = scene({(0, 0): colour})
            driver.copy(array.data.ptr, pixels.ctypes.data, pixels.nbytes, stream)
            stream.synchronize()
            yield array

    assert [found.labels for found in model.detect_batch(reused())] == [[colour] for colour in colours]


def test_floats_are_refused(model):
    import cupy

    with pytest.raises(darkserve.ImageError, match=r"must be \(height, width, channels\) uint8.*float32"):
        model.detect(cupy.asarray(RGB.astype(np.float32)))
