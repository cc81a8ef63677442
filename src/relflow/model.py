"""The public model class."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa
import torch

from relflow import edits
from relflow.datatypes.base import FieldSnapshot
from relflow.datatypes.capabilities import CustomHeadType
from relflow.datatypes.stats import StatsByAddress
from relflow.errors import SchemaError
from relflow.inference import predict
from relflow.inference.arguments import choose_source, make_datamodule, resolve_device, validate_batch_size
from relflow.inference.predict import Retain, concat_tables
from relflow.inference.preprocessing import record_preprocessors
from relflow.io.atomic import write_atomically
from relflow.io.datamodules import ArrowDataModule
from relflow.io.processors import Postprocessor, Processor, apply_processors, validate_processors
from relflow.io.sources import Source
from relflow.io.writer import Writer
from relflow.schema import predicates, presets
from relflow.schema.address import Address
from relflow.schema.masks import Stage
from relflow.schema.nodes import Node, is_node
from relflow.schema.tree import Schema
from relflow.schema.unused_options import describe_unused_options
from relflow.serialization import container, model_file
from relflow.serialization.migrations import Content
from relflow.serialization.model_state import ModelState
lazy from relflow.evaluation.anomaly import score_anomalies
lazy from relflow.evaluation.attribution import explain_prediction
lazy from relflow.evaluation.drift import detect_drift
lazy from relflow.evaluation.evaluate import evaluate_model
lazy from relflow.evaluation.importance import compute_importance
lazy from relflow.evaluation.model_summary import format_model_tree
lazy from relflow.evaluation.report import Report
lazy from relflow.schema import yaml_io
lazy from relflow.training import fit

# One processor, several, or None if the argument is not given.
type Processors = Processor | Sequence[Processor] | None
type FilePath = str | os.PathLike[str]

EDIT_LOCK = "an edit is running"
OVERRIDE_LOCK = "an override is open"


class Model:
    """The shape of a record, and what training has learned about it.

    Keywords that hold a field or a `Branch` name the record's children. The others are `d_model`, `n_layers` and
    `n_heads`, which a preset such as `Model.xs(...)` fills in; `name`, a label; `batch_size`, a default for
    every call; and the options of `Branch`, which apply to the root. `Model(schema)` starts an existing schema afresh.
    """

    xs = presets.factory("xs")
    sm = presets.factory("sm")
    md = presets.factory("md")
    lg = presets.factory("lg")
    xl = presets.factory("xl")

    def __init__(self, /, *args: Schema, **keywords: Any) -> None:
        options = {key: keywords.pop(key) for key in ("schema", "batch_size") if not is_node(keywords.get(key, Node))}
        schema = args[0] if args else options.get("schema")
        if schema is not None and (keywords or len(args) > 1 or not isinstance(schema, Schema)):
            raise SchemaError("Model takes either one Schema, or fields and options as keywords.")
        self._model_state = ModelState(schema or Schema.from_tree(**keywords))
        self.batch_size = validate_batch_size(options.get("batch_size"))
        self.device = "cpu"
        self.compiled = False
        self.trainer: fit.TrainerState | None = None
        """The step count, epoch count and metrics of the last fit in this process, or None."""
        self._lock_reasons: list[str] = []
        if schema is None:
            for message in describe_unused_options(self.schema):
                warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__),))
            for leaf in self.schema.active_leaves.values():
                if isinstance(leaf, CustomHeadType):
                    leaf.warn_about_schema(self.schema)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lock_reasons": []}  # A copy is not locked by what the original is doing.

    @property
    def version(self) -> str:
        """The relflow version that saved the model, or the installed one if it was not loaded from a file."""
        return self._model_state.version

    @property
    def schema(self) -> Schema:
        return self._model_state.schema

    @property
    def field_stats(self) -> StatsByAddress:
        return self._model_state.field_stats

    @property
    def preset(self) -> presets.Preset | None:
        return self.schema.preset

    @property
    def history(self) -> list[dict[str, float]]:
        """The losses and metrics at each validation of the last fit."""
        return self._model_state.history

    def fit(
        self,
        data: Source = None,
        *,
        validate: Source = None,
        preprocess: Processors = None,
        datamodule: ArrowDataModule | None = None,
        **options: object,
    ) -> Self:
        """Train, starting from whatever the model has learned already, and keep the best weights.

        Args:
            data: An Arrow table or dataset, a pandas or Polars frame, dicts, a path, directory or glob,
                a function that yields batches, or a data module.
            validate: Validation records. Without any, some are held out: the newest if the schema has a cutoff.
            preprocess: One or more `@rf.preprocess` functions.
            datamodule: A data module, in place of `data`.
            **options: The training options, and those of Lightning's `Trainer`, such as `max_epochs`.
        """
        module = make_datamodule(self._model_state, choose_source(data, datamodule), Stage.train, preprocess)
        if validate is not None:
            if Stage.validate in module.splits:
                raise SchemaError("The data module has a validation split already, so fit takes no validate=.")
            module.splits[Stage.validate] = module.open_split(validate, Stage.validate)
        options = {"batch_size": self.batch_size} | options
        with self._acquire_edit_lock("a fit is running", allow=OVERRIDE_LOCK):
            self._model_state, self.trainer = fit.run_fit(self._model_state, module, options, self.compiled)
            record_preprocessors(self._model_state, module.processors[Stage.train] or ())
        return self

    def validate(
        self, data: Source = None, *, preprocess: Processors = None, datamodule: Source = None, **options: object
    ) -> list[dict[str, float]]:
        """Return metrics on labelled records, as a list of one dict, which is Lightning's format."""
        return self._run_validation(choose_source(data, datamodule), Stage.validate, preprocess, options)

    def test(
        self, data: Source = None, *, preprocess: Processors = None, datamodule: Source = None, **options: object
    ) -> list[dict[str, float]]:
        """Like `validate`, for a data module's test split, and with its own sample of masks."""
        return self._run_validation(choose_source(data, datamodule), Stage.test, preprocess, options)

    def _run_validation(
        self, data: Source, stage: Stage, preprocess: Processors, options: dict[str, object]
    ) -> list[dict[str, float]]:
        predict.require_fitted(self._model_state)
        module = make_datamodule(self._model_state, data, stage, preprocess)
        return [fit.validate_model(self._model_state, module, stage, options)]

    def predict(
        self,
        data: Source = None,
        preprocess: Processors = None,
        postprocess: Processors = (),
        retain: Retain = (),
        *,
        batch_size: int | None = None,
        flat: bool | str = False,
        threshold: float | None = None,
        callbacks: Writer | Iterable[Writer] = (),
        return_predictions: bool = True,
        datamodule: ArrowDataModule | None = None,
        accelerator: str | None = None,
        devices: int | str = 1,
    ) -> pa.Table:
        """Predict every target, in the order of the records.

        Args:
            data: Anything that `fit` takes, or one dict.
            preprocess: The functions that training used, or `()` if the data is already processed.
            postprocess: One or more `@rf.postprocess` functions, run on the result.
            retain: Top-level columns to copy into the result, or `"*"` for all.
            batch_size: The maximum number of records in one forward pass.
            flat: Return plain columns instead of a struct. A branch's address selects one row for each of its items.
            threshold: In flat output, the probability from which a Boolean is true.
            callbacks: A `Writer`, or a list of them.
            return_predictions: With a `Writer`, `False` returns nothing, so that memory stays bounded.
            datamodule: A data module, in place of `data`.
            accelerator: `"cpu"`, `"gpu"`, `"auto"` or a device for this call. The default is set by `to`.
            devices: The number of devices, which must be 1.
        """
        if devices not in (1, "1", "auto"):
            raise SchemaError(f"predict runs on one device, so devices must be 1, not {devices!r}.")
        data, postprocessors = choose_source(data, datamodule), validate_processors(postprocess, Postprocessor)
        if postprocessors and not return_predictions:
            raise SchemaError("With return_predictions=False, give the postprocessor to the Writer instead.")
        model_state, batch_size = (
            self._prepare_inference(accelerator),
            validate_batch_size(batch_size) or self.batch_size,
        )
        tables = predict.iter_predictions(model_state, data, preprocess, retain, batch_size, flat, threshold)
        if callbacks or not return_predictions:
            tables = predict.write_predictions(tables, callbacks, data, return_predictions)
        if not return_predictions:
            return None
        table = concat_tables(list(tables))
        return concat_tables(apply_processors(postprocessors, table)) if postprocessors else table

    def predict_batches(
        self,
        data: Source,
        preprocess: Processors = None,
        retain: Retain = (),
        *,
        batch_size: int | None = None,
        flat: bool | str = False,
        threshold: float | None = None,
    ) -> Iterator[pa.Table]:
        """Like `predict`, a few thousand records at a time."""
        model_state, batch_size = self._prepare_inference(), validate_batch_size(batch_size) or self.batch_size
        return predict.iter_predictions(model_state, data, preprocess, retain, batch_size, flat, threshold)

    def embed(
        self,
        data: Source,
        at: str = "/",
        *,
        retain: Retain = (),
        preprocess: Processors = None,
        batch_size: int | None = None,
    ) -> pa.Table:
        """Return a unit vector for each record, or for each item of the branch `at`, with the retained columns."""
        model_state, batch_size = self._prepare_inference(), validate_batch_size(batch_size) or self.batch_size
        chunks = predict.iter_chunks(model_state, data, Stage.predict, preprocess, retain)
        return concat_tables([predict.embed_chunk(model_state, chunk, at, batch_size) for chunk in chunks])

    def _prepare_inference(self, accelerator: str | None = None) -> ModelState:
        """Return the fitted state, with its network on the device to predict on."""
        model_state, device = self._model_state, self.device if accelerator is None else resolve_device(accelerator)
        predict.require_fitted(model_state)
        if (device, self.compiled) != model_state.network.placement:
            model_state.network.set_device(device, self.compiled)
        return model_state

    def to(self, device: str | torch.device) -> Self:
        """Predict on another device, such as `"cuda"`. Training chooses its own, through `accelerator=`."""
        self.device = resolve_device(device)
        return self

    def compile(self) -> Self:
        """Run the feed-forward blocks through `torch.compile`, in training and prediction."""
        self.compiled = True
        return self

    def evaluate(self, data: Source, by: str | None = None, *, preprocess: Processors = None) -> Report:
        """Return metrics with intervals and baselines on labelled records, also for each value of column `by`."""
        return evaluate_model(self._prepare_inference(), data, by, preprocess)

    def importance(self, data: Source, *, preprocess: Processors = None) -> pa.Table:
        """Return how much the loss on labelled records rises when each field or branch is shuffled."""
        return compute_importance(self._prepare_inference(), data, preprocess)

    def explain(
        self,
        record: Source,
        target: str | None = None,
        item: int | Sequence[int] | None = None,
        *,
        preprocess: Processors = None,
    ) -> pa.Table:
        """Return the fields and items that moved one prediction. `item` is a nested target's source position."""
        return explain_prediction(self._prepare_inference(), record, target, item, preprocess)

    def surprise(self, data: Source, *, retain: Retain = (), preprocess: Processors = None) -> pa.Table:
        """Return how unlikely each reconstructable value is, given the rest of its record, and each record's total."""
        return concat_tables(score_anomalies(self._prepare_inference(), data, preprocess, retain))

    def detect_drift(self, data: Source, *, preprocess: Processors = None) -> pa.Table:
        """Compare each input with its training distribution. Return `field`, `score` (0 to 1) and `drifted`."""
        return detect_drift(self._prepare_inference(), data, preprocess)

    def __repr__(self) -> str:
        return format_model_tree(self._model_state)

    def select(self, *tests: object, include_root: bool = True) -> list[Node]:
        """Return the nodes that pass every test, parents first. A test is an address, a `where` or a function."""
        return predicates.select_nodes(self.schema, tests, include_root)

    def update(self, *tests: object, strict: bool = True, include_root: bool = True, **values: object) -> None:
        """Set options on the matching nodes. With `strict=False`, nodes that lack an option are skipped."""
        with self._acquire_edit_lock(EDIT_LOCK):
            self._model_state = edits.update_nodes(self._model_state, tests, include_root, values, strict)

    def extend(self, /, *tests: object, fields: Mapping[str, object] | None = None, **children: object) -> None:
        """Add children to one branch, by default the root. They change no prediction until the next fit."""
        with self._acquire_edit_lock(EDIT_LOCK):
            self._model_state = edits.extend_branch(self._model_state, tests, fields, children)

    def delete(self, test: object, *tests: object) -> None:
        """Remove the matching nodes and their descendants."""
        with self._acquire_edit_lock(EDIT_LOCK):
            self._model_state = edits.delete_nodes(self._model_state, [test, *tests])

    def reset(self, *tests: object, include_root: bool = True, descendants: bool = False) -> None:
        """Discard the weights, vocabularies and scales of the matching nodes."""
        with self._acquire_edit_lock(EDIT_LOCK):
            self._model_state = edits.reset_nodes(self._model_state, tests, include_root, descendants)

    @contextmanager
    def override(
        self, *tests: object, strict: bool = True, include_root: bool = True, **values: object
    ) -> Iterator[Self]:
        """An `update` that lasts until the block ends. What a fit learns inside the block is kept."""
        if "name" in values:
            raise SchemaError("An override cannot rename. Use update.")
        with self._acquire_edit_lock(OVERRIDE_LOCK, allow=OVERRIDE_LOCK):
            before = self._model_state
            self._model_state = during = edits.update_nodes(before, tests, include_root, values, strict)
            try:
                yield self
            finally:
                self._model_state = (
                    before if self._model_state is during else replace(self._model_state, schema=before.schema)
                )

    def _get_field_snapshot(self, address: Address) -> FieldSnapshot:
        """For datatypes: copy one field's state and embedder weights."""
        return edits.get_field_snapshot(self._model_state, address)

    def _set_field_snapshot(self, address: Address, snapshot: FieldSnapshot) -> None:
        """For datatypes: replace one field's state and embedder weights."""
        with self._acquire_edit_lock(EDIT_LOCK):
            self._model_state = edits.apply_field_snapshot(self._model_state, address, snapshot)

    @contextmanager
    def _override_field_snapshot(self, address: Address, snapshot: FieldSnapshot) -> Iterator[None]:
        """For datatypes: `_set_field_snapshot` until the block ends."""
        reason, before = f"a {type(self.schema.nodes[address]).__name__} override is open", self._model_state
        with self._acquire_edit_lock(reason, allow=reason):
            self._model_state = edits.apply_field_snapshot(before, address, snapshot)
            try:
                yield
            finally:
                self._model_state = before

    @contextmanager
    def _acquire_edit_lock(self, reason: str, allow: str | None = None) -> Iterator[None]:
        self._require_unlocked(allow)
        self._lock_reasons.append(reason)
        try:
            yield
        finally:
            self._lock_reasons.remove(reason)

    def _require_unlocked(self, allow: str | None = None) -> None:
        for reason in set(self._lock_reasons) - {allow}:
            raise RuntimeError(f"The model cannot be changed or saved while {reason}.")

    def save[Path: FilePath](self, path: Path) -> Path:
        """Write one file, atomically, and return its path."""
        container.write_container(path, "model", self._to_content())
        return path

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Open a saved model. Nothing in the file is run as code."""
        return cls._from_content(container.read_container(path, "model"), path)

    def _to_content(self) -> Content:
        """Return the data that a model file holds."""
        self._require_unlocked()
        return model_file.dump_model(self._model_state, self.batch_size)

    @classmethod
    def _from_content(cls, content: Content, source: FilePath = "The content") -> Self:
        """Invert `_to_content`. Errors name `source`."""
        model_state, batch_size = model_file.restore_model(content, source)
        model = cls(model_state.schema, batch_size=batch_size)
        model._model_state = model_state
        return model

    @classmethod
    def from_yaml(cls, path: FilePath, /, **overrides: object) -> Self:
        """Create an untrained model from a schema file. `overrides` replace the file's options for the root."""
        return yaml_io.read_schema_yaml(path, cls, overrides)

    def to_yaml(self, path: FilePath | None = None) -> str:
        """Return the schema as text that `from_yaml` reads. With a path, it is also written there, atomically."""
        text = yaml_io.format_schema_yaml(self.schema, self.batch_size)
        if path is not None:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        return text
