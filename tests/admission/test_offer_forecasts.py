"""The forecasts in a member's offers to its hub."""

import asyncio

from moorage.model.federation import FederateRequest, FederateResponse, Offer, Prospect, Stay
from moorage.model.workload import StartForecast
from moorage_admission.offer_forecasts import OfferForecasts
from tests.support.builders import job


class SlowForecaster:
    def __init__(self):
        self.asked, self.done = [], asyncio.Event()

    async def if_submitted(self, specs):
        self.asked.append(len(specs))
        await self.done.wait()
        return {each.uid: StartForecast(1_100, 1_200, made_at_ms=1_000) for each in specs}


async def test_a_slow_forecast_holds_back_only_its_own_offers_and_then_serves_all_of_that_shape():
    async def expected(*offers):
        uids = tuple(each.uid for each in offers)
        request = FederateRequest(questions=tuple(Stay(job(uid)) for uid in uids), forecasts_wanted=uids)
        response = await forecasts.added_to(FederateResponse(offers=offers), request)
        return {each.uid: each.forecast and each.forecast.expected_at_ms for each in response.offers}

    forecaster = SlowForecaster()
    forecasts, a, b = OfferForecasts(forecaster), Offer("a", Prospect.WAITS), Offer("b", Prospect.WAITS)
    assert await expected(a, b, Offer("fits", Prospect.STARTS)) == {"fits": None}
    forecaster.done.set()
    assert await expected(a, b) == {"a": 1_100, "b": 1_100}
    assert await expected(Offer("behind-both", Prospect.WAITS, waiting=2)) == {"behind-both": 1_300}
    assert forecaster.asked == [1]


async def test_no_forecast_is_made_or_waited_for_unless_the_hub_asks():
    forecaster, response = SlowForecaster(), FederateResponse(offers=(Offer("a", Prospect.WAITS),))
    request = FederateRequest(questions=(Stay(job("a")),))
    assert await OfferForecasts(forecaster).added_to(response, request) == response
    assert not forecaster.asked
