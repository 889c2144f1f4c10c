"""Transparency, depth and pages: the model gets the picture that a person sees, or a warning says why not."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import darkserve
from darkserve.media.decode import decode
from darkserve.media.drawing import draw
from tests.networks import encoded

pillow_heif.register_heif_opener()

INK = np.indices((32, 32))[1] < 16
ON_WHITE = np.dstack([np.uint8(255) * ~INK] * 3)
CLEAR = Image.fromarray(np.dstack([0 * ON_WHITE, np.uint8(255) * INK]))  # black all over, but for its alpha
GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOUR = np.dstack([GREY, GREY.T, 255 - GREY])


def black_palette():
    image = Image.fromarray(INK.astype(np.uint8))
    image.putpalette([0, 0, 1, 0, 0, 0])
    return image


def png(values, **chunks):
    """Of 16 bits, which Pillow writes only in grey and without sBIT."""
    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = [
        name.encode() + body
        for name, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items()
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(p) - 4).to_bytes(4) + p + zlib.crc32(p).to_bytes(4) for p in parts)


def at_depth(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


SEE_THROUGH = {
    **{format: encoded(CLEAR, format) for format in ("PNG", "TIFF", "WEBP", "AVIF", "HEIF")},
    "grey and alpha": encoded(CLEAR.convert("LA")),
    "palette": encoded(black_palette(), transparency=b"\0\xff"),
    "gif": encoded(black_palette(), "GIF", transparency=0),
    "a clear colour": encoded(ON_WHITE // 255, transparency=(1, 1, 1)),
    "a clear grey": encoded(ON_WHITE[..., 0] // 255, transparency=1),
    "a clear 16-bit grey": png(~INK * 300, tRNS=(300).to_bytes(2)),
    "16 bits": png(at_depth(np.asarray(CLEAR), 16)),
    "16-bit grey and alpha": png(at_depth(np.asarray(CLEAR.convert("LA")), 16)),
    "PIL": CLEAR,
    "array": np.asarray(CLEAR),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", SEE_THROUGH)
def test_a_clear_ground_is_white(kind, channels):
    pixels = decode(SEE_THROUGH[kind], channels)
    np.testing.assert_allclose(pixels, ON_WHITE[..., :channels], atol=8 * (kind in ("AVIF", "HEIF")))


def test_partial_alpha_is_mixed_with_white():
    alpha = GREY[..., None] / 255
    np.testing.assert_allclose(
        decode(encoded(np.dstack([COLOUR, GREY]))), COLOUR * alpha + 255 * (1 - alpha), atol=0.51
    )


def test_a_fourth_byte_of_zeros_is_padding_in_an_array_but_not_in_a_png():
    padded = np.dstack([COLOUR, 0 * GREY])
    np.testing.assert_array_equal(decode(padded), COLOUR)
    assert (decode(encoded(padded)) == 255).all()


def test_a_four_channel_networks_pixels_are_drawn_on_white(detector_cfg):
    nothing = darkserve.load(detector_cfg, device="reference").detect(0 * ON_WHITE)
    np.testing.assert_array_equal(draw(decode(CLEAR, channels=4), nothing), ON_WHITE)


DECLARED = {
    "png": lambda values, bits: png(values, sBIT=bytes([bits] * values[0, 0].size)),
    "png, shifted up": lambda values, bits: png(values << 16 - bits, sBIT=bytes([bits] * values[0, 0].size)),
    "netpbm": lambda values, bits: b"P%d 16 16 %d\n" % (3 + values.ndim, 2**bits - 1) + values.astype(">u2").tobytes(),
    "netpbm as text": lambda v, bits: f"P{v.ndim} 16 16 {2**bits - 1} {' '.join(map(str, v.flat))}\n".encode(),
}


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("pixels", [GREY, COLOUR, GREY // 4], ids=["grey", "colour", "dim"])
@pytest.mark.parametrize("kind", DECLARED)
def test_values_are_scaled_by_the_declared_depth(kind, pixels, bits, caplog):
    np.testing.assert_array_equal(decode(DECLARED[kind](at_depth(pixels, bits), bits)), decode(pixels))
    assert not caplog.records


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_dark_png_that_follows_the_standard_stays_dark(bits):
    data = DECLARED["png, shifted up"](at_depth(GREY // 20, bits), bits)
    np.testing.assert_array_equal(decode(data, 1)[..., 0], GREY // 20)


def test_8_bits_that_were_widened_to_12_are_not_taken_for_a_dark_picture():
    np.testing.assert_allclose(decode(png(GREY.astype(int) << 4, sBIT=bytes([12])), 1)[..., 0], GREY, atol=1)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_netpbm_header_may_have_any_line_end(line_end):
    pixels = np.roll(COLOUR, -10, axis=1)  # its first byte is a line feed
    for white, values in (b"255", pixels), (b"4095", at_depth(pixels, 12).astype(">u2")):
        np.testing.assert_array_equal(decode(line_end.join([b"P6", b"16 16", white, values.tobytes()])), pixels)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_tiffs_largest_value_declares_its_depth(bits, caplog):
    data = encoded(at_depth(GREY, bits), "TIFF", tiffinfo={281: 2**bits - 1})
    np.testing.assert_array_equal(decode(data, 1)[..., 0], GREY)
    assert not caplog.records


@pytest.mark.parametrize(
    "data",
    [
        png(at_depth(GREY, 12)),
        png(at_depth(COLOUR, 12)),
        encoded(at_depth(GREY, 12), "TIFF"),
        encoded(at_depth(GREY, 12), "TIFF", tiffinfo={281: 255}),
        b"P5 16 16 65535\n" + at_depth(GREY, 12).astype(">u2").tobytes(),
        b"P6 16 16 65535\n" + at_depth(COLOUR, 12).astype(">u2").tobytes(),
    ],
    ids=["grey", "colour", "tiff", "a tiff that belies its tag", "pgm", "ppm"],
)
def test_an_undeclared_depth_gets_a_warning(data, tmp_path, caplog):
    (tmp_path / "scan").write_bytes(data)
    assert decode(tmp_path / "scan").max() <= 16
    assert "scan: The image has 16 bits but no value above 4095" in caplog.text


def test_the_full_depth_gets_no_warning(caplog):
    for pixels in GREY, COLOUR:
        np.testing.assert_array_equal(decode(png(at_depth(pixels, 16))), decode(pixels))
    assert not caplog.records


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "HEIF"])
def test_later_pages_get_a_warning(format, caplog):
    decode(encoded(COLOUR, format))
    assert not caplog.records
    decode(encoded(COLOUR, format, save_all=True, append_images=[Image.fromarray(255 - COLOUR)]))
    assert "only the first is read" in caplog.text


@pytest.mark.parametrize("between", [b"", b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n"])
@pytest.mark.parametrize("progressive", [False, True])
def test_the_later_frames_of_mjpeg_get_a_warning(between, progressive):
    first = encoded(COLOUR, "JPEG", progressive=progressive)
    data = first + between + encoded(255 - COLOUR, "JPEG", progressive=progressive)
    warnings = []
    np.testing.assert_array_equal(decode(data, warnings=warnings), decode(first, warnings=warnings))
    assert warnings == ["The file has several pages or frames, and only the first is read"]


def test_a_result_carries_the_warnings_of_its_own_image(detector_cfg):
    animated = encoded(COLOUR, "GIF", save_all=True, append_images=[Image.fromarray(255 - COLOUR)])
    images = [animated, encoded(COLOUR), png(at_depth(GREY, 12))]
    first, plain, dark = darkserve.load(detector_cfg, device="cpu").detect_batch(images)
    assert first.to_dict()["warnings"] == ["The file has several pages or frames, and only the first is read"]
    assert first[:0].warnings == first.warnings
    assert "warnings" not in plain.to_dict()
    assert "no value above 4095" in dark.warnings[0]


def test_a_preview_is_no_page(caplog):
    preview = Image.fromarray(COLOUR).reduce(2)
    decode(encoded(COLOUR, "MPO", save_all=True, append_images=[preview]))
    decode(encoded(COLOUR, "MPO", save_all=True, append_images=[Image.fromarray(COLOUR)]))
    decode(encoded(COLOUR, "JPEG", comment=encoded(COLOUR, "JPEG")) + encoded(preview, "JPEG"))
    preview = preview.copy()
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    decode(encoded(COLOUR, "TIFF", save_all=True, append_images=[preview]))
    assert not caplog.records
