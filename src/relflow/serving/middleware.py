"""Authentication and the prediction routes, in plain ASGI: a framework's request objects cost more than a record."""

import asyncio
import hmac
import time
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from relflow.serving.batcher import Batcher
from relflow.serving.responses import JSON, HttpError, Response, convert_exception, make_error_response
from relflow.serving.scorer import Job, Scorer

# The limit on the bodies held at once, as a multiple of `max_body_bytes`.
MAX_BUFFERED_BODIES = 8
OVERLOADED = "The server is overloaded. Try again shortly."
PUBLIC_PATHS = ("/health", "/ready")
ID_PREFIX = "/predict/"


class PredictMiddleware:
    """Checks the token, answers `/predict` and `/ready`, and passes other requests to `app`."""

    def __init__(self, app: ASGIApp, scorer: Scorer) -> None:
        self.app, self.scorer, self.settings, self.batcher = app, scorer, scorer.settings, Batcher(scorer)
        self.headers_by_status = {
            200: [(b"x-relflow-model-version", scorer.version.encode())],
            401: [(b"www-authenticate", b"Bearer")],
            408: [(b"connection", b"close")],
            415: [(b"accept", ", ".join(scorer.content_types).encode()), (b"accept-encoding", b"identity")],
            503: [(b"retry-after", b"1")],
        }
        # The requests that are accepted and not yet answered, and the bytes of their bodies.
        self.pending_count = self.buffered_bytes = 0
        self.max_buffered_bytes = MAX_BUFFERED_BODIES * self.settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time, headers = time.perf_counter(), dict(scope["headers"])
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        path_id = path.removeprefix(ID_PREFIX) if self.scorer.has_id_route and path.startswith(ID_PREFIX) else None
        is_prediction, allowed_method = path == "/predict" or path_id is not None, "POST" if path_id is None else "GET"
        if path not in PUBLIC_PATHS and not self.is_authorized(headers.get(b"authorization", b"")):
            response = make_error_response(401, "This server needs the header Authorization: Bearer <token>.")
        elif path == "/ready":
            response = make_error_response(503, OVERLOADED) if self.is_full() else Response(200, b'{"status":"ready"}')
        elif not is_prediction:
            return await self.app(scope, receive, send)
        elif scope["method"] != allowed_method:
            response = make_error_response(405, f"This route takes {allowed_method}, not {scope['method']}.")
        else:
            try:
                response = await self.handle_prediction(scope["query_string"], path_id, headers, receive)
            except Exception as error:
                response = convert_exception(error)
        if is_prediction:
            self.scorer.metrics.count_response(response.status, time.perf_counter() - start_time)
        status, body, content_type = response
        response_headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
        response_headers += self.headers_by_status.get(status, ())
        if status == 405:
            response_headers.append((b"allow", allowed_method.encode()))
        await send({"type": "http.response.start", "status": status, "headers": response_headers})
        await send({"type": "http.response.body", "body": body})

    def is_authorized(self, header: bytes) -> bool:
        if self.settings.token is None:
            return True
        scheme, _, token = header.partition(b" ")
        return hmac.compare_digest(token, self.settings.token.encode()) and scheme.lower() == b"bearer"

    def is_full(self) -> bool:
        return self.pending_count >= self.settings.max_queue_size or self.buffered_bytes > self.max_buffered_bytes

    def validate_headers(self, headers: dict[bytes, bytes]) -> str:
        """Return the content type of a body that the server can read."""
        content_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower().decode("latin-1")
        if content_type not in self.scorer.content_types:
            raise HttpError(415, f"Set Content-Type to {' or '.join(self.scorer.content_types)}.")
        if headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            raise HttpError(415, "Content-Encoding is not supported. Send the body uncompressed.")
        self.settings.check_limit("max_body_bytes", int(headers.get(b"content-length", 0)), "The body")
        return content_type

    async def handle_prediction(
        self, query_string: bytes, path_id: str | None, headers: dict[bytes, bytes], receive: Receive
    ) -> Response:
        settings, content_type = self.settings, self.validate_headers(headers) if path_id is None else JSON
        query = parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True) if query_string else []
        if self.is_full():
            raise HttpError(503, OVERLOADED)
        parts, byte_count, has_more = [], 0, path_id is None
        self.pending_count += 1
        try:
            async with asyncio.timeout(settings.body_timeout):
                while has_more:
                    if (message := await receive())["type"] != "http.request":
                        raise HttpError(400, "The client disconnected before the body was complete.")
                    parts.append(part := message.get("body", b""))
                    byte_count, has_more = byte_count + len(part), message.get("more_body", False)
                    self.buffered_bytes += len(part)
                    settings.check_limit("max_body_bytes", byte_count, "The body")
                    if self.buffered_bytes > self.max_buffered_bytes:
                        raise HttpError(503, OVERLOADED)
            job = Job(b"".join(parts), content_type, query, path_id)
            parts.clear()
            return await self.batcher.submit_job(job)
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {settings.body_timeout:g} seconds.") from None
        finally:
            self.pending_count -= 1
            self.buffered_bytes -= byte_count
