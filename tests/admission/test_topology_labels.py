"""The levels of a fleet that has no Topology object."""

from moorage.model.fleet import GPU, HOSTNAME, Node
from moorage.model.gke import MAINTENANCE_LABEL
from moorage.model.topologies import level_called
from tests.support.builders import job, node, nodes, settings, team
from tests.support.lab import Lab

AWS = "topology.k8s.aws/"


def aws_node(name, **more):
    labels = {f"{AWS}network-node-layer-{number}": "x" for number in (1, 2, 3)} | {HOSTNAME: name}
    return Node(name, labels | {AWS + key: value for key, value in more.items()}, allocatable={GPU: 8, "cpu": 100_000})


def test_a_level_that_only_other_nodes_have_does_not_stand_between_two():
    ultra = [aws_node(f"u{number}", **{"ultraserver-id": "u"}) for number in (1, 2)]
    lab = Lab([*ultra, *(aws_node(f"b{number}", **{"network-node-layer-4": "y"}) for number in (1, 2))])
    lab.run(job("gang", "2x8", required=f"{AWS}ultraserver-id"))
    assert lab.nodes_of("gang") == ["u1", "u2"]
    assert level_called("host", lab.state.catalog.fleet_levels) == HOSTNAME


def test_gkes_maintenance_label_drains_a_node_unless_other_labels_are_named():
    for config, state in (((), "STOPPING"), ((settings(drain_time_labels=("example.com/at",)),), "RUNNING")):
        lab = Lab(nodes(1), *team("a"), *config)
        lab.run(job("train"))
        lab.apply(nodes=[node("n1", labels={MAINTENANCE_LABEL: f"{lab.now_ms // 1000:09}"})])
        lab.wait(5)
        assert lab.state_of("train") == state
