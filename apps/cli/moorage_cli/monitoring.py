"""The HTTP side of a process: its metrics and its health."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from moorage.model.errors import MoorageError, Reason
from moorage_cli.addresses import split

Health = Callable[[], Awaitable[bool]]

_INDEX = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width">
<title>Moorage</title>
<h1>Moorage</h1>
<ul>
  <li><a href="metrics">/metrics</a>: Prometheus metrics
  <li><a href="healthz">/healthz</a>: 200 when this process can serve, otherwise 503
  <li><a href="livez">/livez</a>: 200 while this process runs, for a liveness probe
  <li><a href="readyz">/readyz</a>: 200 or 503, for a readiness probe
</ul>
</html>
"""


def _probe(check: Health | None) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def answer(_: web.Request) -> web.Response:
        passed = check is None or await check()
        return web.Response(text="ok\n") if passed else web.Response(text="not ready\n", status=503)

    return answer


def _routes(healthy: Health, ready: Health) -> web.Application:
    async def index(_: web.Request) -> web.Response:
        return web.Response(text=_INDEX, content_type="text/html")

    app = web.Application()
    app.add_routes([web.get("/", index), web.get("/healthz", _probe(healthy))])
    app.add_routes([web.get("/livez", _probe(None)), web.get("/readyz", _probe(ready))])
    app.add_routes([web.get("/metrics", make_aiohttp_handler())])
    return app


@asynccontextmanager
async def monitoring(address: str, healthy: Health, ready: Health) -> AsyncIterator[str]:
    """Serves for as long as the block runs, and gives it the URL."""
    runner = web.AppRunner(_routes(healthy, ready), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *split(address, "--http")).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            message = f"cannot listen on {address} ({cause}). Give --http a free HOST:PORT of this machine."
            raise MoorageError(Reason.UNAVAILABLE, message) from None
        host, port = runner.addresses[0][:2]
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        await runner.cleanup()
