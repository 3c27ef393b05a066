"""Workloads that each want a block to themselves."""

from moorage.model.fleet import BLOCK
from moorage.model.value import replace
from tests.support.builders import HIGH, WITHIN, job, nodes, team
from tests.support.lab import Lab


def exclusive(name, size="1x8", **fields):
    spec = job(name, size, required=BLOCK, **fields)
    [pod_set] = spec.pod_sets
    return replace(spec, pod_sets=(replace(pod_set, topology=replace(pod_set.topology, exclusive=(BLOCK,))),))


def test_it_starts_once_the_other_has_left_its_block_although_its_own_nodes_were_free():
    lab = Lab(nodes(4))
    lab.run(exclusive("first"))
    lab.submit(exclusive("second"), job("plain"))
    lab.restart()
    assert lab.admitted() == ["first", "plain"]
    lab.finish("first")
    assert lab.admitted() == ["plain", "second"]


def test_two_that_arrive_together_take_different_blocks():
    lab = Lab([*nodes(2), *nodes(2, "m", block="b2")])
    lab.submit(*(exclusive(name) for name in "xyz"))
    assert {lab.nodes_of(name)[0][0] for name in lab.admitted()} == {"n", "m"}
    assert len(lab.admitted()) == 2


def test_higher_priority_preempts_the_work_that_has_its_block():
    lab = Lab(nodes(4), *team("a", preemption=WITHIN))
    lab.run(exclusive("low"))
    lab.submit(exclusive("high", priority=HIGH))
    assert lab.victims() == ["low"]
    lab.obey()
    assert lab.admitted() == ["high"]


def test_work_with_no_gpus_keeps_no_block_from_work_that_has_some():
    lab = Lab(nodes(4))
    lab.run(exclusive("idle", "1x0"), exclusive("training", "2x8"))
    lab.submit(exclusive("second idle", "1x0"))
    assert lab.admitted() == ["idle", "training"]
