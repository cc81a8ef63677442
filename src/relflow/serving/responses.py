"""HTTP responses, and the status of each error."""

import logging
from typing import NamedTuple

from pydantic_core import to_json

from relflow.errors import DataError, LimitError, SchemaError, UnknownIdError

JSON = "application/json"
ARROW = "application/vnd.apache.arrow.stream"
ERROR_DESCRIPTIONS = {
    400: "The body is malformed",
    401: "The bearer token is missing or wrong",
    404: "An id is not in the entity table",
    405: "The route does not take this method",
    408: "The body did not arrive within body_timeout",
    413: "The request exceeds a size limit",
    415: "The content type or the content encoding is not supported",
    422: "A record or a parameter is invalid",
    500: "The server failed",
    503: "The server is overloaded; see Retry-After",
}

logger = logging.getLogger("uvicorn.error")


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = JSON


class HttpError(Exception):
    """An HTTP status, with a message that is safe to send to the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def make_error_response(status: int, message: str, field: str | None = None, row: int | None = None) -> Response:
    error = {"status_code": status, "message": message, "field": field, "row": row}
    return Response(status, to_json({"predictions": None, "error": error}))


def convert_exception(error: BaseException) -> Response:
    """Return the response for an exception. An unexpected one is logged, and its text is not sent."""
    if isinstance(error, HttpError):
        return make_error_response(error.status, str(error))
    if isinstance(error, DataError):
        status = 413 if isinstance(error, LimitError) else 404 if isinstance(error, UnknownIdError) else 422
        return make_error_response(status, str(error), error.field, error.row)
    if isinstance(error, SchemaError):  # The settings were validated at startup, so a request parameter is the cause.
        return make_error_response(422, str(error))
    logger.error("A request failed.", exc_info=error)
    return make_error_response(500, "The server failed on this request. The cause is in its log.")
