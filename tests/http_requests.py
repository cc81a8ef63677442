"""Sending requests to an ASGI application in process."""

import asyncio

import httpx
from prometheus_client.parser import text_string_to_metric_families


def make_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


def send_concurrently(app, *requests):
    """Return the responses to `requests`. Each is a path to get, or the keywords of a POST, by default to /predict."""

    async def send_requests():
        async with make_client(app) as client:
            calls = [
                client.get(request) if isinstance(request, str) else client.post(**{"url": "/predict"} | request)
                for request in requests
            ]
            return await asyncio.gather(*calls)

    return asyncio.run(send_requests())


def send_request(app, path=None, **request):
    return send_concurrently(app, path or request)[0]


def parse_metrics(text):
    families = text_string_to_metric_families(text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
