"""Adds a forecast to each offer that would have a hub's workload wait here, if the hub asks for one.

A hub's stream carries one request at a time, so a slow forecast is not waited for. Its offer is left out of the
response instead, and the hub asks again.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from moorage.model.federation import FederateRequest, FederateResponse, Offer, Prospect
from moorage.model.value import fingerprint, replace
from moorage.model.workload import StartForecast, WorkloadSpec
from moorage_admission.forecaster import Forecaster

_WAIT_S = 0.2
# For so long after it was asked for, an estimate serves every workload of the same shape.
_REUSE_S = 10


class _Estimate(NamedTuple):
    forecasts: asyncio.Task[dict[str, StartForecast]]
    # The workload that stands for its shape, and the length of its line then.
    uid: str
    waiting: int
    asked_at_s: float

    def for_line_of(self, waiting: int) -> StartForecast | None:
        """The wait grows with the line."""
        if not (forecast := self.forecasts.result().get(self.uid)):
            return None
        added = max(0, waiting - self.waiting)
        later_ms = (forecast.expected_at_ms - forecast.made_at_ms) * added // (self.waiting + 1)
        return replace(
            forecast, expected_at_ms=forecast.expected_at_ms + later_ms, likely_by_ms=forecast.likely_by_ms + later_ms
        )


def _shape_of(spec: WorkloadSpec) -> bytes:
    return fingerprint(replace(spec, uid="", name="", created_at_ms=0, usage_labels={}))


class OfferForecasts:
    """Lives as long as one stream does."""

    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster = forecaster
        self._by_shape: dict[bytes, _Estimate] = {}

    async def added_to(self, response: FederateResponse, request: FederateRequest) -> FederateResponse:
        wanted = set(request.forecasts_wanted)
        specs = {each.spec.uid: each.spec for each in request.questions if each.spec.uid in wanted}
        waits = (Prospect.PROMISES, Prospect.WAITS)
        asked = [(each, specs[each.uid]) for each in response.offers if each.prospect in waits and each.uid in specs]
        if not asked:
            return response
        estimates = self._estimates_for(asked)
        if not any(each.prospect in (Prospect.STARTS, Prospect.EVICTS) for each in response.offers):
            await asyncio.wait({each.forecasts for each in estimates.values()}, timeout=_WAIT_S)
        offers = []
        for offer in response.offers:
            if not (estimate := estimates.get(offer.uid)):
                offers.append(offer)
            elif estimate.forecasts.done():
                offers.append(replace(offer, forecast=estimate.for_line_of(offer.waiting)))
        return replace(response, offers=tuple(offers))

    def _estimates_for(self, asked: Sequence[tuple[Offer, WorkloadSpec]]) -> dict[str, _Estimate]:
        """By uid. It begins those that are missing."""
        now_s, shapes = time.monotonic(), {spec.uid: _shape_of(spec) for _, spec in asked}
        self._by_shape = {
            shape: each
            for shape, each in self._by_shape.items()
            if now_s < each.asked_at_s + _REUSE_S or not each.forecasts.done()
        }
        if new := {shapes[spec.uid]: (offer, spec) for offer, spec in asked if shapes[spec.uid] not in self._by_shape}:
            task = self._begin([spec for _, spec in new.values()])
            self._by_shape |= {key: _Estimate(task, each.uid, each.waiting, now_s) for key, (each, _) in new.items()}
        return {uid: self._by_shape[shape] for uid, shape in shapes.items()}

    def _begin(self, specs: Sequence[WorkloadSpec]) -> asyncio.Task[dict[str, StartForecast]]:
        return asyncio.create_task(self._forecaster.if_submitted(specs))

    def close(self) -> None:
        for each in self._by_shape.values():
            each.forecasts.cancel()
