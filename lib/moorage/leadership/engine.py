"""What a replica runs while it leads: the part that admission's engine and the hub's share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Sequence

from moorage.leadership.clock import Clock
from moorage.leadership.commits import Commits
from moorage.leadership.listings import Listings
from moorage.model.access import Caller
from moorage.model.admission import ApplyRequest, ApplyResponse
from moorage.model.errors import MoorageError, Reason
from moorage.model.value import Value
from moorage.store import overload
from moorage.store.authorization import Request, Signed
from moorage.store.requests import Requests
from moorage.store.store import MOST_SKEW_MS

Loop = Coroutine[None, None, None]
_FIRST_SAMPLE_S, _LONGEST_SAMPLE_S = 4, 30
now_ms = Clock().now_ms


async def _until_the_clock_is_set_back() -> None:
    """The core's time never runs backwards. It corrects what it stored when it is loaded again."""
    latest_ms = now_ms()
    while (at_ms := now_ms()) >= latest_ms - MOST_SKEW_MS:
        latest_ms = max(latest_ms, at_ms)
        await asyncio.sleep(1)
    raise MoorageError(Reason.SUPERSEDED, "this machine's clock has been set back, so the state is loaded again.")


class BaseEngine(ABC):
    def __init__(self, requests: Requests, commits: Commits, listings: Listings) -> None:
        self.requests, self._commits, self.listings = requests, commits, listings
        # How many submitted workloads have yet to reach the core.
        self._arriving = 0
        self._timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def set_writable(self, writable: bool) -> None: ...
    @abstractmethod
    async def call(self, event: Request | Signed) -> Value: ...
    @abstractmethod
    async def dry_run(self, request: ApplyRequest, caller: Caller | None) -> ApplyResponse: ...
    @abstractmethod
    def _loops(self) -> Iterable[Loop]: ...
    @abstractmethod
    def _wake(self) -> None: ...
    @abstractmethod
    def _take_sample(self, period_ms: int) -> None: ...

    async def run(self) -> None:
        """A fault in a step ends this, as the state may be half changed. A restart resumes from the ledger."""
        try:
            async with asyncio.TaskGroup() as group:
                for loop in (
                    self._commits.run(),
                    self._sample_forever(),
                    _until_the_clock_is_set_back(),
                    *self._loops(),
                ):
                    group.create_task(loop)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._set_timer(None)

    def check_overload(self, request_id: str, workloads: Sequence[overload.SpecIdentity]) -> None:
        store, idempotency = self.requests.store, self.requests.idempotency
        if workloads and not idempotency.has(request_id):
            kept_bytes = idempotency.lasting_bytes(now_ms())
            overload.check(store, workloads, self._arriving, self._commits.backlog_size, kept_bytes)

    def _set_timer(self, at_ms: int | None) -> None:
        if self._timer:
            self._timer.cancel()
        if at_ms is not None:
            self._timer = asyncio.get_running_loop().call_later((at_ms + 1 - now_ms()) / 1000, self._wake)

    async def _sample_forever(self) -> None:
        """Early periods are short, so that a new server soon has figures."""
        period_s = _FIRST_SAMPLE_S
        while True:
            await asyncio.sleep(period_s)
            self._take_sample(period_s * 1000)
            period_s = min(period_s * 2, _LONGEST_SAMPLE_S)
