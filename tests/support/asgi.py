"""Calls the HTTP API in this process, with no socket."""

import httpx

from splitserve.router.api.http import HttpApi
from splitserve.router.pipeline.router import Router


def client_of(router):
    transport = httpx.ASGITransport(HttpApi(router).app())
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


async def post(backend, route="/v1/completions", **body):
    async with client_of(Router([backend], 8)) as client:
        return await client.post(route, json=body)
