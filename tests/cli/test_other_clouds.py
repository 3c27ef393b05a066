"""Fleets with another cloud's topology labels, and no Topology object."""

import pytest

from tests.support.commands import ROOT, eventually, moorage_up, succeed

pytestmark = pytest.mark.slow

# The labels of a block and of a subblock.
LABELS = {
    "AWS": ("topology.k8s.aws/network-node-layer-2", "topology.k8s.aws/network-node-layer-3"),
    "OCI": ("oci.oraclecloud.com/rdma.network_block_id", "oci.oraclecloud.com/rdma.local_block_id"),
    "Topograph": ("network.topology.nvidia.com/spine", "network.topology.nvidia.com/leaf"),
}


@pytest.mark.parametrize("cloud", LABELS)
def test_get_require_and_drain_know_the_fleets_own_levels(tmp_path, cloud):
    rows = ["n1,4,east,rack1", "n2,4,east,rack2", "n3,4,west,rack3", "n4,4,east,rack2"]
    (tmp_path / "nodes.csv").write_text("\n".join([f"name,gpus,{','.join(LABELS[cloud])}", *rows]))
    with moorage_up(tmp_path, "--data", tmp_path) as up:
        server = "--server", up.grpc
        succeed("apply", "-f", tmp_path / "nodes.csv", "-f", ROOT / "examples/training/queues.yaml", *server)
        assert "rack3" in succeed("get", "nodes", *server)
        succeed("submit", "gang", "--queue=training", "--pods=2", "--gpus=4", "--require=subblock", *server)
        assert eventually(lambda: [e["name"] for e in up.get("nodes") if not e["free_gpus"]]) == ["n2", "n4"]
        succeed("drain", "--domain", "block=west", *server)
        assert [each["name"] for each in up.get("nodes") if each["drain"]] == ["n3"]
