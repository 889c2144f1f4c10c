"""Whatever form an image has on the host, the card reads the same pixels, and gets each image once."""

import gc
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve.compat import dnn
from darkserve.engines.cuda import open_engine
from darkserve.engines.cuda.uploads import upload_of
from darkserve.engines.engine import Bitmap, Crop, DevicePixels, Frame, Jpeg, Placement, SharedImage
from darkserve.engines.resize import resize, rows_read
from darkserve.errors import ImageError
from darkserve.graph import ops
from darkserve.media.decode import decode, for_device
from tests import networks
from tests.cuda.jpegs import photo
from tests.graph.cases import Net
from tests.networks import scene

WIDTH, HEIGHT = 24, 16
RGBA = np.random.default_rng(0).integers(0, 256, (150, 70, 4), np.uint8)
RGB = RGBA[..., :3].copy()
FORMS = {
    "plain": RGB,
    "short": RGB[:20],
    "BGR": RGB[..., ::-1],
    "BGR of BGRA": RGBA[..., 2::-1],
    "cropped": RGB[5:, 3:-9],
    "cropped and short": RGB[5:45, 3:-9, ::-1],
    "turned": np.rot90(RGB),
    "flipped": RGB[::-1, ::-1],
    "planar": RGB.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "sparse": RGB[::3, ::5],
    "one row": RGB[7:8, ::-1],
    "one column": RGB[:, 7:8],
    "repeated": np.broadcast_to(RGB[:1, :, :1], RGB.shape),
}


@pytest.fixture
def engine(either_card):
    """It classifies an image as its own resized pixels."""
    net = Net(3, HEIGHT, WIDTH)
    graph = net.finish(net.add(ops.Gather(np.arange(3 * HEIGHT * WIDTH, dtype=np.int32).reshape(-1, 1, 1)), 0))
    return open_engine(graph, "fp32", 0)


def assert_reads(engine, given, expected):
    for placement in Placement(WIDTH, HEIGHT), Placement(WIDTH, 9, 0, 3), Placement(30, 21, -3, -2, True):
        found = engine.classify([Frame(pixels, placement) for pixels in given])
        for scores, pixels in zip(found, expected, strict=True):
            want = resize(Frame(pixels, placement), engine.network.graph.input_shape)
            np.testing.assert_allclose(scores.values, want.ravel(), atol=1e-6)


def test_arrays_with_any_strides(engine):
    assert_reads(engine, FORMS.values(), FORMS.values())


def test_images_that_several_threads_copy(engine):
    large = np.random.default_rng(0).integers(0, 256, (30, 90_000, 3), np.uint8)
    assert_reads(
        engine, [large, RGB, through_pil(engine, large), large[..., ::-1]], [large, RGB, large, large[..., ::-1]]
    )


def test_a_large_image_is_copied_after_the_main_thread_has_ended(engine, monkeypatch):
    pool = ThreadPoolExecutor(1)
    pool.shutdown()  # as Python then does
    monkeypatch.setattr(engine.network.workspace, "copiers", pool)
    large = np.random.default_rng(0).integers(0, 256, (30, 90_000, 3), np.uint8)
    assert_reads(engine, [large], [large])


def through_pil(engine, pixels):
    return decode(Image.fromarray(pixels), 3, engine=engine)


@pytest.mark.parametrize("form", ["plain", "BGR", "BGR of BGRA", "cropped", "flipped"])
def test_only_the_rows_that_are_read_are_sent(form):
    rows = rows_read(len(FORMS[form]), HEIGHT, "align_corners")
    assert upload_of(FORMS[form], rows).lines == 2 * HEIGHT


def test_pil_images_need_no_conversion(engine):
    turned = photo(orientation=6)
    loaded, retagged = Image.open(io.BytesIO(turned)), Image.open(io.BytesIO(turned))
    loaded.load()
    retagged.getexif()[0x0112] = 3
    images = [Image.fromarray(RGB), Image.open(io.BytesIO(turned)), loaded, retagged, Image.fromarray(RGBA)]
    given = [decode(image, 3, engine=engine) for image in images]
    assert [*map(type, given)] == [Bitmap, Jpeg, np.ndarray, np.ndarray, np.ndarray]
    assert_reads(engine, given, [*map(decode, images)])


def test_other_files_are_read_where_pillow_decodes_them(engine):
    def saved(pixels, kind, **options):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, kind, **options)
        return file.getvalue()

    more = {"save_all": True, "append_images": [Image.fromarray(~RGB)]}
    files = [saved(RGB, "PNG"), saved(RGBA, "PNG"), saved(RGB, "BMP"), saved(RGB, "PNG", **more)]
    files += [saved(RGB, "WEBP", lossless=True, **more), saved(RGB, "GIF", **more), saved(RGB, "TIFF", **more)]
    given = [decode(file, 3, engine=engine) for file in files]
    assert [*map(type, given)] == [Bitmap] * 6 + [np.ndarray]
    assert_reads(engine, given, [*map(decode, files)])


def test_a_generator_may_draw_on_the_pil_image_that_it_gave(either_card, detector_cfg):
    def redrawn():
        image = Image.fromarray(scene())
        for colour in "red", "green", "blue":
            image.paste(Image.fromarray(scene({(0, 0): colour})))
            yield image

    model = darkserve.load(detector_cfg, device="cuda")
    assert [found.labels for found in model.detect_batch(redrawn())] == [["red"], ["green"], ["blue"]]


@pytest.mark.parametrize("kind", ["array", "BGR", "PIL", "JPEG", "turned JPEG"])
def test_crops_are_cut_on_the_card(engine, kind):
    data = photo(orientation=7 if kind == "turned JPEG" else 1)
    pixels = decode(data)[..., ::-1] if kind == "BGR" else decode(data)
    source = for_device(data, 10**8) if "JPEG" in kind else through_pil(engine, pixels) if kind == "PIL" else pixels
    image, windows = SharedImage(source), [(0, 0, 101, 101), (3, 5, 40, 70), (100, 100, 1, 1), (61, 1, 40, 7)]
    crops = [Crop(image, left, top, (height, width, 3)) for left, top, width, height in windows]
    assert_reads(
        engine, crops, [pixels[top : top + height, left : left + width] for left, top, width, height in windows]
    )
    assert isinstance(image.pixels, DevicePixels)
    np.testing.assert_array_equal(crops[1].decode(), pixels[5:75, 3:43])


def test_tiles_in_several_batches_take_one_decode_and_leave_no_memory(mock_card, detector_cfg):
    card, data = mock_card(tunes=False), networks.encoded(networks.scene(size=(320, 256), grid=(20, 16)), "JPEG")
    model = darkserve.load(detector_cfg, device="cuda")
    model._runner.warm(8)
    expected = darkserve.load(detector_cfg, device="reference").detect(data, tile=64)
    np.testing.assert_allclose(model.detect(data, tile=64).boxes, expected.boxes, atol=1e-3)
    ran = [kernel.name for kernel in card.ran]
    assert len(expected) and ran.count("jpeg_pixels") == 1 and ran.count("resize") > 3
    allocations = card.allocations
    gc.disable()
    try:
        model.detect_batch([data] * 2, tile=64)
        model.detect_batch([data] * 6, tile=64)
    finally:
        gc.enable()
    assert card.allocations <= allocations + 1  # two images may share a batch


def test_a_damaged_jpeg_is_decoded_once_for_all_its_tiles(either_card, detector_cfg):
    data, decodes = photo(320, 256), []
    jpeg = for_device(data[: len(data) // 2] + b"\xff\xd9", 10**8)
    runner = darkserve.load(detector_cfg, device="cuda")._runner
    layout = runner.layout(jpeg.shape, runner.defaults.updated({"tile": 64}))
    for frame in layout.frames(jpeg._replace(decode=lambda: decodes.append(1) or jpeg.decode()))[:3]:
        with pytest.raises(ImageError, match="cut off"):
            runner.infer([frame], [layout])
    assert decodes == [1]


@pytest.mark.parametrize("swap", [False, True])
def test_dnn_gives_on_the_card_the_rows_that_opencvs_blob_gives(either_card, detector_cfg, swap):
    pytest.importorskip("cv2")
    frame, found = decode(photo(333, 217)), []
    for target in dnn.DNN_TARGET_CPU, dnn.DNN_TARGET_CUDA:
        model = dnn.DetectionModel(str(detector_cfg), str(detector_cfg.with_suffix(".weights")))
        model.setPreferableTarget(target).setInputParams(1 / 255, (96, 64), swapRB=swap)
        found.append(model.predict(frame)[0])
    assert (found[0][:, 5:] > 0).any() and (found[0][:, 5:] == 0).any()
    np.testing.assert_allclose(found[1], found[0], atol=1e-4)
    assert not either_card or "resize" in [kernel.name for kernel in either_card.ran]
