"""Gangs that differ only in CPU or memory share what placement has refused."""

from random import Random

import pytest

from tests.support.budget_builders import lab_of
from tests.support.builders import HIGH, WITHIN, job, jobs, nodes, team
from tests.support.lab import Lab


def varied(count, queue="a", **fields):
    return [
        job(f"w{n}", queue=queue, cpu=cpu, **fields) for n, cpu in enumerate(Random(1).sample(range(1, 999), count))
    ]


@pytest.mark.parametrize("queue", ["a", "Queue/a"], ids=["quota", "budgets"])
def test_a_finish_costs_the_same_questions_however_many_shapes_lack_a_whole_node(queue):
    def questions(waiting):
        lab = Lab(nodes(10)) if queue == "a" else lab_of(10)
        lab.run(*jobs(10, queue, "1x7", "large"), job("small", "1x1", queue))
        lab.submit(*waiting)
        before = lab.placements
        lab.finish("small")
        return lab.placements - before

    assert questions(varied(200, queue)) == questions(varied(2, queue))


def test_shapes_that_shared_a_refusal_start_in_order_as_far_as_their_own_requests_fit():
    lab = Lab(nodes(1, cpu=1_000))
    lab.run(job("gpus"), job("cpus", "1x0", cpu=500))
    lab.submit(job("greedy", cpu=900), job("modest", cpu=400), job("last", cpu=100))
    lab.finish("gpus")
    assert lab.admitted() == ["cpus", "modest"]


def test_a_shape_that_can_never_fit_is_told_so_beside_smaller_ones():
    lab = Lab(nodes(1, cpu=1_000))
    lab.run(job("gpus"))
    lab.submit(job("fits", cpu=100), job("too-large", cpu=2_000))
    assert (lab.why("fits"), lab.why("too-large")) == ("FULL_NOW", "NEVER_FITS")


def test_larger_shapes_are_not_asked_about_victims_that_a_smaller_was_refused():
    lab = Lab(nodes(10), *team("a", preemption=WITHIN))
    lab.run(*jobs(10, size="1x7", priority=HIGH), *jobs(10, size="1x1", prefix="low"))
    lab.submit(*varied(200, priority=HIGH))
    assert 0 < sum(bool(each.victims) for each in lab.asked) < 20
    assert (lab.victims(), lab.why("w199")) == ([], "FULL_NOW")
    lab.finish("a1")
    lab.wait(1)
    assert lab.named("CLAIMED") == ["w0"]
