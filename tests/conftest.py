"""Real servers for every test that wants one."""

import os
import signal
import uuid

import pytest

from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.postgres import Postgres

# Kubernetes' programs then use more memory and a sixth less CPU.
os.environ.setdefault("GOGC", "400")
# A shell's `&` ignores Ctrl-C, and the commands that tests interrupt would inherit that. A handler is not inherited.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)

# Tests on real kubelets run only when their folder is named, as `make test-nodes` does.
collect_ignore = ["nodes"]


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left with one at the end."""
    slow = {each.path for each in items if each.get_closest_marker("slow")}
    items.sort(key=lambda each: each.path not in slow)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server
        # Nothing is kept, and an orderly stop would first write every test's database to disk.
        os.kill(server.process_id(), signal.SIGQUIT)


@pytest.fixture
def database_url(postgres):
    """A fresh, empty database."""
    return postgres.new_database(f"test_{uuid.uuid4().hex}")


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A cluster with no nodes, shared by the tests of one file."""
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as cluster:
        yield cluster
