"""Which member gets a workload that none can start now, when members say how long it would wait."""

from collections import Counter

from moorage.model.federation import Prospect
from moorage.model.value import replace
from moorage.model.workload import StartForecast
from moorage_hub.core.hub import Heard
from tests.hub.core.world import World
from tests.support.builders import job, jobs


class FullWorld(World):
    """c2 has the longer line. Each member's engine would add the forecasts, so this does."""

    def __init__(self, size="1x8", **minutes):
        self.minutes, self.forecasts_wanted = minutes, []
        super().__init__(c1=int(size[0]), c2=int(size[0]))
        self.members["c1"].run(job("one", size))
        self.members["c2"].run(job("two", size))
        self.members["c2"].submit(job("waiting"))
        self.wait(10)

    def _deliver(self, name, request):
        super()._deliver(name, request)
        response = self.steps.pop()[-1].response
        forecast = StartForecast(self.now_ms + self.minutes[name] * 60_000) if name in self.minutes else None
        self.forecasts_wanted += request.forecasts_wanted
        wanted = [o for o in response.offers if o.prospect is Prospect.WAITS and o.uid in request.forecasts_wanted]
        offers = (replace(o, forecast=forecast) if o in wanted else o for o in response.offers)
        self.steps.append(("answer", name, Heard(name, replace(response, offers=tuple(offers)))))


def test_it_goes_where_it_is_expected_to_start_soonest_though_the_line_is_longer():
    world = FullWorld(c1=600, c2=10)
    world.submit(job("w"))
    assert world.where("w") == ("c2", "PENDING")


def test_the_shorter_line_decides_if_a_member_has_no_forecast():
    world = FullWorld(c2=10)
    world.submit(job("w"))
    assert world.where("w") == ("c1", "PENDING")


def test_a_start_now_beats_any_forecast():
    world = FullWorld(c1=600, c2=0)
    world.members["c1"].finish("one")
    world.submit(job("w"))
    assert world.where("w") == ("c1", "ADMITTED")


def test_a_burst_does_not_all_go_to_the_member_that_is_a_little_sooner():
    world = FullWorld(c1=50, c2=100)
    world.submit(*(burst := jobs(9)))
    assert Counter(world.status(each.uid).cluster for each in burst) == {"c1": 5, "c2": 4}


def test_members_that_seemed_to_have_room_are_asked_again_for_forecasts():
    world = FullWorld("2x6", c1=600, c2=10)
    world.submit(job("w", "1x4"))
    assert world.where("w") == ("c2", "PENDING")
    assert world.forecasts_wanted == ["w", "w"]


def test_no_member_is_asked_for_a_forecast_while_another_has_room():
    world = FullWorld("2x6", c1=600, c2=10)
    world.members["c1"].finish("one")
    world.wait(10)
    world.submit(*jobs(3, size="1x4"), job("large", "1x4"))
    assert world.members["c1"].used("a") == 16
    assert not world.forecasts_wanted
