"""The OpenAPI document of a served model or pipeline."""

from collections.abc import Mapping, Sequence
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel

from relflow.datatypes.base import Datatype, is_list
from relflow.datatypes.capabilities import JoinKeyType, LabeledType
from relflow.io.processors import Processor
from relflow.io.projection import ColumnProjection
from relflow.serving.model_scorer import ModelScorer
from relflow.serving.responses import ARROW, ERROR_DESCRIPTIONS, JSON
lazy from relflow.serving.pipeline_scorer import PipelineScorer

type JsonObject = dict[str, object]

JSON_TYPES = {"number": "number", "integer": "integer", "boolean": "boolean", "time": "string", "text": "string"}
ARROW_TYPE_TESTS = {
    "boolean": pa.types.is_boolean,
    "integer": pa.types.is_integer,
    "number": pa.types.is_floating,
    "object": pa.types.is_struct,
    "array": lambda dtype: is_list(dtype) or pa.types.is_map(dtype),
}
ERROR_TYPE = pa.struct({"status_code": pa.int64(), "message": pa.string(), "field": pa.string(), "row": pa.int64()})
ID_SCHEMA: JsonObject = {"type": ["string", "number"]}
TIME_SCHEMA: JsonObject = {"type": ["string", "integer"], "description": "The default is the end of the data."}


def describe_input(projection: ColumnProjection, leaves: Mapping[int, Datatype]) -> JsonObject:
    """Return the JSON Schema of the values that `projection` reads. `leaves` is keyed by a projection's `id`."""
    if projection.is_subscripted:
        return {"type": ["array", "object", "null"]}
    if (element := projection.element) is not None:
        accepts_map = bool(element.members) and element.members.keys() <= {"key", "value"}
        return {"type": ["array", *["object"] * accepts_map, "null"], "items": describe_input(element, leaves)}
    if projection.members or projection.unread_keys:
        properties = {name: describe_input(member, leaves) for name, member in projection.members.items()}
        required = [name for name, member in projection.members.items() if not member.is_optional]
        return {"type": ["object", "null"], "properties": properties, "required": required}
    leaf, parse_type = leaves.get(id(projection)), projection.parse_type
    # A field with no vocabulary takes labels of any type, whatever its parse type in a text file.
    is_typed = parse_type in JSON_TYPES and (isinstance(leaf, LabeledType) or not isinstance(leaf, JoinKeyType))
    schema: JsonObject = {"type": [JSON_TYPES[parse_type], "null"]} if is_typed else {}
    if leaf and any(accepts(pa.list_(pa.float64())) for accepts in leaf.accepts):
        schema = {"type": ["array", *["string"] * (parse_type == "text"), "null"], "items": schema}
    return schema | ({"description": "ISO 8601" if parse_type == "time" else leaf.type} if leaf else {})


def describe_output(dtype: pa.DataType) -> JsonObject:
    """Return the JSON Schema of an Arrow type. Retained columns, whose types the client chooses, have the null type."""
    if pa.types.is_null(dtype):
        return {}
    if pa.types.is_dictionary(dtype):
        return describe_output(dtype.value_type)
    schema: JsonObject = {
        "type": [next((name for name, test in ARROW_TYPE_TESTS.items() if test(dtype)), "string"), "null"]
    }
    if pa.types.is_struct(dtype):
        properties = {field.name: describe_output(field.type) for field in dtype}
        schema |= {"properties": properties, "required": dtype.names}
    return schema | ({"items": describe_output(dtype.value_type)} if is_list(dtype) else {})


def describe_component(
    name: str,
    default: JsonObject,
    processors: Sequence[Processor],
    pydantic_model: type[BaseModel] | None,
    mode: Literal["validation", "serialization"],
) -> dict[str, JsonObject]:
    """Return the component `name`, and those that it refers to. Hooks override `default`."""
    if pydantic_model:
        schema = pydantic_model.model_json_schema(ref_template=f"#/components/schemas/{name}.{{model}}", mode=mode)
        return {f"{name}.{inner}": part for inner, part in schema.pop("$defs", {}).items()} | {name: schema}
    if processors:
        default = {"description": f"Its keys are set by {', '.join(processor.name for processor in processors)}."}
    return {name: default | {"type": "object"}}


def make_reference(name: str, *, allows_array: bool = False) -> JsonObject:
    reference: JsonObject = {"$ref": f"#/components/schemas/{name}"}
    return {"oneOf": [reference, {"type": "array", "items": reference}]} if allows_array else reference


def describe_content(schema: JsonObject, content_types: Sequence[str] = (JSON,)) -> JsonObject:
    return {"content": {name: {} if name == ARROW else {"schema": schema} for name in content_types}}


def describe_responses(description: str, content: JsonObject, error_statuses: Sequence[int]) -> JsonObject:
    error_content = describe_content(make_reference("Error"))
    errors = {str(status): {"description": ERROR_DESCRIPTIONS[status], **error_content} for status in error_statuses}
    return {"responses": {"200": {"description": description, **content}, **errors}}


def describe_post(scorer: ModelScorer | PipelineScorer, summary: str, body: JsonObject) -> JsonObject:
    settings, results = scorer.settings, make_reference("Result", allows_array=True)
    statuses = [status for status in ERROR_DESCRIPTIONS if status != 404 or scorer.has_id_route]
    return {
        "summary": summary,
        "description": f"At most {settings.max_body_bytes:,} bytes and {settings.max_records:,} records.",
        "requestBody": {"required": True, **describe_content(body, scorer.content_types)},
        **describe_responses("The predictions, in order", describe_content(results, scorer.content_types), statuses),
    }


def describe_model(scorer: ModelScorer) -> tuple[JsonObject, dict[str, JsonObject]]:
    """Return the paths and components of a model's requests."""
    projection, get_full_path = scorer.read_plan.projection, scorer.model_state.schema.get_full_path
    leaves = {
        id(projection.get_or_add_node(get_full_path(address.parent, leaf.source))): leaf
        for address, leaf in scorer.read_plan.leaves.items()
    }
    flat = "true, false, or a branch for a row for each of its items. Result describes the default."
    summary = "Predict one record, an array of records or an Arrow stream"
    post = describe_post(scorer, summary, make_reference("Record", allows_array=True))
    post["parameters"] = [{"name": "flat", "in": "query", "description": flat, "schema": {"type": "string"}}]
    record, hooks = describe_input(projection, leaves), scorer.hooks
    components = describe_component("Record", record, hooks.preprocessors, hooks.request_model, "validation")
    return {"/predict": {"post": post}}, components


def describe_pipeline(scorer: PipelineScorer) -> tuple[JsonObject, dict[str, JsonObject]]:
    """Return the paths and components of a pipeline's requests."""
    row = dict.fromkeys(scorer.bound.task_rows.entities, ID_SCHEMA) | {"as_of": {"type": TIME_SCHEMA["type"]}}
    selectors = {
        "id": ID_SCHEMA,
        "ids": {"type": "array", "items": ID_SCHEMA},
        "rows": {"type": "array", "items": {"type": "object", "properties": row, "required": list(row)}},
    }
    query: JsonObject = {
        "type": "object",
        "properties": selectors | {"at": TIME_SCHEMA},
        "oneOf": [{"required": [name]} for name in selectors],
        "additionalProperties": False,
    }
    get = {
        "summary": "Predict one id",
        "parameters": [
            {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}},
            {"name": "at", "in": "query", "schema": TIME_SCHEMA},
        ],
        **describe_responses("The prediction", describe_content(make_reference("Result")), (401, 404, 422, 500, 503)),
    }
    paths: JsonObject = {
        "/predict": {"post": describe_post(scorer, "Predict ids or rows", make_reference("Query"))},
        "/predict/{id}": {"get": get},
        "/reload": {"post": describe_responses("The database was read again", {}, (401, 500))},
    }
    return paths, {"Query": query}


def build_openapi(scorer: ModelScorer | PipelineScorer) -> JsonObject:
    if isinstance(scorer, ModelScorer):
        title, (paths, schemas) = scorer.model_state.schema.fields.name, describe_model(scorer)
    else:
        title, (paths, schemas) = scorer.pipeline.task.target, describe_pipeline(scorer)
    result, hooks = describe_output(pa.struct(scorer.result_schema)), scorer.hooks
    schemas |= describe_component("Result", result, hooks.postprocessors, hooks.response_model, "serialization")
    schemas["Error"] = describe_output(pa.struct({"predictions": pa.null(), "error": ERROR_TYPE}))
    paths |= {
        "/health": {"get": {"security": [], **describe_responses("The process is alive", {}, ())}},
        "/ready": {"get": {"security": [], **describe_responses("The queue has room", {}, (503,))}},
        "/metrics": {"get": describe_responses("Prometheus metrics", {}, (401,))},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": title or "relflow", "version": scorer.version},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if scorer.settings.token else [],
    }
