"""Checking a call's preprocessors against those that the model was trained with."""

from collections.abc import Sequence
from itertools import starmap, zip_longest

from relflow.errors import SchemaError
from relflow.io.datamodules import ArrowDataModule
from relflow.io.processors import Preprocessor, Processor, validate_processors
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState


def resolve_preprocessors(
    model_state: ModelState, preprocess: object, stage: Stage = Stage.predict, module: ArrowDataModule | None = None
) -> tuple[Processor, ...]:
    """Return the preprocessors for a call: `preprocess`, or else those of `module` for `stage`.

    Outside training they must include the saved ones, in order and with the same arguments. None at all, given
    explicitly, means that the data is already processed. A module may have its own functions for each stage, if
    those of its training split are the saved ones.
    """
    saved = model_state.preprocessors
    is_from_module = preprocess is None and module is not None
    preprocess = module.processors[stage] if module and is_from_module else preprocess
    if preprocess is None and not saved:
        return ()
    processors = () if preprocess is None else validate_processors(preprocess, Preprocessor)
    if not saved or (preprocess is not None and (not processors or stage == Stage.train)):
        return processors
    if includes_saved(processors, model_state):
        return processors
    if module and is_from_module and processors and includes_saved(module.processors[Stage.train] or (), model_state):
        return processors
    expected = ", ".join(starmap(format_preprocessor, zip_longest(saved, model_state.preprocessor_arguments or ())))
    actual = ", ".join(format_preprocessor(processor.name, get_arguments(processor)) for processor in processors)
    raise SchemaError(
        f"This model was trained on data preprocessed by {expected}{actual and f', not by {actual}'}. "
        f"Pass preprocess=[{expected}], or preprocess=() if the data is already processed."
    )


def record_preprocessors(model_state: ModelState, processors: Sequence[Processor]) -> None:
    model_state.preprocessors = [processor.name for processor in processors]
    model_state.preprocessor_arguments = list(map(get_arguments, processors))


def get_arguments(processor: Processor) -> object:
    return processor.to_dict()["arguments"]


def includes_saved(processors: Sequence[Processor], model_state: ModelState) -> bool:
    matching = [processor for processor in processors if processor.name in model_state.preprocessors]
    has_same_names = [processor.name for processor in matching] == model_state.preprocessors
    return has_same_names and model_state.preprocessor_arguments in (None, list(map(get_arguments, matching)))


def format_preprocessor(name: str, arguments: object) -> str:
    if not arguments or not isinstance(arguments, dict):
        return name
    return f"{name}.partial({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
