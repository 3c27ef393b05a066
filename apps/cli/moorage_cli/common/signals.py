"""Makes Ctrl-C, SIGTERM and a closed terminal one orderly stop, which a second signal cannot cut short."""

import signal
from collections.abc import Callable, Coroutine
from typing import Any


def _stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def _on_stop(handler: Callable[..., None]) -> None:
    for each in _stop_signals():
        signal.signal(each, handler)


def ignore_stops() -> None:
    # A handler and not SIG_IGN, which child processes would inherit.
    _on_stop(lambda *_: None)


def interrupt_on_stop() -> None:
    """For blocking code: the first signal raises KeyboardInterrupt."""

    def interrupt(*_: object) -> None:
        ignore_stops()
        raise KeyboardInterrupt

    _on_stop(interrupt)


def run_until_stopped(work: Coroutine[Any, Any, None]) -> None:
    """For asyncio code: the first signal cancels the work."""
    import asyncio

    import uvloop

    async def supervise() -> None:
        task = asyncio.create_task(work)
        for each in _stop_signals():
            task.get_loop().add_signal_handler(each, lambda: task.cancelling() or task.cancel())
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    try:
        uvloop.run(supervise())
    finally:
        ignore_stops()
