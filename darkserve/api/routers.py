"""The routers of the wire formats."""

from typing import Any

from fastapi import APIRouter


def make_router(tag: str, **settings: Any) -> APIRouter:
    """Its operations go by their routes' names, from which generated clients name their functions."""
    return APIRouter(tags=[tag], generate_unique_id_function=lambda route: route.name, **settings)
