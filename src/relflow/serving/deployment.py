"""The public class for serving. The web framework is imported only when an application is built."""

import gc
import json
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from pydantic import BaseModel

from relflow.errors import SchemaError, import_extra, import_object
from relflow.inference.preprocessing import resolve_preprocessors
from relflow.io.processors import Postprocessor, Preprocessor, Processor, validate_processors
from relflow.model import Model
from relflow.serialization import container
from relflow.serialization.model_file import dump_model
from relflow.serving.settings import Settings
lazy from relflow.pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from fastapi import FastAPI

# prometheus_client reads this variable on import. Workers also find their settings in the directory that it names.
WORKER_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"
SETTINGS_FILE = "settings.json"
# A worker cannot answer Uvicorn's health check while it imports PyTorch.
WORKER_HEALTH_TIMEOUT = 60
MODEL_SETTINGS = ("preprocess", "retain", "threshold")
PIPELINE_SETTINGS = ("database", "encoding", "sheet", "reload_interval")


class Deployment:
    """Serves a model or a pipeline over HTTP.

    Args:
        model: A live `Model` or `Pipeline`, in place of the file `checkpoint`.
        database: For a pipeline, anything that `Pipeline.predict` takes as its database.
        **settings: `checkpoint`, `host`, `port` and the other server settings.
    """

    def __init__(self, *, model: Model | Pipeline | None = None, database: object = None, **settings: object) -> None:
        if model is not None and settings.get("checkpoint") is not None:
            raise SchemaError("Deployment takes checkpoint= or model=, not both.")
        if model is not None and not isinstance(model, Model) and not isinstance(model, Pipeline):
            actual = type(model).__name__
            raise SchemaError(f"model= takes a Model or a Pipeline, not a {actual}. For a file, use checkpoint=.")
        location = os.fspath(database) if isinstance(database, str | os.PathLike) else None
        self.model, self.settings = model, Settings.from_environment(settings | {"database": location})
        # Live objects, which cannot be sent to a worker process.
        self._database = database if location is None else None
        self._processors: dict[str, Sequence[Processor]] = {}
        self._request_model: type[BaseModel] | None = None
        self._response_model: type[BaseModel] | None = None
        self._updates: list[tuple[tuple[object, ...], dict[str, Any]]] = []

    def forge(self, request: type[BaseModel] | None = None, response: type[BaseModel] | None = None) -> Self:
        """Validate each JSON record, and each JSON result, with a Pydantic class. OpenAPI shows those classes."""
        self._request_model, self._response_model = request, response
        return self

    def preprocess(self, processors: Processor | Sequence[Processor]) -> Self:
        """Run these on each request's records, in place of any given before. `()` means they arrive processed."""
        self._processors["preprocess"] = validate_processors(processors, Preprocessor)
        return self

    def postprocess(self, processors: Processor | Sequence[Processor]) -> Self:
        """Run these on each request's predictions, in place of any given before."""
        self._processors["postprocess"] = validate_processors(processors, Postprocessor)
        return self

    def update(self, *tests: object, **values: object) -> Self:
        """Apply `Model.update` when the application is built. A live model is edited in place."""
        self._updates.append((tests, values))
        return self

    def app(self) -> FastAPI:
        """Load the model, or the pipeline and its database, and return a FastAPI application."""
        return self._build_app(None)

    def serve(self) -> None:
        """Run Uvicorn until SIGTERM or Ctrl-C, then finish the accepted requests and return."""
        uvicorn, settings = import_extra("uvicorn", "serving"), self.settings
        from relflow.serving.protocol import HeaderTimeoutProtocol

        has_live_objects = self.model is not None or self._database is not None or self._processors or self._updates
        if settings.workers > 1 and (has_live_objects or self._request_model or self._response_model):
            raise SchemaError(
                "Each worker loads its own model, so workers > 1 needs checkpoint=, a path or URI for any database=, "
                'and none of the chainable methods. Give processors by import path, as preprocess=["module:name"].'
            )
        app: FastAPI | str = self.app()  # With workers too, so that a mistake is reported once, by this process.
        with ExitStack() as stack:
            if settings.workers > 1:
                app = f"{__name__}:{create_worker_app.__name__}"
                stack.enter_context(share_settings(settings))
                gc.collect()  # Frees this process's copy of the model and the database.
            else:
                tune_process(settings)
            if threading.current_thread() is threading.main_thread():
                # Uvicorn raises the signal again after a clean shutdown, which would give a failing exit status.
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
            uvicorn.run(
                app,
                factory=settings.workers > 1,
                http=partial(HeaderTimeoutProtocol, settings.body_timeout),
                ws="none",
                access_log=False,
                proxy_headers=False,
                timeout_worker_healthcheck=WORKER_HEALTH_TIMEOUT,
                **settings.model_dump(include={"host", "port", "workers", "log_level"}),
            )

    def _build_app(self, worker_directory: Path | None) -> FastAPI:
        for module in ("fastapi", "prometheus_client"):
            import_extra(module, "serving")
        # A module-level lazy import would be resolved by tools that inspect this module without the extra.
        from relflow.serving.app import create_app
        from relflow.serving.model_scorer import ModelScorer
        from relflow.serving.scorer import Hooks

        settings = self.settings
        for module in settings.imports:
            import_object(module)
        served = load_saved(settings.checkpoint) if self.model is None else self.model
        preprocessors = self._resolve_processors("preprocess", Preprocessor)
        postprocessors = self._resolve_processors("postprocess", Postprocessor)
        hooks = Hooks(preprocessors or (), postprocessors or (), self._request_model, self._response_model)
        model = served if isinstance(served, Model) else served.model
        if isinstance(served, Model):
            self._reject_options("model", PIPELINE_SETTINGS, {"database": self._database is not None})
            for tests, values in self._updates:
                served.update(*tests, **values)
            check_preprocessors(served, preprocessors)
        else:
            hook_usage = {"preprocess": preprocessors, "update": self._updates, "forge(request=)": self._request_model}
            self._reject_options("pipeline", MODEL_SETTINGS, hook_usage | {"flat": isinstance(settings.flat, str)})
        if settings.accelerator != "auto" or torch.cuda.is_available():
            model.to("cuda" if settings.accelerator == "auto" else settings.accelerator)
        is_unchanged_file = self.model is None and not self._updates
        checksum = container.read_metadata(settings.checkpoint, "sha256") if is_unchanged_file else hash_content(served)
        version = f"{model.version}+{checksum[:16]}"
        if isinstance(served, Model):
            return create_app(ModelScorer(served, settings, hooks, version), worker_directory)
        from relflow.serving.pipeline_scorer import PipelineScorer

        if (database := settings.database if self._database is None else self._database) is None:
            raise SchemaError("A pipeline reads its inputs from a database. Pass database= or --database.")
        return create_app(PipelineScorer(served, database, settings, hooks, version), worker_directory)

    def _resolve_processors(self, name: str, processor_type: type[Processor]) -> Sequence[Processor] | None:
        """Return the processors from the method `name` or else the setting `name`, or None if neither gives any."""
        if name in self._processors or not (paths := getattr(self.settings, name)):
            return self._processors.get(name)
        return validate_processors([import_object(path) for path in paths if path != "none"], processor_type)

    def _reject_options(self, kind: str, setting_names: Sequence[str], usage: Mapping[str, object]) -> None:
        given = [name for name in setting_names if getattr(self.settings, name) not in (None, ())]
        if names := given + [name for name, is_used in usage.items() if is_used]:
            raise SchemaError(f"{names[0]} does not apply to serving a {kind}. Remove it.")


def load_saved(path: str | os.PathLike[str]) -> Model | Pipeline:
    """Open a model file or a pipeline file."""
    return Pipeline.load(path) if container.read_container_kind(path) == "pipeline" else Model.load(path)


def check_preprocessors(model: Model, preprocessors: Sequence[Processor] | None) -> None:
    if preprocessors is None and (saved_names := model._model_state.preprocessors):
        raise SchemaError(
            f"This model was trained on data preprocessed by {', '.join(saved_names)}. Give the import path of each, "
            'as preprocess=["module:name"] or --preprocess module:name, or "none" if clients send processed records.'
        )
    resolve_preprocessors(model._model_state, preprocessors)


def hash_content(served: Model | Pipeline) -> str:
    """Return the checksum that a file of `served` would have."""
    if isinstance(served, Model):  # `save` is refused inside an override, and serving is not.
        tensors: dict[str, torch.Tensor] = {}
        content = container.pack_value(dump_model(served._prepare_inference(), served.batch_size), tensors)
        return container.compute_checksum(json.dumps(content, default=repr), tensors)
    with tempfile.TemporaryDirectory() as directory:
        return container.read_metadata(served.save(Path(directory, "pipeline.rf")), "sha256")


@contextmanager
def share_settings(settings: Settings) -> Iterator[None]:
    """Give worker processes a private directory that holds `settings`."""
    previous = os.environ.get(WORKER_DIRECTORY)
    with tempfile.TemporaryDirectory(prefix="relflow-") as directory:
        Path(directory, SETTINGS_FILE).write_text(settings.model_dump_json(), "utf-8")
        os.environ[WORKER_DIRECTORY] = directory
        try:
            yield
        finally:
            del os.environ[WORKER_DIRECTORY]
            os.environ.update({} if previous is None else {WORKER_DIRECTORY: previous})


def create_worker_app() -> FastAPI:
    directory, deployment = Path(os.environ[WORKER_DIRECTORY]), Deployment()
    deployment.settings = Settings.model_validate_json((directory / SETTINGS_FILE).read_bytes())
    app = deployment._build_app(directory)
    tune_process(deployment.settings)
    return app


def tune_process(settings: Settings) -> None:
    """Configure a process that only serves."""
    torch.set_num_threads(settings.threads)
    gc.freeze()  # A full collection would otherwise traverse all of PyTorch's objects during a request.
