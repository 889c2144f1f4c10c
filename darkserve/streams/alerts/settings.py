"""The `[alerts]` table of the cameras file."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field

from darkserve.errors import OptionError
from darkserve.media.video.addresses import expand_variables, is_ambiguous, scheme_of, standard_url
from darkserve.options import suggestion
from darkserve.system.outputs import refuse_address

DEFAULT_TOPIC_PREFIX = "darkserve"


class AlertSettings(BaseModel):
    """The addresses hold secrets, so no message and no `repr` quotes them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    webhook: str | None = Field(default=None, repr=False)
    mqtt: str | None = Field(default=None, repr=False)
    snapshots: Path | None = None

    @classmethod
    def from_table(cls, table: Any, folder: Path) -> Self:
        """A relative path starts at `folder`. The message of an OptionError starts with the key at fault."""
        if not isinstance(table, Mapping):
            raise OptionError("alerts must be a table, under the heading [alerts]")
        values: dict[str, Any] = {}
        for key, value in table.items():
            if key not in cls.model_fields:
                hint = suggestion(key, cls.model_fields) or f" They are {', '.join(cls.model_fields)}."
                raise OptionError(f"{key} is not a setting of [alerts].{hint}")
            values[key] = _expanded(key, value)
        if "webhook" in values:
            values["webhook"] = _parse_address("webhook", values["webhook"], "http", "127.0.0.1:8123/api/webhook/door")
        if "mqtt" in values:
            values["mqtt"] = _parse_broker(values["mqtt"])
        if "snapshots" in values:
            values["snapshots"] = _parse_folder(values["snapshots"], folder)
        return cls(**values)


def topic_prefix(broker_address: str) -> str:
    return unquote(urlsplit(broker_address).path).strip("/") or DEFAULT_TOPIC_PREFIX


def _expanded(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise OptionError(f"{key} must be text in quotes, and not empty")
    try:
        text = expand_variables(value.strip())
    except OptionError as error:
        raise OptionError(f"{key}: {error}") from None
    if not text.isprintable():
        raise OptionError(f"{key} has a control character; write a backslash as \\\\, or use single quotes")
    return text


def _parse_address(key: str, address: str, scheme: str, example: str) -> str:
    wrong = OptionError(
        f"{key} must start with {scheme} or {scheme}s, a colon, two slashes and a host, as in {example}"
    )
    if scheme_of(address) not in (scheme, scheme + "s"):
        raise wrong
    if is_ambiguous(address):
        raise OptionError(
            f"{key} has an @ that may end a password. Write a / in a password as %2F, and any other @ as %40"
        )
    url = standard_url(address)
    try:
        parts = urlsplit(url)
        if not parts.hostname or " " in parts.hostname or parts.port == 0:
            raise wrong
        parts.hostname.encode("idna")
    except ValueError:
        raise wrong from None
    return url


def _parse_broker(address: str) -> str:
    url = _parse_address("mqtt", address, "mqtt", "127.0.0.1/darkserve")
    prefix = topic_prefix(url)
    if "#" in url or "?" in url or "#" in prefix or "+" in prefix or not prefix.isprintable():
        raise OptionError("mqtt has the topics' prefix as its path, which cannot hold +, # or ?")
    if not importlib.util.find_spec("paho"):
        raise OptionError("mqtt needs an extra; in darkserve's folder, run: pip install '.[mqtt]'")
    return url


def _parse_folder(text: str, start: Path) -> Path:
    folder = (start / os.path.expanduser(text)).absolute()  # noqa: PTH111 (an unknown user's name stays as it is)
    refuse_address("snapshots", folder)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise OptionError(f"snapshots must be a folder that can be written to, and {nearest} is not")
    return folder
