"""The FastAPI application: the routes other than `/predict`, and periodic work."""

import asyncio
import html
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from relflow.serving.middleware import PredictMiddleware
from relflow.serving.model_scorer import ModelScorer
from relflow.serving.openapi import build_openapi
from relflow.serving.responses import JSON, make_error_response
lazy from relflow.serving.pipeline_scorer import PipelineScorer
lazy from relflow.serving.reloading import Reloader

# Seconds between flushes of buffered metrics, and between checks for a due reload.
POLL_INTERVAL = 0.5


async def run_periodically(function: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(POLL_INTERVAL)
        await asyncio.to_thread(function)


def create_app(scorer: ModelScorer | PipelineScorer, worker_directory: Path | None) -> FastAPI:
    reloader = None if isinstance(scorer, ModelScorer) else Reloader(scorer, worker_directory)

    @asynccontextmanager
    async def run_background_task(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(run_periodically(reloader.reload_if_due if reloader else scorer.metrics.flush))
        yield
        task.cancel()

    # FastAPI's own pages load remote scripts, and its telemetry would read environment variables without our prefix.
    app = FastAPI(docs_url=None, redoc_url=None, telemetry={"auto_configure": False}, lifespan=run_background_task)
    document = build_openapi(scorer)
    app.openapi = lambda: document  # type: ignore[method-assign]
    app.add_middleware(PredictMiddleware, scorer=scorer)

    @app.get("/health")
    async def get_health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(scorer.metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs")
    async def get_docs() -> Response:
        text = html.escape(json.dumps(document, indent=2, ensure_ascii=False))
        return HTMLResponse(
            f'<!doctype html><title>API</title><a href="openapi.json">openapi.json</a><pre>{text}</pre>'
        )

    if reloader:

        @app.post("/reload")
        def reload_database() -> Response:
            if not reloader.request_reload():
                raise HTTPException(500, "The reload failed, so the earlier data is still served. See the log.")
            return JSONResponse({"status": "reloaded"})

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        body = make_error_response(error.status_code, error.detail).body
        return Response(body, error.status_code, error.headers, JSON)

    return app
