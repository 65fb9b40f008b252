"""The playground: static files that compare the base with a steered model, and a classifier with its overlays."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"


def add_playground_routes(app: FastAPI) -> None:
    """Serve the page at /, and its script and style sheet under /static."""
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_playground() -> FileResponse:
        headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        return FileResponse(_STATIC_DIRECTORY / "index.html", headers=headers)
