"""An administrator's access to a sandbox cluster: kubectl, plain calls and kubeconfigs."""

import base64
import json
import os
import secrets
import ssl
import subprocess
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

import msgspec

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.certificates import write_private
from moorage_sandbox.programs import program


class Endpoint(msgspec.Struct, frozen=True):
    """Where the API server listens, how to recognise it, and the administrator's token."""

    host: str
    port: int
    authority_pem: str
    token: str


class ClusterAccess:
    """A subclass starts the cluster, sets `endpoint` and writes `kubeconfig`. At its end it calls `_disconnect`."""

    endpoint: Endpoint

    def __init__(self, directory: str | Path) -> None:
        self._dir = Path(directory).absolute()
        self.kubeconfig = self._dir / "kubeconfig"
        # A TLS handshake costs more than most calls. Any thread may take one of these.
        self._idle_connections: deque[HTTPSConnection] = deque()

    def kubectl(self, *args: str | Path, stdin: str | None = None) -> str:
        """Runs kubectl as the administrator. Returns its output, or raises with its complaint."""
        done = subprocess.run(
            [program("kubectl"), f"--kubeconfig={self.kubeconfig}", *args],
            env=os.environ | {"KUBECACHEDIR": str(self._dir / "kubectl-cache"), "KUBERC": "off"},
            input=stdin or "",
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            raise MoorageError(Reason.INVALID_FIELD, done.stderr.strip(), subject="kubectl")
        return done.stdout

    def call(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        """One request as the administrator, with a body in JSON. Returns the status and the answer."""
        own = {"Authorization": f"Bearer {self.endpoint.token}", "Content-Type": "application/json"}
        request = method, path, None if body is None else json.dumps(body).encode(), own | dict(headers or {})
        # There may be no idle connection, and one to an API server that has since been restarted is closed.
        with suppress(IndexError, ConnectionError, ssl.SSLError):
            return self._send(self._idle_connections.pop(), *request)
        return self._send(self._connect(), *request)

    def read(self, path: str) -> bytes:
        """As `kubectl get --raw`, for a fraction of its cost."""
        status, body = self.call("GET", path)
        if status != HTTPStatus.OK:
            raise MoorageError(Reason.INVALID_FIELD, body.decode(), subject=path)
        return body

    def add_nodes(self, nodes: Iterable[dict[str, Any]]) -> None:
        for node in nodes:
            status, answer = self.call("POST", "/api/v1/nodes", node)
            if status != HTTPStatus.CREATED:
                raise MoorageError(Reason.INVALID_FIELD, json.loads(answer)["message"])

    def account_kubeconfig(self, namespace: str, name: str) -> Path:
        """A kubeconfig such as a pod of that service account has: its token, and its namespace."""
        token = self.kubectl("create", "token", name, f"--namespace={namespace}", "--duration=24h").strip()
        return self._write_kubeconfig(self._dir / f"kubeconfig-{secrets.token_hex(4)}", {"token": token}, namespace)

    def _write_kubeconfig(self, path: Path, credentials: dict[str, str], namespace: str | None = None) -> Path:
        context = {"cluster": "sandbox", "user": "sandbox"} | ({"namespace": namespace} if namespace else {})
        cluster = {
            "server": f"https://{self.endpoint.host}:{self.endpoint.port}",
            "certificate-authority-data": encoded(self.endpoint.authority_pem),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": credentials}],
            "contexts": [{"name": "sandbox", "context": context}],
            "current-context": "sandbox",
        }
        return write_private(path, json.dumps(config, indent=2))

    def _connect(self) -> HTTPSConnection:
        trust = ssl.create_default_context(cadata=self.endpoint.authority_pem)
        return HTTPSConnection(self.endpoint.host, self.endpoint.port, context=trust, timeout=30)

    def _send(
        self, connection: HTTPSConnection, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle_connections.append(connection)
        return response.status, answer

    def _disconnect(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()


def encoded(pem: str) -> str:
    """As a kubeconfig holds it."""
    return base64.b64encode(pem.encode()).decode()
