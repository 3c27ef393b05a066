"""Asks Moorage's placement service to make room for a gang, as another scheduler would.

moorage serve placement --listen 127.0.0.1:7401
python examples/place/client.py 127.0.0.1:7401
"""

import sys

import grpc

from moorage.v1.fleet_pb2 import Node, PodSet, Ranks, TopologyRequest
from moorage.v1.placement_pb2 import Allocation, GangRequest, PlaceRequest, VictimRule
from moorage.v1.placement_pb2_grpc import PlacementStub

MACHINE = {"nvidia.com/gpu": 8}


def running(name: str, nodes: list[str]) -> Allocation:
    pod_set = PodSet(count=len(nodes), requests=MACHINE)
    return Allocation(id=name, pod_sets=[pod_set], ranks=[Ranks(nodes=nodes)], groups=["batch"])


request = PlaceRequest(
    nodes=[Node(name=f"n{n}", labels={"rack": f"r{n // 4}"}, allocatable=MACHINE) for n in range(8)],
    allocations=[running("wide", ["n0", "n1", "n2", "n3", "n4"]), running("a", ["n5"]), running("b", ["n6"])],
    requests=[
        GangRequest(
            pod_sets=[PodSet(count=3, requests=MACHINE, topology=TopologyRequest(required="rack"))],
            levels=["rack"],
            victims=[VictimRule(group="batch")],
        )
    ],
)

with grpc.insecure_channel(sys.argv[1]) as channel:
    [answer] = PlacementStub(channel).Place(request, timeout=30).answers

if not answer.HasField("plan"):
    sys.exit(answer.refusal.message)
print("nodes:", *answer.plan.ranks[0].nodes)
print("evict:", *(victim.id for victim in answer.plan.victims))
print("optimal:", answer.plan.optimal)
