"""Whom the adapter trusts, and how it proves itself, against a TLS server on loopback."""

import json
import ssl
import sys
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from moorage.rpc.certificates import Certificate
from moorage_k8s.client import credentials
from moorage_k8s.client.api import ApiError, connect
from tests.support.system import eventually


class Server:
    """It answers with the name in the caller's certificate, and takes only `self.token`, if that is set."""

    def __init__(self, folder):
        self.folder, self.authority, self.token = folder, Certificate("server"), ""
        self.keep("server", self.authority)
        self.keep("user", Certificate("alice", issuer=self.authority))
        self.keep("stranger", Certificate("stranger"))

    def keep(self, file, certificate):
        (self.folder / file).write_text(certificate.pem + certificate.key_pem)

    async def who(self, request):
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response({"message": "Unauthorized"}, status=401)
        certificate = request.transport.get_extra_info("peercert")
        return web.json_response({"name": certificate["subject"][0][0][1] if certificate else self.token})

    def kubeconfig(self, host="127.0.0.1", user=None, current="x", **cluster):
        trust = {"server": f"https://{host}:{self.port}", "certificate-authority": "server"} | cluster
        config = {
            "clusters": [{"name": "c", "cluster": trust}],
            "users": [
                {"name": "x", "user": user or {"client-certificate": "user", "client-key": "user"}},
                {"name": "other", "user": {"token": "of-another-context"}},
            ],
            "contexts": [{"name": name, "context": {"cluster": "c", "user": name}} for name in ("x", "other")],
            "current-context": current,
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        return self.folder / "kubeconfig"


@pytest.fixture
async def server(tmp_path):
    made = Server(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=made.authority.pem)
    tls.load_cert_chain(tmp_path / "server")
    tls.verify_mode = ssl.CERT_OPTIONAL
    app = web.Application()
    app.router.add_get("/who", made.who)
    listening = LoopbackServer(app, host="127.0.0.1")
    await listening.start_server(ssl=tls)
    made.port = listening.port
    yield made
    await listening.close()


async def name_by(api):
    return json.loads(await api.call_raw("GET", "/who", tries=1))["name"]


async def comes_to_be(api, name):
    async def is_known():
        with suppress(ApiError):
            return await name_by(api) == name

    await eventually(is_known)


@pytest.fixture
def call(server):
    async def call_with(host, **cluster):
        async with connect(server.kubeconfig(host, **cluster)) as api:
            return await name_by(api)

    return call_with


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


PLUGIN = """
import json
open("runs", "a").write("x")
status = json.load(open("status"))
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""
BY_PLUGIN = {
    "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", PLUGIN]}
}


@pytest.mark.parametrize("kept_in", ["tokenFile", "kubeconfig", "plugin"])
async def test_a_token_that_is_refused_is_read_again(server, kept_in, monkeypatch):
    monkeypatch.setattr(credentials, "READ_EVERY_S", 3600)

    def issue(token):
        server.token = token
        (server.folder / "token").write_text(f"{token}\n")
        (server.folder / "status").write_text(json.dumps({"token": token}))
        users = {"tokenFile": {"tokenFile": "token"}, "kubeconfig": {"token": token}, "plugin": BY_PLUGIN}
        return server.kubeconfig(user=users[kept_in])

    async with connect(issue("first")) as api:
        assert await name_by(api) == "first"
        issue("second")
        await comes_to_be(api, "second")


async def test_a_rotated_certificate_is_shown_although_a_connection_is_open(server, monkeypatch):
    monkeypatch.setattr(credentials, "READ_EVERY_S", 0)
    async with connect(server.kubeconfig()) as api:
        assert await name_by(api) == "alice"
        server.keep("user", Certificate("bob", issuer=server.authority))
        await comes_to_be(api, "bob")


async def test_a_plugin_is_run_again_only_when_its_certificate_is_about_to_expire(server):
    def issue(name, expiry):
        made = Certificate(name, issuer=server.authority)
        status = {"clientCertificateData": made.pem, "clientKeyData": made.key_pem, "expirationTimestamp": expiry}
        (server.folder / "status").write_text(json.dumps(status))
        return made.pem.encode()

    source = credentials.Source(server.kubeconfig(user=BY_PLUGIN))
    first = issue("first", "2001-01-01T00:00:00Z")
    assert first in source.read().options.values()
    second = issue("second", "2201-01-01T00:00:00Z")
    assert all(second in source.read().options.values() for _ in range(3))
    assert (server.folder / "runs").read_text() == "xx"


@pytest.mark.parametrize("change", ["empty token", "broken file", "other server"])
async def test_credentials_stay_in_use_when_their_files_go_wrong(server, change, monkeypatch, caplog):
    monkeypatch.setattr(credentials, "READ_EVERY_S", 0)
    server.token, token = "good", server.folder / "token"
    token.write_text("good")
    async with connect(kubeconfig := server.kubeconfig(user={"tokenFile": "token"})) as api:
        if change == "empty token":
            token.write_text("")
        elif change == "broken file":
            kubeconfig.write_text("token: [secret")
        else:
            server.kubeconfig("localhost", user={"token": "secret"})

        async def has_complained():
            assert await name_by(api) == "good"
            return "Going on with the credentials" in caplog.text

        await eventually(has_complained)
        assert await name_by(api) == "good"
    assert "secret" not in caplog.text


async def test_another_current_context_changes_nothing(server):
    source = credentials.Source(server.kubeconfig())
    first = source.read()
    server.kubeconfig(current="other")
    assert source.read() == first
