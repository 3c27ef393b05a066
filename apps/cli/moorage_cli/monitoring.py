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
</ul>
</html>
"""


def _routes(healthy: Health) -> web.Application:
    async def index(_: web.Request) -> web.Response:
        return web.Response(text=_INDEX, content_type="text/html")

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if await healthy() else web.Response(text="not ready\n", status=503)

    app = web.Application()
    app.add_routes([web.get("/", index), web.get("/healthz", health)])
    app.add_routes([web.get("/metrics", make_aiohttp_handler())])
    return app


@asynccontextmanager
async def monitoring(address: str, healthy: Health) -> AsyncIterator[str]:
    """Serves for as long as the block runs, and gives it the URL."""
    runner = web.AppRunner(_routes(healthy), access_log=None, shutdown_timeout=1)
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
