"""The settings of a server, from keywords and `RELFLOW_*` environment variables."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from relflow.errors import LimitError
from relflow.schema.options import Count, Flag, Options, Probability

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
LogLevel = Annotated[
    Literal["critical", "error", "warning", "info", "debug"], BeforeValidator(lambda value: str(value).lower())
]
# The variables of these settings are text. Those of the others are JSON if they parse as JSON.
TEXT_SETTINGS = ("checkpoint", "database", "encoding", "sheet", "host", "token")
# Kubernetes sets RELFLOW_PORT to such a URL in every pod of a namespace that has a Service named relflow.
SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")


class Settings(Options):
    display_name = "Deployment"

    checkpoint: Path = Path("model.rf")
    database: str | None = Field(None, min_length=1, repr=False)  # A URI may hold a password.
    encoding: str | None = None
    sheet: str | None = None
    reload_interval: float | None = Field(None, gt=0)
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    workers: Count = 1
    threads: Count = 1
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    log_level: LogLevel = "info"
    token: str | None = Field(None, min_length=1, repr=False)
    imports: Names = ()
    preprocess: Names = ()
    postprocess: Names = ()
    retain: Names = ()
    flat: Flag | str = False
    threshold: Probability | None = None
    drift_window: Count = 10_000
    max_batch_size: Count = 128
    batch_timeout: float = Field(0.0, ge=0)
    max_queue_size: Count = 1024
    max_body_bytes: Count = 32 << 20
    max_records: Count = 50_000
    max_values: Count = 4_000_000
    max_items: Count = 1_000_000
    max_record_items: Count = 50_000
    max_depth: Count = Field(64, le=200)
    body_timeout: float = Field(60.0, gt=0)

    @classmethod
    def from_environment(cls, keywords: Mapping[str, object]) -> Self:
        """Read the environment variables, and override them with the `keywords` that are not None."""
        values: dict[str, Any] = {}
        for name in cls.model_fields:
            text = os.environ.get(f"RELFLOW_{name.upper()}")
            if text is None or (name == "port" and SERVICE_LINK.fullmatch(text)):
                continue
            values[name] = text
            if name not in TEXT_SETTINGS:
                with suppress(ValueError):
                    values[name] = json.loads(text)
        values.update({name: value for name, value in keywords.items() if value is not None})
        return cls(**values)

    def check_limit(self, name: str, actual: float, subject: str, row: int | None = None) -> None:
        """Raise `LimitError` if `actual` exceeds the setting `name`."""
        if actual > (limit := getattr(self, name)):
            raise LimitError(f"{subject} exceeds this server's {name} of {limit:,}. Send less at once.", row=row)
