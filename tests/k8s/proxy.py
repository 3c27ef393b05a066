"""Stands between the adapter and the real API server, and fails on cue."""

import asyncio
import base64
import json
import ssl
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer


def refusal(code, message="no"):
    return web.json_response({"kind": "Status", "code": code, "message": message}, status=code)


def is_list(request, plural):
    return request.method == "GET" and request.path.endswith(f"/{plural}") and "watch" not in request.query


def is_watch(request, plural):
    return request.path.endswith(f"/{plural}") and "watch" in request.query


class Proxy:
    def __init__(self, session):
        self.session = session
        self.kubeconfig = None
        self.requests = []
        # Given a request, it may wait, and may return an answer in place of the server's.
        self.meddle = None
        # The resources whose open watches bring nothing.
        self.muted = set()
        self._watches = {}

    def count(self, method, suffix=""):
        return sum(each.method == method and each.path.endswith(suffix) for each in self.requests)

    def end_watches(self, plural):
        self.muted.discard(plural)
        for answer in [answer for answer, watched in self._watches.items() if watched == plural]:
            answer.close()

    async def forward(self, request):
        headers = {key: request.headers[key] for key in ("Authorization", "Content-Type", "Accept")}
        return await self.session.request(request.method, request.rel_url, headers=headers, data=await request.read())

    async def answer(self, request):
        self.requests.append(request)
        if self.meddle and (instead := await self.meddle(request)) is not None:
            return instead
        async with await self.forward(request) as answer:
            if "watch" not in request.query:
                return web.Response(status=answer.status, body=await answer.read(), content_type=answer.content_type)
            return await self._stream(request, answer)

    async def _stream(self, request, answer):
        plural, response = request.path.rpartition("/")[2], web.StreamResponse(status=answer.status)
        await response.prepare(request)
        self._watches[answer] = plural
        with suppress(aiohttp.ClientError, ConnectionError):
            async for chunk in answer.content.iter_any():
                if plural not in self.muted:
                    await response.write(chunk)
        del self._watches[answer]
        if plural in self.muted:
            await asyncio.Future()
        return response


@asynccontextmanager
async def proxy_for(kubeconfig, directory):
    config = json.loads(kubeconfig.read_text())
    real = config["clusters"][0]["cluster"]
    trust = ssl.create_default_context(cadata=base64.b64decode(real["certificate-authority-data"]).decode())
    connector, app = aiohttp.TCPConnector(ssl=trust, limit=0), web.Application()
    async with aiohttp.ClientSession(real["server"], connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        proxy = Proxy(session)
        app.router.add_route("*", "/{path:.*}", proxy.answer)
        async with LoopbackServer(app, host="127.0.0.1") as server:
            config["clusters"][0]["cluster"] = {"server": str(server.make_url(""))}
            proxy.kubeconfig = directory / "kubeconfig"
            proxy.kubeconfig.write_text(json.dumps(config))
            yield proxy
