"""Small random fleets and requests that mix every feature."""

from moorage.model.fleet import BLOCK, DEFAULT_LEVELS, GPU, HOST, HOSTNAME, SUBBLOCK, Taint
from moorage.model.placement import Cap, GangRequest, Need, VictimRule, VictimSet
from moorage.model.validation import opposed_token
from moorage.model.value import replace
from tests.placement.brute_force import Cluster
from tests.placement.builders import NOW, node, pods, running

PORTS = ("TCP/80", "TCP/80/10.0.0.1", "TCP/80/10.0.0.2", "UDP/80", "Token/t", "Token/t/a", "Token/t/b")


def sometimes(rng, chance, value, otherwise):
    return value if rng.random() < chance else otherwise


def some_nodes(rng, count, busy=0.5):
    return [
        node(
            f"n{index}",
            rng.choice(["b1", "b1", "b2"]),
            sometimes(rng, 0.07, None, rng.choice(["s1", "s2"])),
            gpus=rng.choice([8, 8, 8, 4]),
            cpu=rng.choice([1000, 1000, 16]),
            host=sometimes(rng, 0.3, "shared", None),
            labels={"pool": rng.choice("aab"), "zone": rng.choice("xyz")},
            cordoned=rng.random() < 0.04,
            taints=sometimes(rng, 0.04, (Taint("broken", "", "NoSchedule"),), ()),
            unmanaged=sometimes(rng, busy, {GPU: rng.randint(0, 6), "cpu": rng.randint(0, 8) * 1000}, {}),
            unmanaged_ports=sometimes(rng, 0.1, (rng.choice(PORTS),), ()),
        )
        for index in range(count)
    ]


def some_pods(rng, most, name=""):
    count = rng.randint(1, most)
    depth = rng.choice([0, 0, 1, 1, 2, 3])
    kind = rng.choice(["required", "preferred", "preferred", None])
    topology = {kind: DEFAULT_LEVELS[depth]} if kind else {}
    sizes = [size for size in (2, 3, 4) if count % size == 0]
    if sizes and rng.random() < 0.35:
        size, inner = rng.choice(sizes), rng.randint(depth, 3)
        topology["slices"] = [(DEFAULT_LEVELS[inner], size)]
        if size == 4 and inner < 3:
            topology["slices"].append((rng.choice([HOST, HOSTNAME]), 2))
    return pods(
        count,
        gpus=rng.choice([0, 1, 2, 2, 3, 4, 4, 8]),
        cpu=rng.choice([1, 1, 6]),
        name=name,
        node_selector=sometimes(rng, 0.15, {"pool": "a"}, {}),
        one_per=sometimes(rng, 0.2, rng.choice([(HOSTNAME,), (SUBBLOCK,), ("zone",), ("zone", HOST)]), ()),
        host_ports=sometimes(rng, 0.15, (rng.choice(PORTS),), ()),
        **topology,
    )


def some_pod_sets(rng, sets, most):
    pod_sets = [some_pods(rng, most, f"set{index}") for index in range(sets)]
    if sets > 1 and rng.random() < 0.6:
        level = {rng.choice(["required", "preferred"]): rng.choice([BLOCK, SUBBLOCK, HOST])}
        pod_sets[:2] = (replace(each, topology=pods(group="g", **level).topology) for each in pod_sets[:2])
    if opposed_token(pod_sets):
        pod_sets = [replace(each, host_ports=("Token/t",)) for each in pod_sets]
    return tuple(pod_sets)


def some_allocations(rng, nodes, tries):
    allocations = []
    for index in range(tries):
        gpus = rng.choice([0, 1, 2, 4, 4, 8, 8])
        allocation = running(
            f"job{index}",
            " ".join(rng.choice(nodes).name for _ in range(rng.choice([1, 1, 2, 3]))),
            gpus,
            cpu=rng.choice([1, 6, 10]),
            groups=(rng.choice(["a", "a", "b", "b", "c", "protected"]),),
            pod_fields={"host_ports": sometimes(rng, 0.15, (rng.choice(PORTS),), ())},
            saved_at_ms=sometimes(rng, 0.7, NOW - rng.randint(1, 5000) * 1000, 0),
            evictable_at_ms=sometimes(rng, 0.15, NOW + rng.randint(1, 4) * 1000, 0),
            leaving=rng.random() < 0.07,
        )
        allocation = replace(allocation, charges={"gpu": gpus * allocation.pod_sets[0].count, "jobs": 1})
        cluster = Cluster(nodes, allocations)
        # Now and then a node holds more than it has, as after the loss of a GPU.
        if cluster.has_room(allocation.pod_sets, cluster.assignment(allocation.ranks)) or rng.random() < 0.03:
            allocations.append(allocation)
    return allocations[:7]


def with_victims(rng, pod_sets, with_needs=True):
    rules = tuple(VictimRule(group, rng.choice([0, 0, 1, 2])) for group in "abc")
    nested = VictimSet(("a",), (VictimSet(("b", "c"), (), rng.choice([0, 2, 8])),))
    need = Need("gpu", rng.randint(1, 10), rng.choice([nested, VictimSet(("a", "b"))]))
    cap = rng.choice([Cap("gpu", rng.randint(0, 10), ("b", "c"), rng.random() < 0.5), Cap("jobs", 1, ("a", "b"))])
    needs = sometimes(rng, 0.3 * with_needs, (need,), ())
    return GangRequest(pod_sets, victims=rules, needs=needs, caps=sometimes(rng, 0.3, (cap,), ()), time_limit_ms=60_000)
