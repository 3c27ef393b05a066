"""What a pretend kubelet refuses, besides a pod that is too large."""

import pytest

from moorage_sandbox.rules import host_ports, rejection

NODE = {"metadata": {"name": "n0", "labels": {"pool": "gpu", "cards": "8"}}}


def reason(node=NODE, taken=(), **spec):
    return (rejection({"containers": [{}], **spec}, node, taken) or {}).get("reason")


def term(key, operator, *values, field="matchExpressions"):
    return {field: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("terms", "fits"),
    [
        ([term("pool", "In", "gpu")], True),
        ([term("pool", "NotIn", "gpu")], False),
        ([term("zone", "NotIn", "a")], True),
        ([term("zone", "Exists"), term("zone", "DoesNotExist")], True),
        ([term("cards", "Gt", "4")], True),
        ([term("cards", "Lt", "8"), term("pool", "Gt", "1")], False),
        ([term("metadata.name", "In", "n1", field="matchFields")], False),
        ([{}], False),
    ],
)
def test_one_required_term_must_hold(terms, fits):
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    assert reason(affinity=affinity) == (None if fits else "NodeAffinity")


def test_a_node_selector_must_match():
    assert [reason(nodeSelector={"pool": pool}) for pool in ("gpu", "cpu")] == [None, "NodeAffinity"]


def test_only_a_no_execute_taint_needs_tolerating():
    def tainted(effect):
        return NODE | {"spec": {"taints": [{"key": "spot", "value": "yes", "effect": effect}]}}

    assert reason(tainted("NoSchedule")) is None
    assert reason(tainted("NoExecute"), tolerations=[{"key": "spot", "value": "no"}]) == "TaintToleration"
    assert reason(tainted("NoExecute"), tolerations=[{"operator": "Exists"}]) is None


def test_host_ports_clash_on_a_shared_address_and_protocol():
    def containers(**port):
        return [{"ports": [{"hostPort": 80, **port}]}]

    taken = host_ports({"containers": containers(hostIP="10.0.0.1")})
    asked = ({}, {"hostIP": "10.0.0.2"}, {"protocol": "UDP"})
    assert [reason(taken=taken, containers=containers(**port)) for port in asked] == ["NodePorts", None, None]
