"""Splits a multipart form in memory. Starlette's parser would write a large file to the disk, outside our limits."""

import re
import reprlib
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from darkserve.errors import ImageError, OptionError

MAX_PARTS = 32
MAX_FIELD_BYTES = 1 << 16

_FIRST_BOUNDARY = re.compile(rb"[\r\n]*--")


class Part(NamedTuple):
    name: str
    filename: str | None
    data: bytes

    @property
    def text(self) -> str:
        if len(self.data) > MAX_FIELD_BYTES:
            raise OptionError(f"The field {reprlib.repr(self.name)} is longer than {MAX_FIELD_BYTES} bytes")
        return self.data.decode(errors="replace")


def declares_form(content_type: bytes) -> bool:
    return content_type.lower().startswith(b"multipart/form-data")


def is_form(content_type: bytes, body: bytes) -> bool:
    """Some clients send a raw image with a form's Content-Type."""
    return declares_form(content_type) and bool(_FIRST_BOUNDARY.match(body))


def boundary_of(content_type: bytes) -> bytes:
    _, parameters = parse_options_header(content_type)
    if not parameters.get(b"boundary"):
        raise ImageError("The form's Content-Type has no boundary. Let the HTTP library set that header")
    return parameters[b"boundary"]


def split_form(body: bytes, boundary: bytes) -> list[Part]:
    form = _Form()
    parser = MultipartParser(
        boundary,
        {
            "on_header_field": form.on_header_name,
            "on_header_value": form.on_header_value,
            "on_header_end": form.on_header_end,
            "on_part_data": form.on_part_data,
            "on_part_end": form.on_part_end,
            "on_end": form.on_end,
        },
    )
    try:
        parser.write(body)
    except FormParserError as error:
        raise ImageError(f"The multipart form is damaged: {error}") from None
    if not form.ended:
        raise ImageError("The multipart form is cut off")
    return form.parts


class _Form:
    """Collects the parts from the parser's callbacks."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []

    def on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _, parameters = parse_options_header(bytes(self._header_value))
            self._disposition.update(parameters)
        self._header_name.clear()
        self._header_value.clear()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._pieces.append(data[start:end])

    def on_part_end(self) -> None:
        if len(self.parts) == MAX_PARTS:
            raise OptionError(f"The form has more than {MAX_PARTS} fields")
        text = {key: value.decode(errors="replace") for key, value in self._disposition.items()}
        self.parts.append(Part(text.get(b"name", ""), text.get(b"filename"), b"".join(self._pieces)))
        self._disposition.clear()
        self._pieces.clear()

    def on_end(self) -> None:
        self.ended = True
