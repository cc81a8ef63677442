"""Uvicorn's HTTP protocol with a timeout on request headers, which Uvicorn lacks."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HeaderTimeoutProtocol(HttpToolsProtocol):
    """Closes a connection that has had no request in progress, and no complete headers, for `header_timeout`."""

    def __init__(self, header_timeout: float, **options: object) -> None:
        super().__init__(**options)  # type: ignore[arg-type]
        self.header_timeout = header_timeout
        self.header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.start_header_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)  # Any data cancels Uvicorn's keep-alive timer.
        if self.cycle is None or self.cycle.response_complete:
            self.start_header_timer()

    def on_headers_complete(self) -> None:
        self.cancel_header_timer()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.cancel_header_timer()
        super().connection_lost(exc)

    def start_header_timer(self) -> None:
        self.header_timer = self.header_timer or self.loop.call_later(self.header_timeout, self.transport.close)

    def cancel_header_timer(self) -> None:
        if self.header_timer:
            self.header_timer.cancel()
            self.header_timer = None
