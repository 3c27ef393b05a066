"""Calls the Kubernetes API server, in raw JSON."""

import asyncio
import random
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from functools import lru_cache, partial
from http import HTTPStatus
from math import inf
from pathlib import Path
from urllib.parse import quote, urlencode

import msgspec

from moorage.model.value import Value
from moorage_k8s import metrics
from moorage_k8s.client import credentials
from moorage_k8s.client.debounce import Debouncer
from moorage_k8s.client.failure_log import Failures
from moorage_k8s.client.metadata import Json
from moorage_k8s.client.transfers import NoAnswer
from moorage_k8s.client.transport import Request, Transfer, Transport
from moorage_k8s.core.label_names import FIELD_MANAGER

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

NAMESPACE = "moorage-system"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

NO_ANSWER = 0
_CALLS_AT_ONCE = 96
_TRIES = 4
_CALL_S = 60
# It asks for no compression, which costs the API server more than it saves on a cluster's network.
_HEADERS = (f"Accept: {JSON}", "User-Agent: moorage", "Expect:")
_MAX_RETRY_AFTER_S = 60
# A call that is retried keeps its workload waiting, so it pauses no longer than this.
_MAX_PAUSE_S = 10
_FIRST_PAUSE_S = _JITTER_S = 0.1
# The operation that fails, whatever the call, when the server gives no answer or does not know who calls.
_ANY_CALL = "call the API server"
_NOT_AUTHORIZED = re.compile(r'User ".*" cannot \w+ resource')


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
JOBS = Resource("batch", ("v1",), "jobs", "Job")
DEPLOYMENTS = Resource("apps", ("v1",), "deployments", "Deployment")
SECRETS = Resource("", ("v1",), "secrets", "Secret")
PRIORITY_CLASSES = Resource("scheduling.k8s.io", ("v1",), "priorityclasses", "PriorityClass")
DEFINITIONS = Resource("apiextensions.k8s.io", ("v1",), "customresourcedefinitions", "CustomResourceDefinition")
LEASES = Resource("coordination.k8s.io", ("v1",), "leases", "Lease")
# Renewing the lease waits behind no other call.
_LEASES_ROOT = f"/apis/{LEASES.group}/"


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.asked_pause_s = min(retry_after_s, _MAX_RETRY_AFTER_S)
        self.retry_after_s = min(retry_after_s, _MAX_PAUSE_S)

    @property
    def retryable(self) -> bool:
        """Whether the same call may work later."""
        busy = (NO_ANSWER, HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return self.status in busy or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR

    @property
    def lacks_a_right(self) -> bool:
        """As opposed to a refusal of one object, by a quota or a policy."""
        return self.status == HTTPStatus.FORBIDDEN and bool(_NOT_AUTHORIZED.search(str(self)))

    @property
    def is_by_a_budget(self) -> bool:
        """A disruption budget refuses an eviction with 429 or 500."""
        refused = self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.INTERNAL_SERVER_ERROR)
        return refused and "disruptionbudget" in str(self).lower().replace(" ", "")


@contextmanager
def tolerating(*statuses: HTTPStatus) -> Iterator[None]:
    """Suppresses an ApiError that has one of these statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def _operation(method: str, path: str) -> str:
    """Such as "POST pods/binding"."""
    parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
    if len(parts) > 2 and parts[0] == "namespaces":
        del parts[:2]
    return f"{method} {'/'.join(parts[::2])}"


def _is_trouble(method: str, path: str, error: ApiError) -> bool:
    """Whether the adapter cannot do its work while this goes on. A reader decides for itself what it can do without."""
    if error.lacks_a_right:
        return method != "GET" and not path.startswith(_LEASES_ROOT)
    return error.retryable and not (path.endswith("/eviction") and error.is_by_a_budget)


class Api:
    def __init__(
        self, transport: Transport, host: str, identity: credentials.Rotating, namespace: str = NAMESPACE
    ) -> None:
        self.host = host
        # The adapter's own.
        self.namespace = namespace
        # How many calls have been made, watches aside.
        self.calls = 0
        # On the monotonic clock. A leader that was frozen past it may have a successor.
        self.may_write_until = inf
        self.has_lease = False
        # The lease was another's when it was last read.
        self.stands_by = False
        # No write is sent, whatever rights its account has.
        self.read_only = False
        self.failures = Failures()
        self._transport = transport
        self._identity = identity
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def get(self, path: str, **query: str) -> Json:
        return await self.call("GET", path, **query)

    async def find(self, path: str, **query: str) -> Json | None:
        with tolerating(HTTPStatus.NOT_FOUND):
            return await self.get(path, **query)
        return None

    async def items(self, resource: Resource, namespace: str = "", **query: str) -> list[Json]:
        """Every page of a list, in the first version that is served. It is empty if none is."""
        found = []
        for version in resource.versions:
            while page := await self.find(resource.path(namespace, version=version), limit="500", **query):
                for item in page["items"]:
                    item["metadata"].pop("managedFields", None)
                    found.append(item | {"apiVersion": page["apiVersion"], "kind": resource.kind})
                query["continue"] = page["metadata"].get("continue")
                if not query["continue"]:
                    return found
        return found

    async def post(self, path: str, body: Json, **query: str) -> Json:
        return await self.call("POST", path, body, fieldManager=FIELD_MANAGER, **query)

    async def patch(self, path: str, body: object, content_type: str = MERGE_PATCH, **query: str) -> Json:
        return await self.call("PATCH", path, body, content_type, **{"fieldManager": FIELD_MANAGER, **query})

    async def delete(self, path: str, **options: object) -> bool:
        """False if it is gone already, or does not meet the options' preconditions."""
        with tolerating(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            await self.call("DELETE", path, options or None)
            return True
        return False

    async def call(self, method: str, path: str, body: object = None, content_type: str = JSON, **query: str) -> Json:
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
        check: Callable[[], None] | None = None,
    ) -> bytes:
        """Makes a call, and a few more while the server is busy. A write must be safe to repeat.

        `check` runs just before each try is sent, and stops the call by raising.
        """
        data = None if body is None else msgspec.json.encode(body)
        call = partial(self._call_once, method, path, data, content_type, query, check)
        self.calls += 1
        for retries in range(tries - 1):
            try:
                return await call()
            except ApiError as error:
                if not error.retryable:
                    raise
                backoff_s = _FIRST_PAUSE_S * 2**retries + random.uniform(0, _JITTER_S)
                await asyncio.sleep(max(error.retry_after_s, backoff_s))
        return await call()

    async def _call_once(
        self,
        method: str,
        path: str,
        data: bytes | None,
        content_type: str,
        query: Mapping[str, str] | None,
        check: Callable[[], None] | None,
    ) -> bytes:
        if self.read_only and method != "GET":
            raise ApiError(HTTPStatus.FORBIDDEN, f"{method} {path} would change the cluster.")
        chunks: list[bytes] = []
        for_lease = path.startswith(_LEASES_ROOT)
        async with nullcontext() if for_lease else self._turns:
            request = await self._request(method, path, query, data, content_type, _CALL_S)
            if method != "GET" and not for_lease and time.monotonic() > self.may_write_until:
                raise ApiError(NO_ANSWER, "this adapter's lease has run out.")
            if check:
                check()
            try:
                with self._transport.sending(request, chunks.append) as transfer:
                    status = await _finish(transfer, chunks)
            except ApiError as error:
                metrics.REQUESTS.labels(method, error.status).inc()
                if _is_trouble(method, path, error):
                    # A proxy's refusal may quote the request, and that of a review holds a token.
                    secret = error.status != NO_ANSWER and path.endswith("/tokenreviews")
                    self.report(_operation(method, path), ApiError(error.status, "a refusal") if secret else error)
                else:
                    self._note_answer(method, path)
                raise
        metrics.REQUESTS.labels(method, status).inc()
        self._note_answer(method, path)
        return b"".join(chunks)

    def report(self, operation: str, error: ApiError) -> None:
        """Logs a failure that the caller will retry, and counts it against the adapter's readiness."""
        message = str(error)
        if error.status in (NO_ANSWER, HTTPStatus.UNAUTHORIZED):
            operation = _ANY_CALL
        if error.status == HTTPStatus.UNAUTHORIZED:
            self._identity.refused()
            message += ". The credentials are wrong or have expired. Renew them, and they are read again."
        elif error.lacks_a_right:
            message += ". Give the adapter the rights of deploy/rbac.yaml."
        answer = f"answered {error.status}" if error.status else "gave no answer"
        cause = operation if error.lacks_a_right else error.status
        self.failures.failed(operation, f"{self.host} {answer}: {message}", cause)

    def _note_answer(self, method: str, path: str) -> None:
        if self.failures.any:
            self.failures.succeeded(_ANY_CALL)
            self.failures.succeeded(_operation(method, path))

    async def watch(self, path: str, query: Mapping[str, str], limit_s: float) -> AsyncGenerator[list[bytes], None]:
        """Yields the JSON of events as they arrive together. A stream still open after `limit_s` is an error."""
        chunks: list[bytes] = []
        arrived, debouncer, over = asyncio.Event(), Debouncer(), False

        def take(chunk: bytes) -> None:
            chunks.append(chunk)
            arrived.set()

        request = await self._request("GET", path, query, None, JSON, limit_s)
        with self._transport.sending(request._replace(lasting=True), take) as transfer:
            transfer.over.add_done_callback(lambda _: arrived.set())
            while not over:
                await arrived.wait()
                arrived.clear()
                over = transfer.over.done()
                if transfer.status == HTTPStatus.OK:
                    *lines, rest = b"".join(chunks).split(b"\n")
                    chunks[:] = [rest]
                    yield lines
                if not over:
                    await debouncer.pause()
            await _finish(transfer, chunks)

    async def _request(
        self, method: str, path: str, query: Mapping[str, str] | None, data: bytes | None, kind: str, limit_s: float
    ) -> Request:
        identity = await self._identity.current()
        url = self.host + quote(path, safe="/:") + (_query_text(*query.items()) if query else "")
        headers = [*_HEADERS, f"Content-Type: {kind}", *identity.headers]
        return Request(method, url, headers, data, limit_s, identity.options)


@lru_cache(maxsize=16)
def _query_text(*pairs: tuple[str, str]) -> str:
    return f"?{urlencode(pairs)}"


async def _finish(transfer: Transfer, chunks: list[bytes]) -> int:
    try:
        await transfer.over
    except NoAnswer as error:
        raise ApiError(NO_ANSWER, str(error)) from error
    if (status := transfer.status) >= HTTPStatus.MULTIPLE_CHOICES:
        raise ApiError(status, _message_in(b"".join(chunks)) or f"HTTP status {status}", transfer.retry_after_s)
    return status


class _Status(msgspec.Struct):
    message: str = ""


def _message_in(refusal: bytes) -> str:
    """What stands in front of the API server may answer in anything but JSON."""
    try:
        return msgspec.json.decode(refusal, type=_Status).message
    except msgspec.DecodeError:
        return ""


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Api]:
    """Uses the given kubeconfig, or with None the pod's own service account, and nothing else."""
    source = credentials.Source(kubeconfig)
    first = await asyncio.to_thread(source.read)
    namespace = NAMESPACE if kubeconfig else (await asyncio.to_thread(_OWN_NAMESPACE.read_text)).strip()
    async with aclosing(Transport()) as transport:
        yield Api(transport, first.host, credentials.Rotating(first, source.read), namespace)
