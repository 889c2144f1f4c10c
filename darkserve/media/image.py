"""The general decoder, Pillow: any file, PIL image or array becomes upright 8-bit pixels."""

from collections.abc import Callable
from functools import cache, partial
from typing import BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from darkserve.engines.engine import Bitmap, Pixels
from darkserve.errors import DarkserveError, ImageError, ImageTooLargeError
from darkserve.media.alpha import on_white
from darkserve.media.depth import eight_bits
from darkserve.media.jpeg_scans import decode_whole, has_more_frames
from darkserve.media.zero_fill import is_zero_filled

Size = tuple[int, int]  # width, height
T = TypeVar("T")
Warn = Callable[[str], object]  # takes each warning about an image

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .avif .heic .heif .hif .tif .tiff .bmp .gif "  # noqa: SIM905
    ".ppm .pgm .pbm .pnm".split()
)

# Pillow knows dozens more, some of which it hands to other programs. JPEG includes MPO, and PPM includes PGM and PBM.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_FIRST_ONLY = "The file has several pages or frames, and only the first is read"
_REDUCED_OR_MASK = 0b101
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def header_size(file: BinaryIO, max_pixels: int) -> Size:
    """A file's size as stored, which may lie on its side, for the cost of reading its header."""
    size = _open(file, max_pixels).size
    check_size(size, max_pixels)
    return size


@cache
def _formats() -> tuple[str, ...]:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return _FORMATS
    register_heif_opener()
    return (*_FORMATS, "HEIF")


def _open(file: BinaryIO, max_pixels: int) -> Image.Image:
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        file.seek(0)
        raise ImageError(_why_unknown(file.read(12))) from None
    except Image.DecompressionBombError as error:
        limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))
        raise ImageTooLargeError(f"The image has more than the limit of {limit:,} pixels") from error
    except Exception as error:
        raise _damaged(error) from error


def _why_unknown(start: bytes) -> str:
    if not start:
        return "The image is empty (0 bytes)"
    if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS and "HEIF" not in _formats():
        return "HEIF images need an extra; in darkserve's folder, run: pip install '.[heif]'"
    return f"This is not an image, or its header is damaged. The formats are {', '.join(_formats())}"


def _damaged(error: Exception) -> ImageError:
    return ImageError(f"The image is cut off or damaged: {error}")


def check_size(size: Size, max_pixels: int) -> None:
    width, height = size
    if not width * height:
        raise ImageError(f"The image is empty ({width}x{height} pixels)")
    if width * height > max_pixels:
        raise ImageTooLargeError(f"The image is {width}x{height}, more than the limit of {max_pixels:,} pixels")


def image_pixels(source: BinaryIO | Image.Image, channels: int, max_pixels: int, warn: Warn) -> np.ndarray:
    return _read_image(source, channels, max_pixels, warn, _as_array)


def pixels_for_gpu(file: BinaryIO, max_pixels: int, warn: Warn) -> np.ndarray | Bitmap:
    """A file's RGB pixels, left in Pillow's memory. Making an array holds the GIL for an eighth of a PNG's decoding."""

    def extract(image: Image.Image) -> np.ndarray | Bitmap:
        bitmap = None if image.format == "TIFF" else as_bitmap(image)  # looking for a second page turns to it
        return bitmap or _as_array(image)

    return _read_image(file, 3, max_pixels, warn, extract)


def _as_array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def _read_image(
    source: BinaryIO | Image.Image, channels: int, max_pixels: int, warn: Warn, extract: Callable[[Image.Image], T]
) -> np.ndarray | T:
    image = source if isinstance(source, Image.Image) else _open(source, max_pixels)
    check_size(image.size, max_pixels)
    try:
        file = _unread_file(image)
        if not isinstance(source, Image.Image) and is_zero_filled(image, source):
            raise ImageError("The image is cut off or damaged: a part of its data is zeros")
        data = unread_jpeg(image)
        if data:
            whole = decode_whole(data, max_pixels)
            if image is not source and has_more_frames(data):
                warn(_FIRST_ONLY)
            if channels == 3 and _turn_upright(image) is None:
                return whole
            loaded, warning = Image.fromarray(whole), None
        else:
            loaded, warning = eight_bits(image, file if image is not source else None)
        turn = _turn_upright(image)
        loaded = _converted(loaded, channels, zero_alpha_is_padding=image.format == "BMP")
        pixels = extract(loaded if turn is None else loaded.transpose(turn))
    except (DarkserveError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise a dozen types
        raise _damaged(error) from error
    if warning:
        warn(warning)
    if image is not source and _has_more_pictures(image):
        warn(_FIRST_ONLY)
    return pixels


def _unread_file(image: Image.Image) -> BinaryIO | None:
    return getattr(image, "fp", None) if getattr(image, "tile", None) and not image.tell() else None


def unread_jpeg(image: Image.Image) -> bytes | None:
    """The file of a JPEG that Pillow has only opened, unless the caller has asked for a draft or a truncated image."""
    if not isinstance(image, JpegImageFile) or image.decoderconfig or ImageFile.LOAD_TRUNCATED_IMAGES:
        return None
    file = _unread_file(image)
    if not file:
        return None
    try:
        file.seek(0)
        return file.read()
    except (OSError, ValueError) as error:
        raise _damaged(error) from error


def as_bitmap(image: Image.Image) -> Bitmap | None:
    """For an image whose pixels are in memory as plain RGB."""
    if image.mode != "RGB" or image.has_transparency_data or getattr(image, "tile", None):
        return None
    try:
        image.load()
    except ValueError:  # it is closed, which the general decoder reports
        return None
    return Bitmap((image.height, image.width, 3), partial(_copy_rows, image), partial(np.asarray, image))


def _copy_rows(image: Image.Image, target: np.ndarray, first: int) -> None:
    rows = Image.frombuffer("RGBX", (image.width, len(target)), target, "raw", "RGBX", 0, 1)
    rows.im.paste(image.im, (0, -first, image.width, image.height - first))  # `Image.paste` would copy both first


def _has_more_pictures(image: Image.Image) -> bool:
    """Not counting the previews, depth maps and smaller copies that cameras and map programs add."""
    try:
        if image.format == "MPO" or not getattr(image, "is_animated", False):
            return False
        if image.format == "TIFF":
            image.seek(1)
            return not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK
    except Exception:  # the second one is damaged
        pass
    return True


def orientation_of(image: Image.Image) -> int:
    """EXIF's number, from 1 to 8."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _UPRIGHT else 1
    except Exception:  # unreadable tags do not spoil the picture
        return 1


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    # Not ImageOps.exif_transpose: it writes the tags back, which fails on the odd ones that some cameras save.
    return _UPRIGHT.get(orientation_of(image))


def _converted(image: Image.Image, channels: int, zero_alpha_is_padding: bool) -> Image.Image:
    """Screen captures, as arrays or BMP files, often have a fourth byte that is always zero."""
    if channels not in _MODES:
        raise ImageError(f"The network takes {channels} channels, which only an HxWx{channels} array can give")
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if channels in (1, 3) and not (zero_alpha_is_padding and image.getchannel("A").getbbox() is None):
            image = on_white(image)
    elif image.mode == "LAB":
        image = image.convert("RGBA")  # the one mode that Pillow takes it to
    return image if image.mode == _MODES[channels] else image.convert(_MODES[channels])


def array_pixels(array: np.ndarray, channels: int, max_pixels: int, bgr: bool) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (*_MODES, channels):
        raise ImageError(f"An array must be uint8 RGB of shape (H, W, C), not {array.dtype} of shape {array.shape}")
    check_size(size_of(pixels), max_pixels)
    if bgr and pixels.shape[2] in (3, 4):
        pixels = pixels[..., ::-1] if pixels.shape[2] == 3 else pixels[..., [2, 1, 0, 3]]
    if pixels.shape[2] == channels:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(_converted(image, channels, zero_alpha_is_padding=True)))


def size_of(pixels: Pixels) -> Size:
    return pixels.shape[1], pixels.shape[0]
