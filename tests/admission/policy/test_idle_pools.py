"""Work for an idle pool starts while a search for victims in another is under way."""

from random import Random

import pytest

from moorage.model.admission import ApplyRequest, Observation, ObservationKind, ReportRequest, SubmitRequest
from moorage.model.config import ADMISSIONS, Brake, Config
from moorage_admission.core.scheduler import Link, SecondResponse
from moorage_admission.core.state.verify import verify
from moorage_placement.core.replica import Replica
from tests.support.builders import HIGH, WITHIN, flavor, group, job, jobs, nodes, team
from tests.support.lab import Lab


class TwoStreams(Lab):
    """Answers on the second stream are kept back too."""

    def __init__(self, size=1):
        self.second, self.second_answers = Replica(), []
        pools = [*nodes(size, "x", labels={"pool": "x"}), *nodes(size, "y", labels={"pool": "y"})]
        queues = [*team("x", groups=[group(x=99)], preemption=WITHIN), *team("y", groups=[group(y=8 * size)])]
        super().__init__(pools, flavor("x"), flavor("y"), *queues, *team("both", groups=[group(x=99, y=99)]))
        self.send(Link.SECOND_UP)

    def step(self, *events):
        replies = super().step(*events)
        responses = map(self.second.propose, self.scheduler.second_proposals())
        self.second_answers += [SecondResponse(each) for each in responses if each.answers]
        return replies

    def arrive(self, *specs):
        self.step(SubmitRequest(workloads=specs))

    def answer_second(self):
        while self.second_answers:
            self.step(self.second_answers.pop())


@pytest.fixture
def searching():
    lab = TwoStreams()
    lab.run(job("low", queue="x"))
    lab.arrive(job("urgent", queue="x", priority=HIGH))
    while not lab.asked[-1].victims:
        lab.step(lab.answers.pop())
    return lab


def test_work_for_another_pool_starts_in_order_and_within_its_quota_before_the_search_ends(searching):
    searching.arrive(*jobs(3, "y", "1x4"), job("same-pool", "1x1", "x"))
    searching.answer_second()
    assert (searching.named("ADMITTED"), searching.state_of("urgent")) == (["y1", "y2"], "PENDING")
    searching.settle()
    assert (searching.state_of("urgent"), searching.why("y3")) == ("CLAIMED", "OVER_QUOTA")


def test_it_does_not_pass_work_that_could_use_both_pools(searching):
    searching.arrive(job("either", queue="both"), job("later", queue="y"))
    searching.answer_second()
    assert searching.named("ADMITTED") == []
    searching.settle()
    assert searching.named("ADMITTED") == ["either"]


def test_a_pause_holds_for_a_start_that_is_being_planned(searching):
    searching.arrive(job("late", queue="y"))
    searching.step(ApplyRequest(config=Config.of([Brake(ADMISSIONS)])))
    searching.answer_second()
    searching.settle()
    assert searching.named("PENDING") == ["late", "urgent"]


def test_the_cycle_starts_what_a_broken_second_stream_left(searching):
    searching.arrive(job("late", queue="y"))
    searching.send(Link.SECOND_DOWN)
    assert searching.state_of("late") == "ADMITTED"


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_answers_overfills_a_node_or_leaves_work_that_fits_waiting(seed):
    lab, rng, started_beside = TwoStreams(4), Random(seed), 0
    for number in range(400):
        queue = rng.choice("xxy")
        lab.arrive(
            job(f"w{number}", rng.choice(["1x1", "1x4", "1x8"]) if queue == "x" else "1x1", queue, priority=number)
        )
        for kind, uids in (("STOPPED", lab.named("STOPPING")), ("SUCCEEDED", lab.named("ADMITTED"))):
            if uids and rng.random() < 0.6:
                lab.step(ReportRequest(observations=(Observation(rng.choice(uids), kind=ObservationKind[kind]),)))
        for answers in (lab.answers, lab.second_answers):
            while answers and rng.random() < 0.6:
                started_beside += answers is lab.second_answers
                lab.step(answers.pop())
        verify(lab.state)
    lab.answer_second()
    lab.settle()
    assert started_beside > 5
    assert (
        not [uid for uid in lab.named("PENDING") if lab.state.workloads[uid].spec.queue == "y"] or lab.used("y") == 32
    )
    assert all(
        lab.state.fleet.left(each, "nvidia.com/gpu") >= 0 for each in lab.state.fleet.nodes.values() if "y" in each.name
    )


def test_it_does_not_take_the_quota_that_a_higher_priority_is_about_to_reserve():
    lab = TwoStreams(2)
    lab.run(*jobs(2, "x"), job("half", queue="y"))
    lab.submit(job("large", "2x8", "y", priority=HIGH))
    lab.arrive(job("urgent", queue="x", priority=HIGH))
    while not lab.asked[-1].victims or lab.asked[-1].pod_sets[0].count > 1:
        lab.step(lab.answers.pop())
    lab.arrive(job("small", queue="y"))
    lab.answer_second()
    assert lab.state_of("small") == "PENDING"
