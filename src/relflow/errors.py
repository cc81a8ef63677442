"""The errors that users see, and the wording they share."""

import difflib
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class SchemaError(ValueError):
    """A mistake in a schema, an option or an edit."""


class DataError(ValueError):
    """Data that does not fit the schema. `field` and `row` say where, when that is known."""

    def __init__(self, message: str, *, field: str | None = None, row: int | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.row = row


class LimitError(DataError):
    """Input past a stated limit of size or nesting."""


class UnknownIdError(DataError):
    """A key that is not in the entity table of a pipeline."""


class ModelFileError(ValueError):
    """A file that cannot be opened as a model."""


def find_nearest_name(name: str, candidates: Iterable[object], cutoff: float = 0.6) -> str | None:
    """The candidate that `name` most resembles, whatever the letter case."""
    folded = {str(candidate).casefold(): str(candidate) for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest_name(name: str, candidates: Iterable[object]) -> str:
    """A sentence to append to an error, or nothing when no candidate is close."""
    match = find_nearest_name(name, candidates)
    return f" Did you mean {match!r}?" if match else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = (
            f'This needs the "{extra}" extra. In your relflow checkout, run: pip install ".[{extra}]"\n'
            f'Or, with the git URL or wheel that you installed from: pip install "relflow[{extra}] @ URL"'
        )
        raise ModuleNotFoundError(message, name=error.name) from error


def import_object(path: str) -> Any:
    """Return the object that `module` or `module:name` refers to. The working directory is searched too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise SchemaError(f"Cannot import {path!r}: {error}. Write module, or module:name, with no .py.") from error
