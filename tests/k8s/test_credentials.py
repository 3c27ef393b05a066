"""Whom the adapter trusts, and how it proves itself, against a TLS server on loopback."""

import json
import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from moorage_k8s.api import ApiError, connect
from moorage_sandbox.certificates import Certificate


@pytest.fixture
async def call(tmp_path):
    authority = Certificate("server")
    user = Certificate("alice", issuer=authority)
    for name, each in (("server", authority), ("user", user), ("stranger", Certificate("stranger"))):
        (tmp_path / name).write_text(each.pem + each.key_pem)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=authority.pem)
    tls.load_cert_chain(tmp_path / "server")
    tls.verify_mode = ssl.CERT_REQUIRED

    async def who(request):
        return web.json_response({"name": request.transport.get_extra_info("peercert")["subject"][0][0][1]})

    app = web.Application()
    app.router.add_get("/who", who)
    server = LoopbackServer(app, host="127.0.0.1")
    await server.start_server(ssl=tls)

    async def call_with(host, **cluster):
        trust = {"server": f"https://{host}:{server.port}", "certificate-authority": "server"} | cluster
        config = {
            "clusters": [{"name": "c", "cluster": trust}],
            "users": [{"name": "u", "user": {"client-certificate": "user", "client-key": "user"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        async with connect(tmp_path / "kubeconfig") as api:
            return json.loads(await api.call_raw("GET", "/who", tries=1))["name"]

    yield call_with
    await server.close()


async def test_a_client_certificate_is_shown(call):
    assert await call("127.0.0.1") == "alice"


async def test_a_server_that_another_authority_signed_is_refused_unless_the_kubeconfig_says_otherwise(call):
    with pytest.raises(ApiError, match="certificate"):
        await call("127.0.0.1", **{"certificate-authority": "stranger"})
    assert await call("127.0.0.1", **{"certificate-authority": "stranger", "insecure-skip-tls-verify": True}) == "alice"


async def test_the_certificate_must_have_the_servers_name_or_the_one_that_the_kubeconfig_gives(call):
    with pytest.raises(ApiError, match="localhost"):
        await call("localhost")
    assert await call("localhost", **{"tls-server-name": "127.0.0.1"}) == "alice"
