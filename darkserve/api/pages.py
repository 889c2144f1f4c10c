"""What a browser asks for: the page to try the models, /docs, and their files."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from darkserve.api import document
from darkserve.api.context import context_of
from darkserve.formats.locate import BUILT_IN, shipped_cfgs

PAGE = Path(__file__).with_name("page")

router = APIRouter(include_in_schema=False)


def page_response(file: Path) -> FileResponse:
    return FileResponse(file, headers={"Cache-Control": "no-cache"})


@router.get("/")
async def page() -> FileResponse:
    return page_response(PAGE / "index.html")


@router.get("/docs")
async def docs(request: Request) -> HTMLResponse:
    root = "../" if context_of(request.scope).trailing_slash else ""  # relative links work behind any proxy
    return get_swagger_ui_html(
        title="darkserve API",
        openapi_url=f"{root}openapi.json",
        swagger_js_url=f"{root}static/swagger-ui/swagger-ui-bundle.js",
        swagger_css_url=f"{root}static/swagger-ui/swagger-ui.css",
        swagger_favicon_url=f"{root}static/icon.svg",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


@router.get("/openapi.json")
async def openapi(request: Request) -> JSONResponse:
    context = context_of(request.scope)
    example = BUILT_IN
    if context.authorized:  # the models' names are not for others
        engines = request.app.worker.engines
        example = engines.default_model or next(iter(engines.models), BUILT_IN)
    return JSONResponse(document.as_served(request.app.openapi(), context.prefix, example))


@router.api_route("/static/sample.jpg", methods=["GET", "HEAD"])  # or the folder below would take a HEAD
async def sample() -> FileResponse:
    return FileResponse(shipped_cfgs()[BUILT_IN].with_name("sample.jpg"))


router.mount("/static/swagger-ui", StaticFiles(packages=[("fastapi_offline", "static")]))
router.mount("/static", StaticFiles(directory=PAGE))
