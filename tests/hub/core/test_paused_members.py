"""What a member's brakes mean for the hub."""

import pytest

from moorage.model.config import Brake, ref_of
from moorage.model.errors import MoorageError
from tests.hub.core.world import World
from tests.support.builders import HIGH, WITHIN, job, team

ADMISSIONS = Brake("admissions")


def test_the_hub_sends_its_caller_to_the_members():
    with pytest.raises(MoorageError, match="each member"):
        World(c1=1).apply(ADMISSIONS)


def test_a_paused_member_gets_no_work_until_it_resumes():
    world = World(c1=2, c2=1)
    world.members["c1"].apply(ADMISSIONS)
    world.submit(job("anywhere"), job("wide", "2x8"))
    world.wait(5)
    assert (world.where("anywhere"), world.status("wide").wait.cause.name) == (("c2", "ADMITTED"), "PAUSED")
    world.members["c1"].apply(removed_config=(ref_of(ADMISSIONS),))
    world.wait(60)
    assert world.where("wide") == ("c1", "ADMITTED")


def test_a_member_offers_no_eviction_that_it_would_hold_back():
    world = World(*team("a", preemption=WITHIN), c1=1, c2=1)
    world.submit(job("cheap", clusters=("c1",)), job("dear", clusters=("c2",), priority=1))
    world.obey()
    world.members["c1"].apply(Brake("evictions"))
    world.submit(job("urgent", priority=HIGH))
    assert world.where("urgent") == ("c2", "CLAIMED")
