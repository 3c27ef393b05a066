"""Reads how to reach a cluster and prove who calls."""

import os
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pycurl
import yaml

from moorage.model.errors import MoorageError, Reason


def load(kubeconfig: Path | None) -> Any:
    """From the given kubeconfig, or with None from the pod's own service account, and from nothing else."""
    # The import takes seconds, which commands that never call a cluster should not pay.
    from kubernetes import client, config

    loaders: Any = config
    credentials = client.Configuration()
    try:
        if kubeconfig is None:
            loaders.load_incluster_config(credentials)
        else:
            loaders.load_kube_config(str(kubeconfig), client_configuration=credentials, persist_config=False)
        # Only to find a bad certificate now, and not at every call.
        tls = ssl.create_default_context(cafile=credentials.ssl_ca_cert)
        if credentials.cert_file:
            tls.load_cert_chain(credentials.cert_file, credentials.key_file)
    except (config.ConfigException, OSError, yaml.YAMLError, TypeError, ValueError) as error:
        message = f"no credentials for a cluster could be read. Give a working --kubeconfig. ({error})"
        raise MoorageError(Reason.INVALID_FIELD, message, subject=str(kubeconfig or "")) from None
    return credentials


def route(credentials: Any) -> tuple[str, dict[int, Any]]:
    """The server's URL, under the name that its certificate must have, and libcurl's options for reaching it."""
    server, system = urlsplit(credentials.host), ssl.get_default_verify_paths()
    options = {
        pycurl.CAINFO: credentials.ssl_ca_cert or system.cafile,
        # A cluster's own authority takes the place of the system's.
        pycurl.CAPATH: os.devnull if credentials.ssl_ca_cert else system.capath,
        pycurl.SSLCERT: credentials.cert_file,
        pycurl.SSLKEY: credentials.key_file,
        pycurl.SSL_VERIFYPEER: bool(credentials.verify_ssl),
        pycurl.SSL_VERIFYHOST: 2 * bool(credentials.verify_ssl),
        pycurl.PROXY: credentials.proxy or "",
    }
    if name := credentials.tls_server_name:
        port = "" if server.port is None else f":{server.port}"
        options[pycurl.CONNECT_TO] = [f"::{server.netloc.removesuffix(port)}:"]
        server = server._replace(netloc=name + port)
    return server.geturl().rstrip("/"), {option: value for option, value in options.items() if value is not None}
