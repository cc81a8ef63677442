"""A fit's checkpoint file, and the checks that it belongs to the fit that resumes from it."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypedDict, cast

from relflow.errors import SchemaError
from relflow.io.atomic import remove_abandoned_files
from relflow.io.datamodules import SAMPLING_OPTIONS
from relflow.schema.address import Address
from relflow.schema.masks import Stage
from relflow.serialization import container
from relflow.training.data import DataReader, TrainingData
from relflow.training.step import StepState

FILE_NAME = "checkpoint.rf"
# These options may differ between a fit and its resumption, as may `max_epochs`, `max_steps` and `max_time`.
UNCHECKED_OPTIONS = {"checkpoint_dir", "checkpoint_every_n_steps", "optimizer", "verbose"}


class RunState(TypedDict):
    """The exported state of each component of a run."""

    progress: dict[str, Any]
    early_stopping: dict[str, Any]
    step: StepState
    field_stats: dict[Address, dict[str, object]]


class CheckpointFile:
    """Only rank 0 opens the file."""

    def __init__(self, directory: Path, reader: DataReader, accumulation_steps: int) -> None:
        self.path = directory / (f"refit-{FILE_NAME}" if reader.trains_on_all else FILE_NAME)
        self.context, self.model_state = reader.context, reader.model_state
        options = reader.settings.model_dump(exclude=UNCHECKED_OPTIONS)
        options |= reader.module.loader_options[Stage.train].model_dump(include=set(SAMPLING_OPTIONS))
        options |= {
            "the data module's seed": reader.seed,
            "world_size": self.context.world_size,
            "accumulate_grad_batches": accumulation_steps,
        }
        self.options = {name: repr(value) for name, value in options.items()}
        self.schema_digest = hashlib.sha256(json.dumps(self.model_state.schema.model_dump()).encode()).hexdigest()
        digest = hashlib.sha256()
        for block in self.model_state.weights.values():
            digest.update(block.contiguous().numpy())
        self.initial_weights_digest = digest.hexdigest()
        # One entry for each reading, since a function source may yield other records in each epoch.
        self.data_digests: list[str] = []

    def load_state(self) -> RunState | None:
        """Return the saved state, if there is one. Its data is checked later, by `register_data`."""
        content = self.context.run_on_rank_zero(self.read_content)
        if content is None:
            return None
        if "options" not in content:
            raise self.make_error("was written by another version of relflow")
        if content["schema_digest"] != self.schema_digest:
            raise self.make_error("belongs to a fit with another schema")
        for name, value in self.options.items():
            if (saved := content["options"].get(name)) != value:
                raise self.make_error(f"belongs to a fit with other options: it has {name}={saved}, not {value}")
        if content["initial_weights_digest"] != self.initial_weights_digest:
            # A model that this same run returned, perhaps after Ctrl-C, may continue it.
            first_entry = self.model_state.history[:1]
            if not first_entry or str(first_entry) != str(content["state"]["progress"]["history"][:1]):
                raise self.make_error("belongs to a fit that started from other weights")
            self.initial_weights_digest = content["initial_weights_digest"]
        self.data_digests = content["data_digests"]
        return cast("RunState", content["state"])

    def read_content(self) -> dict[str, Any] | None:
        self.path.parent.mkdir(parents=True, exist_ok=True)  # An unusable directory should fail before any training.
        remove_abandoned_files(self.path)
        return container.read_container(self.path, "checkpoint") if self.path.exists() else None

    def register_data(self, data: TrainingData, is_resuming: bool) -> None:
        """Record a reading. The first reading of a resumed fit must equal one of those that were recorded."""
        digest = data.digest + data.validation_digest
        if digest not in self.data_digests:
            if is_resuming:
                raise self.make_error("belongs to a fit on other data")
            self.data_digests.append(digest)

    def save_state(self, state: RunState) -> None:
        content = {
            "schema_digest": self.schema_digest,
            "options": self.options,
            "initial_weights_digest": self.initial_weights_digest,
            "data_digests": self.data_digests,
            "state": state,
        }
        self.context.run_on_rank_zero(lambda: container.write_container(self.path, "checkpoint", content))

    def make_error(self, reason: str) -> SchemaError:
        return SchemaError(f"The checkpoint {self.path} {reason}. Repeat that fit, or pass a new checkpoint_dir.")
