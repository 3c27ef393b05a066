"""Calls the Kubernetes API server, in raw JSON."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import tenacity
import yaml

from moorage.model.errors import MoorageError, Reason
from moorage.model.value import Value
from moorage_k8s import metrics
from moorage_k8s.fields import Json
from moorage_k8s.marks import FIELD_MANAGER

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

NAMESPACE = "moorage-system"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

NO_ANSWER = 0
_CALLS_AT_ONCE = 64
_TRIES = 4
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=5)
_TOKEN_CHECK_S = 10
_MAX_RETRY_AFTER_S = 10
_FIRST_PAUSE_S = 0.1
_BACKOFF = tenacity.wait_exponential(multiplier=2 * _FIRST_PAUSE_S) + tenacity.wait_random(0, 0.1)


class Resource(Value, frozen=True):
    group: str = ""
    # Most wanted first.
    versions: tuple[str, ...] = ()
    plural: str = ""
    kind: str = ""
    # It is missing until its CustomResourceDefinition is installed.
    optional: bool = False

    def path(self, namespace: str = "", name: str = "", *, version: str = "") -> str:
        root = f"/apis/{self.group}" if self.group else "/api"
        parts = (root, version or self.versions[0], namespace and f"namespaces/{namespace}", self.plural, name)
        return "/".join(part for part in parts if part)


PODS = Resource("", ("v1",), "pods", "Pod")
NODES = Resource("", ("v1",), "nodes", "Node")


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = min(retry_after_s, _MAX_RETRY_AFTER_S)

    @property
    def passing(self) -> bool:
        """Whether the same call may work later."""
        busy = (NO_ANSWER, HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return self.status in busy or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.retry_after_s if isinstance(error, ApiError) else 0
    return max(asked, _BACKOFF(state))


class Api:
    def __init__(self, session: aiohttp.ClientSession, credentials: Any, namespace: str = NAMESPACE) -> None:
        self.host: str = credentials.host.rstrip("/")
        # The adapter's own.
        self.namespace = namespace
        # How many calls have been made, watches aside.
        self.calls = 0
        self._session = session
        self._credentials = credentials
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._token_lock = asyncio.Lock()
        self._token_due = 0.0
        self._token: dict[str, str] = {}

    async def get(self, path: str, **query: str) -> Json:
        return await self.call("GET", path, query=query)

    async def post(self, path: str, body: Json, **query: str) -> Json:
        return await self.call("POST", path, body, query={"fieldManager": FIELD_MANAGER, **query})

    async def patch(self, path: str, body: object, content_type: str = MERGE_PATCH, **query: str) -> Json:
        return await self.call("PATCH", path, body, content_type, {"fieldManager": FIELD_MANAGER, **query})

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
    ) -> Json:
        try:
            answer: Json = msgspec.json.decode(await self.call_raw(method, path, body, content_type, query))
        except msgspec.DecodeError as error:
            raise ApiError(NO_ANSWER, str(error)) from error
        return answer

    async def call_raw(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
        *,
        tries: int = _TRIES,
    ) -> bytes:
        """Makes a call, and a few more while the server is busy. A write must be safe to repeat."""
        call = partial(
            self._call_once, method, path, None if body is None else msgspec.json.encode(body), content_type, query
        )
        self.calls += 1
        try:
            return await call()
        except ApiError as error:
            if not error.passing or tries == 1:
                raise
            await asyncio.sleep(max(error.retry_after_s, _FIRST_PAUSE_S))
        # Made only now, as it costs a tenth of a whole call.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.passing),
            wait=_pause,
            stop=tenacity.stop_after_attempt(tries - 1),
            reraise=True,
        )
        return await retrying(call)

    async def _call_once(
        self, method: str, path: str, data: bytes | None, content_type: str, query: Mapping[str, str] | None
    ) -> bytes:
        options = {"params": query, "data": data, "timeout": _CALL_TIMEOUT}
        try:
            async with self._turns, self._open(method, path, content_type, options) as response:
                answer = await response.read()
        except ApiError as error:
            metrics.REQUESTS.labels(method, error.status).inc()
            raise
        metrics.REQUESTS.labels(method, response.status).inc()
        return answer

    async def watch(self, path: str, query: Mapping[str, str], limit_s: float) -> AsyncGenerator[list[bytes], None]:
        """Yields the JSON of events as they arrive together. A stream still open after `limit_s` is an error."""
        options = {"params": query, "timeout": aiohttp.ClientTimeout(total=limit_s)}
        async with self._open("GET", path, JSON, options) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                yield lines

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, content_type: str, options: Json
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": content_type, **await self._authorization()}
        options = options | {"server_hostname": self._credentials.tls_server_name}
        try:
            async with self._session.request(method, self.host + path, headers=headers, **options) as answer:
                if not answer.ok:
                    raise await _refusal(answer)
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(NO_ANSWER, str(error) or "no answer in time") from error

    async def _authorization(self) -> dict[str, str]:
        async with self._token_lock:
            if time.monotonic() >= self._token_due:
                # Refreshing a token may run a credential plugin.
                settings = await asyncio.to_thread(self._credentials.auth_settings)
                self._token = {each["key"]: each["value"].strip() for each in settings.values()}
                self._token_due = time.monotonic() + _TOKEN_CHECK_S
        return self._token


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    status = await response.json() if response.content_type == JSON else {}
    wait = response.headers.get("Retry-After", "")
    message = status.get("message") or f"{response.status} {response.reason}"
    return ApiError(response.status, message, int(wait) if wait.isdecimal() else 0)


def _load_credentials(kubeconfig: Path | None) -> tuple[Any, ssl.SSLContext]:
    # The import takes seconds, which commands that never call a cluster should not pay.
    from kubernetes import client, config

    loaders: Any = config
    credentials = client.Configuration()
    try:
        if kubeconfig is None:
            loaders.load_incluster_config(credentials)
        else:
            loaders.load_kube_config(str(kubeconfig), client_configuration=credentials, persist_config=False)
        tls = ssl.create_default_context(cafile=credentials.ssl_ca_cert)
        if credentials.cert_file:
            tls.load_cert_chain(credentials.cert_file, credentials.key_file)
    except (config.ConfigException, OSError, yaml.YAMLError, TypeError, ValueError) as error:
        message = f"no credentials for a cluster could be read. Give a working --kubeconfig. ({error})"
        raise MoorageError(Reason.INVALID_FIELD, message, subject=str(kubeconfig or "")) from None
    if not credentials.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return credentials, tls


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Api]:
    """Uses the given kubeconfig, or with None the pod's own service account, and nothing else."""
    credentials, tls = await asyncio.to_thread(_load_credentials, kubeconfig)
    connector = aiohttp.TCPConnector(ssl=tls, limit=0)
    # Compressing costs the API server more than it saves on a cluster's network.
    headers = {"Accept": JSON, "Accept-Encoding": "identity", "User-Agent": "moorage"}
    async with aiohttp.ClientSession(connector=connector, headers=headers, proxy=credentials.proxy) as session:
        namespace = NAMESPACE if kubeconfig else (await asyncio.to_thread(_OWN_NAMESPACE.read_text)).strip()
        yield Api(session, credentials, namespace)
