"""The dashboard's page and files. Its data comes from `watching`."""

from fastapi import FastAPI
from fastapi.responses import RedirectResponse, Response


def attach(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")
