"""Assembles the ASGI application."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from regraft.domain.classifier.model import Classifier
from regraft.domain.overlay.model import Overlay
from regraft.engine.async_engine import AsyncEngine
from regraft.errors import RegraftError
from regraft.proxy.runtime import ProxyRuntime
from regraft.server.api_docs import create_docs_router
from regraft.server.auth import AccessPolicy
from regraft.server.classification import ClassificationService
from regraft.server.errors import APIError, ErrorResponse
from regraft.server.metrics import Metrics
from regraft.server.middleware import RequestMiddleware
from regraft.server.openai.models import create_models_router
from regraft.server.openai.routes import GenerationService
from regraft.server.playground import add_playground_routes

# For parsing, tokenizing and serializing. With asyncio's default, a few large requests would occupy all of them.
_WORKER_THREADS = 32


def create_app(
    runtimes: Mapping[str, ProxyRuntime],
    classifier: Classifier | None = None,
    overlays: Mapping[str, Overlay] | None = None,
    *,
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
    max_queue: int = 1024,
) -> FastAPI:
    """Return an application that serves `runtimes` and `overlays` by name. The runtimes share one base and engine."""
    overlays = overlays or {}
    metrics = Metrics()
    engine = AsyncEngine(next(iter(runtimes.values())).engine, max_queue, metrics) if runtimes else None
    classification = ClassificationService(classifier, overlays, metrics, max_queue) if classifier else None

    @asynccontextmanager
    async def run_workers(app: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_WORKER_THREADS, "worker"))
        with ExitStack() as exit_stack:
            if engine:
                exit_stack.enter_context(engine)
            if classification:
                exit_stack.callback(asyncio.create_task(classification.scheduler.run_batches()).cancel)
            yield

    app = FastAPI(
        title="regraft",
        version=version("regraft"),
        lifespan=run_workers,
        openapi_url=None,
        responses={"4XX": {"model": ErrorResponse}},
    )
    app.add_middleware(RequestMiddleware, policy=AccessPolicy(api_key, cors_origins))
    if cors_origins:  # added last, so it runs first: a preflight request carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    if engine:
        app.include_router(GenerationService(runtimes, engine).router)
    app.include_router(create_models_router(runtimes, overlays))
    if classification:
        app.include_router(classification.router)
    app.include_router(create_docs_router(app))
    add_playground_routes(app)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        """Report that the server is up. It needs no key."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RegraftError)
    @app.exception_handler(HTTPException)
    async def handle_error(request: Request, error: Exception) -> Response:
        return APIError.from_exception(error).to_response()

    return app


def split_runtime(runtime: ProxyRuntime, base_name: str, expert_names: Sequence[str]) -> dict[str, ProxyRuntime]:
    """Return a runtime for each of the ensemble's experts by name, followed by one for the base alone."""
    ensemble = runtime.ensemble
    runtimes = {name: runtime.with_ensemble(ensemble.select_pair(index)) for index, name in enumerate(expert_names)}
    runtimes[base_name] = runtime.with_ensemble(ensemble.select_model(0))
    return runtimes
