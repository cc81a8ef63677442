"""Streaming predictions to a Parquet directory."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
lazy import torch.distributed as dist

from relflow.errors import DataError
from relflow.io.atomic import remove_abandoned_files
from relflow.io.file_writers import check_output, write_tables
from relflow.io.processors import Postprocessor, apply_processors, validate_processors


class Writer:
    """Pass one to `Model.predict` in `callbacks`, with `return_predictions=False`, to score more than memory holds.

    It writes `rank-0.parquet` in the directory `path`, with rows in input order. The new file replaces an earlier one
    only once it is complete, and other files in the directory are left unchanged.
    """

    def __init__(
        self, path: str | os.PathLike[str], postprocessor: Postprocessor | Sequence[Postprocessor] = ()
    ) -> None:
        self.path = Path(path)
        self.postprocessors = validate_processors(postprocessor, Postprocessor)

    def write(self, tables: Iterator[pa.Table], inputs: Sequence[str | os.PathLike[str]]) -> None:
        target = check_output(self.path / "rank-0.parquet", inputs)
        outputs = (output for table in tables for output in apply_processors(self.postprocessors, table))
        if (first_output := next(outputs, None)) is None:
            raise DataError("The postprocessor returned no frame, so there is nothing to write.")
        # After a distributed fit every process runs this method, so the temporary files of the others are in use.
        if not dist.is_available() or not dist.is_initialized():
            remove_abandoned_files(target)
        write_tables(chain([first_output], outputs), target)
