"""/openapi.json, and /docs, which renders it without scripts or anything fetched from another host."""

import json
from functools import cache
from typing import Any, TypedDict

from fastapi import APIRouter, FastAPI
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader
from pydantic.json_schema import models_json_schema

from regraft.server.protocol import (
    ChatCompletionRequest,
    ClassifyRequest,
    CompletionRequest,
    RequestBody,
    TopLogprobsRequest,
)

_REFERENCE_PREFIX = "#/components/schemas/"


class RouteDescription(TypedDict):
    """Keyword arguments of `APIRouter.post`."""

    openapi_extra: dict[str, Any]
    responses: dict[int | str, dict[str, Any]]


def describe_route(body_class: type[RequestBody], response_class: type, can_stream: bool = False) -> RouteDescription:
    """Describe a route that parses its own body. FastAPI would parse a declared body on the event loop."""
    body_schema = {"$ref": _REFERENCE_PREFIX + body_class.__name__}
    response: dict[str, Any] = {"model": response_class}
    if can_stream:
        response["content"] = {"text/event-stream": {}}
    return RouteDescription(
        openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": body_schema}}}},
        responses={200: response},
    )


def create_docs_router(app: FastAPI) -> APIRouter:
    """Return the routes that describe `app`."""
    router = APIRouter(include_in_schema=False)

    @cache
    def create_document() -> dict[str, Any]:
        body_classes = (ChatCompletionRequest, CompletionRequest, TopLogprobsRequest, ClassifyRequest)
        _, body_schemas = models_json_schema(
            [(body_class, "validation") for body_class in body_classes], ref_template=_REFERENCE_PREFIX + "{model}"
        )
        document = app.openapi()
        document["components"]["schemas"] |= body_schemas["$defs"]
        document["components"]["securitySchemes"] = {"api_key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"api_key": []}, {}]
        return document

    # FastAPI runs these synchronous functions on worker threads.
    @router.get("/openapi.json")
    def get_openapi_document() -> dict[str, Any]:
        return create_document()

    @router.get("/docs")
    def get_docs_page() -> HTMLResponse:
        environment = Environment(loader=PackageLoader("regraft.server"), autoescape=True)
        environment.filters["json"] = json.dumps
        template = environment.get_template("docs.html")
        return HTMLResponse(template.render(document=create_document(), reference_prefix=_REFERENCE_PREFIX))

    return router
