"""`darkserve serve`."""

import os
import sys
from typing import Any

import typer

from darkserve.cli import serve_flags, serve_logs
from darkserve.errors import DarkserveError
from darkserve.serve.settings import Settings


def serve(**given: Any) -> None:
    """Serve models over HTTP. If DARKSERVE_API_KEY is set, requests must carry it."""
    if sys.platform == "win32":  # before the imports, which need Unix
        raise DarkserveError("serve does not run on Windows itself. Use WSL2 or Docker; see docs/install.md#systems")
    from darkserve.api.server import make_server
    from darkserve.serve.launch import run_server

    run_server(_configure(**given), make_server)


def _configure(**given: Any) -> Settings:
    """Checks the flags, and sets up the log."""
    variable = os.environ.get("DARKSERVE_MODEL", "")
    if given["model"] == variable.split() and os.path.exists(variable):  # noqa: PTH110 (Path.exists may raise)
        given["model"] = [variable]  # one path with spaces, not a list
    settings = Settings.parse(given)
    serve_logs.configure(settings.log_format)
    return settings


def configure_from_environment() -> Settings:
    """Sets up the log and gives the settings, as `darkserve serve` with no flags would."""
    app = typer.Typer(add_completion=False)
    app.command()(_configure)
    return typer.main.get_command(app).main([], standalone_mode=False)


vars(serve)["__signature__"] = vars(_configure)["__signature__"] = serve_flags.signature()
