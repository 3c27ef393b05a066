"""What the stand-ins for other projects' controllers share: `async with running(cluster, Controller):`."""

import asyncio
import base64
import json
import ssl
import time
from contextlib import asynccontextmanager, suppress

import aiohttp

OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def has(item, condition):
    found = item.get("status", {}).get("conditions", ())
    return any(each["type"] == condition and each["status"] == "True" for each in found)


def set_condition(status, kind, value, reason):
    if has({"status": status}, kind) != value:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        new = {"type": kind, "status": str(value), "reason": reason, "message": reason, "lastTransitionTime": now}
        status["conditions"] = [*(each for each in status.get("conditions", ()) if each["type"] != kind), new]


class StandIn:
    """It looks at everything in each round, as a real controller does at what has changed."""

    def __init__(self, session):
        self._session = session

    async def run(self):
        while True:
            with suppress(aiohttp.ClientError):
                await self.round()
            await asyncio.sleep(0.15)

    async def call(self, method, url, body=None, **query):
        """A conflict or a missing object waits for the next round. A refusal is the test's to hear of."""
        async with self._session.request(method, url, json=body, params=query) as response:
            answer = await response.text()
            assert response.status not in (400, 422), answer
            return json.loads(answer) if response.ok else {}


@asynccontextmanager
async def running(cluster, *controllers):
    config = json.loads(cluster.kubeconfig.read_text())
    server = config["clusters"][0]["cluster"]
    trust = ssl.create_default_context(cadata=base64.b64decode(server["certificate-authority-data"]).decode())
    async with aiohttp.ClientSession(
        server["server"],
        connector=aiohttp.TCPConnector(ssl=trust),
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}", "User-Agent": "stand-in"},
    ) as session:
        task = asyncio.gather(*(each(session).run() for each in controllers))
        try:
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
