"""The command line. The command `name` is the function `name` of the module `darkserve.cli.name`."""

import importlib
import io
import logging
import os
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from darkserve.errors import DarkserveError, OptionError
from darkserve.redaction import redact
from darkserve.system import interrupts
from darkserve.system.terminal import printable_lines
from darkserve.system.version import VERSION

COMMANDS = ("serve", "detect", "classify", "bench", "inspect", "eval", "quantize", "export", "pull", "doctor")
# Who repeats one of these means to add to it, and not to override it.
_ONCE = (
    *("--model", "--models", "--weights", "--names", "--map", "--classes", "--calibrate"),
    *("--output", "--out", "--out-coco", "--save", "--save-crops"),
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"darkserve {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An inference server for Darknet (YOLO) models: cfg and weights in, boxes out."""


class _LogFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable_lines(record.message)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses a repeated flag of `_ONCE`. The parser would keep the last, and tell nobody of the others."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(given).items():
            flag = max(parameter.opts, key=len)
            if count > 1 and flag in _ONCE and not parameter.multiple:
                advice = "Separate the classes with commas" if flag == "--classes" else "Give it once"
                raise OptionError(f"{flag} is given {count} times, but only one can be used. {advice}")
        return super().parse_args(ctx, args)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """The parser's refusals repeat an argument, which may be a camera's address."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(getattr(error, "message", None), str):  # Typer does not export their class
                vars(error)["message"] = redact(vars(error)["message"])
            raise


def main() -> None:
    app = typer.Typer(
        cls=_Commands, callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    # Importing only the command that runs keeps the quick ones quick.
    for name in [word for word in sys.argv[1:2] if word in COMMANDS] or COMMANDS:
        app.command(name, cls=_Command)(getattr(importlib.import_module(f"darkserve.cli.{name}"), name))
    if sys.stdout is None:  # it was closed, as by a script that starts a service
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name or label that the terminal cannot show is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] != ["serve"]:  # which has handlers of its own
        interrupts.install()
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("darkserve").setLevel(logging.INFO)
    try:
        app(prog_name="darkserve")
    except (DarkserveError, OSError) as error:
        print(f"darkserve: {printable_lines(str(error))}", file=sys.stderr)
        sys.exit(2)
