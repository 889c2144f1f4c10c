import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from darkserve.engines.engine import Frame, Placement
from darkserve.engines.resize import resize
from darkserve.graph.ops import Shape
from darkserve.graph.preprocessing import Preprocessing
from darkserve.runtime.placement import centre_cropped, letterboxed, stretched


def by_definition(pixels, placed, width, height):
    """Resize the whole image, one axis after the other, and then paste or crop it."""
    values = pixels / 255
    for axis, length in (1, placed.width), (0, placed.height):
        old = np.arange(values.shape[axis])
        new = np.linspace(0, old[-1], length) if length > 1 else old[-1:]
        values = np.apply_along_axis(lambda line, old=old, new=new: np.interp(new, old, line), axis, values)
    border = ((height, height), (width, width), (0, 0))
    values = np.pad(values, border, "edge") if placed.repeat_edges else np.pad(values, border, constant_values=0.5)
    return values[height - placed.top :, width - placed.left :][:height, :width].transpose(2, 0, 1)


@settings(max_examples=120, derandomize=True, database=None, deadline=None)
@given(
    st.tuples(st.integers(1, 90), st.integers(1, 20)),
    st.tuples(st.integers(2, 12), st.integers(2, 70)),
    st.sampled_from([1, 3, 4]),
    st.sampled_from([letterboxed, centre_cropped, lambda image, network: stretched(network)]),
)
def test_resize_follows_the_definition(image, network, channels, place):
    pixels = np.random.default_rng(0).integers(0, 256, (*image, channels), np.uint8).transpose(1, 0, 2)[::-1]
    placed = place(image, network)
    result = resize(Frame(pixels, placed), Shape(channels, network[1], network[0]))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, by_definition(pixels, placed, *network), atol=2e-5)


@pytest.mark.parametrize("image", [(77, 50), (13, 31), (640, 427), (1, 9), (32, 48), (64, 96), (900, 40)])
@pytest.mark.parametrize("placement", ["centre", "top_left"])
@pytest.mark.parametrize(("rule", "dtype", "limit"), [("half_pixel", float, 0.51), ("opencv", np.uint8, 1e-4)])
def test_half_pixel_is_opencvs_bilinear_resize(image, placement, rule, dtype, limit):
    cv2 = pytest.importorskip("cv2")
    pixels = np.random.default_rng(0).integers(0, 256, (*image[::-1], 3), np.uint8)
    rules = Preprocessing(rule, placement, 114 / 255)
    width, height, left, top, _ = placed = letterboxed(image, (32, 48), rules)
    exact = np.full((48, 32, 3), 114.0)
    exact[top : top + height, left : left + width] = cv2.resize(pixels.astype(dtype), (width, height))
    levels = 255 * resize(Frame(pixels, placed), Shape(3, 48, 32), rules).transpose(1, 2, 0)
    np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
    np.testing.assert_allclose(levels, exact, atol=limit)


@pytest.mark.parametrize(
    ("image", "centre", "top_left"),
    [
        ((500, 333), (640, 426, 0, 107), (640, 426, 0, 0)),
        ((500, 334), (640, 428, 0, 106), (640, 427, 0, 0)),
        ((427, 640), (427, 640, 106, 0), (427, 640, 0, 0)),
        ((10_000, 1), (640, 1, 0, 319), (640, 1, 0, 0)),
    ],
)
def test_the_other_letterboxes(image, centre, top_left):
    assert letterboxed(image, (640, 640), Preprocessing(placement="centre")) == Placement(*centre)
    assert letterboxed(image, (640, 640), Preprocessing(placement="top_left")) == Placement(*top_left)


def test_the_last_row_is_not_dark():
    """From 240 rows to 416, float32 puts the last row just short of the last source row."""
    result = resize(Frame(np.full((240, 2, 1), 255, np.uint8), Placement(2, 416)), Shape(1, 416, 2))
    np.testing.assert_allclose(result, 1, atol=1e-6)


@pytest.mark.parametrize("image", [(100_000_000, 1), (1, 100_000_000)])
@pytest.mark.parametrize("place", [letterboxed, centre_cropped])
def test_a_thread_of_an_image_takes_little_memory(image, place):
    pixels = np.broadcast_to(np.uint8(255), (image[1], image[0], 3))
    assert resize(Frame(pixels, place(image, (416, 416))), Shape(3, 416, 416)).max() == pytest.approx(1)
