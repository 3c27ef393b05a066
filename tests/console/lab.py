"""A small lab in which work runs, has been evicted and has a promised start."""

from moorage.model.config import Config, Drain
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from tests.support.budget_builders import budgeted, fleet, work
from tests.support.builders import node
from tests.support.commands import eventually

ODD = '"><img src=x onerror=alert(1)>{{7*7}}&amp;'


def fill(client):
    nodes = [node(f"n{n}", block=f"b{n // 4}", subblock=f"s{n // 2 % 2}") for n in range(6)]
    nodes += [node("off", block="b1", cordoned=True), node(ODD, 1, block=ODD, subblock=ODD)]
    vision = replace(budgeted("vision", percent=60), managers=("may",))
    below = [budgeted(name, 1, parent="vision") for name in ("detect", "track")]
    queues = [fleet(), vision, *below, budgeted("speech", percent=30), budgeted(ODD, percent=10)]
    client.apply(config=Config.of(queues), nodes=nodes)

    def start(spec, holds=lambda status: status.state is WorkloadState.ADMITTED):
        client.submit([spec])
        eventually(lambda: holds(client.workload(spec.uid).status))

    start(work(ODD, "1x1", ODD, submitter=ODD, select={"kubernetes.io/hostname": ODD}))
    start(work("big", "4x8", "speech", submitter="bob", required="cloud.google.com/gce-topology-block"))
    start(work("sweep", "2x8", "speech", submitter="bob", min_runtime_ms=1))
    start(work("train", "2x8", "detect", submitter="ada"))
    start(work("hero", "4x8", "track", submitter="ada"), lambda status: status.reservation)
    client.apply(config=Config.of([Drain("node/n5", ("n5",), at_ms=4 * 10**12, by="ops")]))
