"""Control planes on which the API server applies Moorage's policies, or calls its webhook instead."""

import asyncio
import threading
from contextlib import contextmanager, nullcontext
from functools import partial

from moorage_cli.servers.webhook import registered_webhook
from moorage_sandbox.control_plane import ControlPlane

MECHANISMS = ("policies", "webhook")


@contextmanager
def webhook_on(cluster, *, shadow=False, address="127.0.0.1:0"):
    """As `moorage up --webhook` serves it, on a thread of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    webhook, run = registered_webhook(cluster.kubeconfig, address, shadow), partial(_run, loop)
    try:
        served = run(webhook.__aenter__())
        try:
            yield served["webhook"]
        finally:
            run(webhook.__aexit__(None, None, None))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def _run(loop, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


@contextmanager
def control_plane_with(mechanism, folder, **options):
    """It claims nothing until Moorage is installed."""
    with ControlPlane(folder, mutating_policies=mechanism == "policies", **options) as cluster:
        cluster.mechanism = mechanism
        with webhook_on(cluster, shadow=True) if mechanism == "webhook" else nullcontext():
            yield cluster
