"""Reads how to reach a cluster and prove who calls, and reads it again as tokens and certificates are rotated."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pycurl
import yaml

from moorage.model.errors import MoorageError, Reason

log = logging.getLogger(__name__)

READ_EVERY_S = 10
_READ_WHEN_REFUSED_S = 1
_WAIT_FOR_READ_S = 2
# A credential plugin is slow and calls an identity provider, so it is run less often the longer it does not help.
_MAX_PLUGIN_PAUSE_S = 60
_RENEW_BEFORE = timedelta(minutes=5)


class Credentials(NamedTuple):
    # The server's URL, under the name that its certificate must have.
    host: str
    headers: tuple[str, ...]
    # libcurl's. Certificates are given by content, so that no connection of an earlier certificate is used again.
    options: dict[int, Any]

    @property
    def is_anonymous(self) -> bool:
        return not self.headers and pycurl.SSLCERT_BLOB not in self.options


class Source:
    """The given kubeconfig, or with None the pod's own service account, and nothing else."""

    def __init__(self, kubeconfig: Path | None) -> None:
        self._kubeconfig = kubeconfig
        # Those of the first read. `kubectl config use-context` must not move a running process to another cluster.
        self._context: str | None = None
        self._server = ""
        # The entries of the kubeconfig for which a credential plugin last ran, and what it gave.
        self._plugin_entries: object = None
        self._plugin_result: Any = None
        self._plugin_expiry: datetime | None = None
        self._plugin_ran_at, self._plugin_pause_s = 0.0, 0.0

    def read(self, refused: bool = False) -> Credentials:
        """It blocks. `refused` says that the API server did not take the last ones."""
        # The import takes seconds, which commands that never call a cluster should not pay.
        from kubernetes import client, config

        loaders: Any = config
        settings = client.Configuration()
        try:
            if self._kubeconfig is None:
                loaders.load_incluster_config(settings)
            else:
                settings = self._from_kubeconfig(loaders.kube_config, settings, refused)
            self._server = self._server or settings.host
            if settings.host != self._server:
                raise ValueError(f"its server is now {settings.host}, and only a restart moves to another")
            return _credentials_in(settings)
        except (loaders.ConfigException, OSError, yaml.YAMLError, TypeError, ValueError) as error:
            # A YAML error quotes its line, which may hold a token.
            cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error
            message = f"no credentials for a cluster could be read. Give a working --kubeconfig. ({cause})"
            raise MoorageError(Reason.INVALID_FIELD, message, subject=str(self._kubeconfig or "")) from None

    def _from_kubeconfig(self, library: Any, settings: Any, refused: bool) -> Any:
        document = library.KubeConfigMerger(str(self._kubeconfig)).config
        if document is None:
            raise ValueError("it is missing or empty")
        loader = library.KubeConfigLoader(document, active_context=self._context, config_base_path=None)
        self._context, context = loader.current_context["name"], loader.current_context["context"]
        named = document.safe_get("users") and document["users"].get_with_name(context.get("user"), safe=True)
        user = named["user"].value if named else {}
        if user.keys().isdisjoint(("exec", "auth-provider")):
            loader.load_and_set(settings)
            return settings
        entries = repr((user, document["clusters"].get_with_name(context["cluster"]).value))
        if entries != self._plugin_entries or self._plugin_is_due(refused):
            self._run_plugin(loader, settings)
            self._plugin_entries = entries
        return self._plugin_result

    def _plugin_is_due(self, refused: bool) -> bool:
        expiring = self._plugin_expiry is not None and self._plugin_expiry - _RENEW_BEFORE <= datetime.now(UTC)
        return (refused or expiring) and time.monotonic() >= self._plugin_ran_at + self._plugin_pause_s

    def _run_plugin(self, loader: Any, settings: Any) -> None:
        now = time.monotonic()
        helped = now - self._plugin_ran_at > 2 * _MAX_PLUGIN_PAUSE_S
        self._plugin_pause_s = 0 if helped else min(max(2 * self._plugin_pause_s, 1), _MAX_PLUGIN_PAUSE_S)
        self._plugin_ran_at = now
        loader.load_and_set(settings)
        # The library logs a plugin's failure, and goes on with no credentials.
        if settings.api_key or settings.cert_file or self._plugin_result is None:
            self._plugin_result, self._plugin_expiry = settings, getattr(loader, "expiry", None)


def _credentials_in(settings: Any) -> Credentials:
    # Only to find a bad certificate now, and not at every call.
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    server, system = urlsplit(settings.host), ssl.get_default_verify_paths()
    options: dict[int, Any] = {
        pycurl.SSL_VERIFYPEER: bool(settings.verify_ssl),
        pycurl.SSL_VERIFYHOST: 2 * bool(settings.verify_ssl),
        pycurl.PROXY: settings.proxy or "",
    }
    if settings.ssl_ca_cert:
        # A cluster's own authority takes the place of the system's.
        options |= {pycurl.CAINFO_BLOB: Path(settings.ssl_ca_cert).read_bytes(), pycurl.CAPATH: os.devnull}
    else:
        options |= {pycurl.CAINFO: system.cafile, pycurl.CAPATH: system.capath}
    if settings.cert_file:
        options[pycurl.SSLCERT_BLOB] = Path(settings.cert_file).read_bytes()
        options[pycurl.SSLKEY_BLOB] = Path(settings.key_file or settings.cert_file).read_bytes()
        tls.load_cert_chain(settings.cert_file, settings.key_file)
    if name := settings.tls_server_name:
        port = "" if server.port is None else f":{server.port}"
        options[pycurl.CONNECT_TO] = [f"::{server.netloc.removesuffix(port)}:"]
        server = server._replace(netloc=name + port)
    headers = tuple(f"Authorization: {token.strip()}" for token in settings.api_key.values())
    given = {option: value for option, value in options.items() if value is not None}
    return Credentials(server.geturl().rstrip("/"), headers, given)


class Rotating:
    """The latest credentials that could be read. Calls go on with them while they are being read again."""

    def __init__(self, first: Credentials, read: Callable[[bool], Credentials]) -> None:
        self._latest, self._read = first, read
        self._read_at = time.monotonic()
        self._reading: asyncio.Task[None] | None = None
        self._refused = False
        self._last_error = ""

    def refused(self) -> None:
        self._refused = True

    async def current(self) -> Credentials:
        pause_s = _READ_WHEN_REFUSED_S if self._refused else READ_EVERY_S
        if self._reading is None and time.monotonic() >= self._read_at + pause_s:
            self._reading = asyncio.create_task(self._read_again())
        if self._reading and self._refused:
            await asyncio.wait([self._reading], timeout=_WAIT_FOR_READ_S)
        return self._latest

    async def _read_again(self) -> None:
        try:
            new = await asyncio.to_thread(self._read, self._refused)
            # A file that is being rewritten may be empty for a moment.
            if new.is_anonymous and not self._latest.is_anonymous:
                raise MoorageError(Reason.INVALID_FIELD, "the kubeconfig now gives neither token nor certificate.")
            self._latest, self._last_error = new, ""
        except MoorageError as error:
            if str(error) != self._last_error:
                log.warning("Going on with the credentials that were read before: %s", error)
            self._last_error = str(error)
        finally:
            self._reading, self._read_at, self._refused = None, time.monotonic(), False
