"""Where NVIDIA's wheels keep their libraries, which is on no search path."""

from importlib import metadata


def wheel_files(wheel: str) -> dict[str, str]:
    """The path of each file, by its name. There are none if the wheel is not installed."""
    try:
        return {file.name: str(file.locate()) for file in metadata.files(wheel) or ()}
    except metadata.PackageNotFoundError:
        return {}
