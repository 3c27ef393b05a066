"""One `moorage up` with the GKE example's fleet, for the commands that talk to a server."""

import pytest

from tests.support.commands import GKE, moorage_up, succeed


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    with moorage_up(folder, "--data", folder) as running:
        files = (f"--filename={GKE / name}" for name in ("topology.yaml", "queues.yaml", "nodes.csv"))
        running.applied = succeed("apply", *files, MOORAGE_SERVER=running.grpc)
        yield running
