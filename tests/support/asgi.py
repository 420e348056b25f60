"""Calls the HTTP API in this process, with no socket."""

import httpx

from splitserve.router.core.callers import Callers
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.pipeline.router import Router
from splitserve.router.service import http_app


def app_of(router, **settings):
    settings = FrontendSettings(model="m", **settings)
    return http_app(router, settings, Callers(settings))


def client_for(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


def client_of(router, **settings):
    return client_for(app_of(router, **settings))


async def post(backend, route="/v1/completions", **body):
    async with client_of(Router([backend], 8)) as client:
        return await client.post(route, json=body)
