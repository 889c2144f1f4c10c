"""The one schema of options. Python, HTTP, the flags and darkserve.toml take their names, checks and help from it."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetJsonSchemaHandler, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from darkserve.errors import OptionError

Decode = Literal["auto", "cpu", "gpu"]  # where video is decoded
DEFAULT_DECODE: Decode = "auto"
ModelKey = Any  # which model runs a request: its name in the server, and its `Runner` in a program
LEAST_TILE = 32
_WIDEST_MARGIN = 5
_LARGEST_COUNT = 2**31 - 1  # engines hold counts as int32
_WORDS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


def refusal(name: str, wanted: str, value: object) -> OptionError:
    return OptionError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def suggestion(word: str, among: Iterable[str]) -> str:
    """A question that ends a message, if `word` looks like a slip for one of `among`."""
    known = {candidate.lower(): candidate for candidate in among}
    matches = get_close_matches(word[:100].lower(), known, 1)
    return f" Did you mean {known[matches[0]]!r}?" if matches else ""


def parse_fraction(name: str, value: Any, most: int = 1) -> float:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(value)
            if 0 <= number <= most:
                return number
    raise refusal(name, f"a number from 0 to {most}", value)


def parse_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        with suppress(ValueError):
            number = int(value)
            if number >= least:
                return min(number, _LARGEST_COUNT)
    raise refusal(name, f"a whole number, {least} or more", value)


def parse_rate(name: str, value: Any) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < float("inf"):
        return float(value)
    raise refusal(name, "a number above 0", value)


def parse_switch(name: str, value: Any) -> bool:
    if isinstance(value, str | Integral | np.bool_):
        word = str(value).strip().lower()
        if word in _WORDS:
            return _WORDS[word]
    raise refusal(name, "true or false", value)


def parse_decode(name: str, value: Any) -> Decode:
    if value not in get_args(Decode):
        raise refusal(name, "auto, cpu or gpu", value)
    return value


def parse_size(value: Any) -> tuple[int, int]:
    """A network's (width, height), from a pair, `608x352`, or one number for a square."""
    sides = value if isinstance(value, Iterable) else [value]
    if isinstance(value, str):
        sides = value.lower().split("x")
    with suppress(OptionError):
        lengths = [parse_count("size", side) for side in sides]
        if len(lengths) in (1, 2):
            return lengths[0], lengths[-1]
    raise refusal("size", "a width and a height, such as 608x352", value)


def chosen_precision(precision: str | None, half: bool) -> str | None:
    """What `--precision` and `--half` ask for together; None leaves the choice to the model."""
    if half and precision not in (None, "fp16"):
        raise OptionError(f"--half means fp16, so it cannot go with --precision {precision}")
    return "fp16" if half else precision


def _parse_classes(name: str, value: Any) -> tuple[str | int, ...] | None:
    if isinstance(value, str):
        return tuple(dict.fromkeys(item.strip() for item in value.split(",") if item.strip())) or None
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else [value]
    if any(isinstance(item, bool) or not isinstance(item, str | Integral) for item in items):
        raise refusal(name, "labels or class ids", value)
    return tuple(dict.fromkeys(item if isinstance(item, str) else int(item) for item in items))


def _parse_tile(name: str, value: Any) -> int | str | None:
    if str(value).strip().lower() == "auto":
        return "auto"
    with suppress(OptionError):
        return "auto" if parse_switch(name, value) else None
    with suppress(OptionError):
        return parse_count(name, value, LEAST_TILE)
    raise refusal(name, f"auto, off, or a side of {LEAST_TILE} pixels or more", value)


def _parse_model(name: str, value: Any) -> str | None:
    if not isinstance(value, str):
        raise refusal(name, "a model's name, or off", value)
    return None if value.strip().lower() in ("", "off") else value


@dataclass(frozen=True, eq=False)
class Kind:
    """A type of option, as pydantic metadata: how its value is checked, and how it is written outside Python."""

    parse: Callable[[str, Any], Any]  # raises OptionError, which pydantic lets through
    type: type  # of its flag
    json_schema: dict[str, Any]  # of its HTTP field
    toml_types: tuple[Any, ...]
    wanted: str  # what a message about darkserve.toml asks for

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        optional = NoneType in get_args(source)

        def validate(value: Any, info: core_schema.ValidationInfo) -> Any:
            if value is None and optional:
                return None
            return self.parse(info.field_name or "", value)

        return core_schema.with_info_plain_validator_function(validate)

    def __get_pydantic_json_schema__(self, schema: core_schema.CoreSchema, handler: GetJsonSchemaHandler) -> Any:
        return dict(self.json_schema)


FRACTION = Kind(parse_fraction, float, {"type": "number", "minimum": 0, "maximum": 1}, (int, float), "a number")
_COUNT = Kind(parse_count, int, {"type": "integer", "minimum": 1}, (int,), "a whole number")
_SWITCH = Kind(parse_switch, bool, {"type": "boolean"}, (bool,), "true or false")
_CLASSES = Kind(_parse_classes, str, {"type": "string"}, (list, str, int), "a list of labels or ids")
_TILE = Kind(_parse_tile, str, {"type": "string"}, (str, int), '"auto" or a number of pixels')
_MARGIN = Kind(
    partial(parse_fraction, most=_WIDEST_MARGIN),
    float,
    {"type": "number", "minimum": 0, "maximum": _WIDEST_MARGIN},
    (int, float),
    "a number",
)
_MODEL = Kind(_parse_model, str, {"type": "string"}, (str,), "a model in quotes")


@dataclass(frozen=True)
class _NoneMeans:
    """How help shows a default of None."""

    text: str


class Option(NamedTuple):
    """What a flag, an HTTP field or a TOML key is made from."""

    kind: Kind
    help: str
    default: str  # as help shows it


def _describe(field: FieldInfo) -> Option:
    metadata = {type(item): item for item in field.metadata}
    default = metadata[_NoneMeans].text if field.default is None else str(field.default).lower()
    return Option(metadata[Kind], field.description or "", default)


class Options(BaseModel):
    """Valid options, immutable and hashable. Each may be given as text, and is held as its own type."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def describe(cls) -> dict[str, Option]:
        return {name: _describe(field) for name, field in cls.model_fields.items()}

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        known = cls.model_fields
        for name in names:
            if name not in known:
                hint = suggestion(name, known) or f" The options are {', '.join(known)}."
                raise OptionError(f"There is no option {reprlib.repr(name)}.{hint}")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, values: Any) -> Any:
        cls.check_names(values)
        return values

    def updated(self, values: Mapping[str, Any]) -> Self:
        """These options with `values` in their place. A None changes nothing; an unknown name is refused."""
        if not values:
            return self
        self.check_names(values)
        given = {name: value for name, value in values.items() if value is not None}
        if not given:
            return self
        checked = self.model_validate(given)
        return self.model_copy(update={name: getattr(checked, name) for name in given})


class DetectOptions(Options):
    threshold: Annotated[float, FRACTION] = Field(default=0.25, description="The least score.")
    nms: Annotated[float, FRACTION] = Field(default=0.45, description="The overlap limit; 0 turns NMS off.")
    agnostic: Annotated[bool, _SWITCH] = Field(
        default=False, description="One label for each object, with NMS across classes."
    )
    best_class: Annotated[bool, _SWITCH] = Field(default=False, description="Give each box only its best class.")
    classes: Annotated[tuple[str | int, ...] | None, _CLASSES, _NoneMeans("all")] = Field(
        default=None, description="The labels or ids to keep, such as dog,2."
    )
    max_detections: Annotated[int, _COUNT] = Field(
        default=1000, description="The most detections to give; the best are kept."
    )
    letterbox: Annotated[bool | None, _SWITCH, _NoneMeans("the cfg's")] = Field(
        default=None, description="Keep the aspect ratio."
    )
    tile: Annotated[int | Literal["auto"] | None, _TILE, _NoneMeans("off")] = Field(
        default=None, description="Also search tiles: auto, or a side in pixels."
    )
    hier_thresh: Annotated[float, FRACTION] = Field(
        default=0.5, description="How sure a WordTree must be to go one level down."
    )
    then: Annotated[ModelKey | None, _MODEL, _NoneMeans("off")] = Field(
        default=None, description="A second model to run on each box: a detector or a classifier."
    )
    then_classes: Annotated[tuple[str | int, ...] | None, _CLASSES, _NoneMeans("all")] = Field(
        default=None, description="The labels or ids whose boxes the second model gets."
    )
    then_margin: Annotated[float, _MARGIN] = Field(
        default=0.1, description="Widen each side of its crop by this share of the box."
    )
    then_window: Annotated[bool, _SWITCH] = Field(
        default=False, description="Give it an unscaled window of its own size, centred on the box."
    )
    then_threshold: Annotated[float | None, FRACTION, _NoneMeans("its own")] = Field(
        default=None, description="The least score for a second detector."
    )

    @property
    def reported_threshold(self) -> float:
        """The least score of the boxes that the user gets. A tracker also asks for lower ones."""
        return self.threshold


class ClassifyOptions(Options):
    top: Annotated[int, _COUNT] = Field(default=5, description="How many classes to give.")

    # So that the runtime can ask any request's options for these.
    tile: ClassVar[None] = None
    then: ClassVar[None] = None


def check_second_model(first: str, options: DetectOptions, second: str, defaults: Options, same: bool) -> None:
    """Refuses a model that cannot follow the first. It has those `defaults`, and `same` says that the two are one."""
    if same:
        raise OptionError(f"then: {first} cannot follow itself. Name another model")
    if isinstance(defaults, DetectOptions):
        if defaults.then:
            raise OptionError(f"then: {second} has a second model of its own, and there are only two stages")
    elif options.then_threshold is not None:
        raise OptionError(f"then_threshold is for a second detector, and {second} is a classifier")
