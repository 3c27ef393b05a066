"""`--watch`: prints what there is, and then each thing again whenever it changes."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from moorage.model.errors import MoorageError, Reason
from moorage.model.workload import Workload
from moorage_cli.common import views
from moorage_cli.common.output import is_for_programs, print_data
from moorage_cli.common.terminal import print_rows

if TYPE_CHECKING:
    from moorage.client import Client

_POLL_S = 2

Batches = Iterator[list[views.View]]


def workload_batches(client: "Client", matches: Callable[[Workload], bool]) -> Batches:
    # A watch waits out an outage, so a wrong address would otherwise look like an empty fleet for a minute.
    client.caller()
    batch: list[Workload] = []
    matched: set[str] = set()
    while True:
        try:
            for response in client.watch():
                for each in response.workloads:
                    if matches(each):
                        matched.add(each.spec.uid)
                        batch.append(each)
                    elif each.spec.uid in matched:
                        # It is shown once more, so that its leaving is seen.
                        matched.remove(each.spec.uid)
                        batch.append(each)
                if response.caught_up:
                    yield [views.workload_view(each) for each in sorted(batch, key=lambda each: each.status.arrival)]
                    batch = []
        except MoorageError as error:
            if error.reason != Reason.REVISION_EXPIRED:
                raise


def polled_batches(fetch: Callable[[], list[views.View]]) -> Batches:
    while True:
        yield fetch()
        time.sleep(_POLL_S)


def follow(batches: Iterable[list[views.View]], columns: views.Columns, output: str) -> None:
    """It runs until it is interrupted."""
    last: dict[str, int] = {}
    widths: list[int] = []
    for batch in batches:
        changed = []
        for view in batch:
            shown = view if is_for_programs(output) else [cell(view) for cell in columns.values()]
            key, digest = view.get("uid") or view["name"], hash(repr(shown))
            if last.get(key) != digest:
                last[key] = digest
                changed.append(shown)
        if is_for_programs(output):
            for each in changed:
                print_data(each, output, streaming=True)
        elif changed:
            widths = print_rows([*([] if widths else [list(columns)]), *map(list, changed)], widths)
