"""Real servers for every test that wants one."""

import gc
import os
import signal
import uuid
from contextlib import closing

import pytest

from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.postgres import Postgres
from tests.support import order
from tests.support.shared_plane import SharedPlane, with_moorage_installed

# Kubernetes' programs then use more memory and a sixth less CPU.
os.environ.setdefault("GOGC", "400")
# As in the services. Python's default spends a seventh of the tests' time in collecting garbage.
gc.set_threshold(50_000)
# A shell's `&` ignores Ctrl-C, and the commands that tests interrupt would inherit that. A handler is not inherited.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)

# Tests on real kubelets run only when their folder is named, as `make test-nodes` does.
collect_ignore = ["nodes"]


def pytest_collection_modifyitems(items):
    order.sort(items)
    # The modules and the tests stay to the end, so no collection need look at them.
    gc.freeze()


def pytest_xdist_make_scheduler(config, log):
    return order.GroupScheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server
        # Nothing is kept, and an orderly stop would first write every test's database to disk.
        os.kill(server.process_id(), signal.SIGQUIT)


@pytest.fixture
def database_url(postgres):
    """A fresh, empty database."""
    name = f"test_{uuid.uuid4().hex}"
    yield postgres.new_database(name)
    # Its 300 files then never reach the disk, from which a later run of pytest would take minutes to delete them all.
    postgres.drop_database(name)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A cluster with no nodes, shared by the tests of one file."""
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_plane(tmp_path_factory):
    with closing(SharedPlane(lambda: tmp_path_factory.mktemp("shared-plane"))) as shared:
        yield shared


@pytest.fixture(scope="module")
def installed_plane(shared_plane):
    """A cluster with Moorage installed and no nodes or queues, which other files use before and after this one."""
    with shared_plane.lent(with_moorage_installed) as cluster:
        yield cluster
