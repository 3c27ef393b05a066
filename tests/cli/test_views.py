from moorage.model.fleet import Ranks
from moorage.model.ledger import HistoryEntry
from moorage.model.workload import Assignment, Workload, WorkloadState, WorkloadStatus
from moorage_cli import views


def test_the_table_names_only_the_nodes_that_a_workload_still_holds():
    def detail(state, **fields):
        status = WorkloadStatus(state, assignments=(Assignment(("", "a", "a", "b", "", "c")),), **fields)
        return views.WORKLOAD_COLUMNS["DETAIL"](views.workload_view(Workload(status=status)))

    assert detail(WorkloadState.RUNNING) == "a, b and 1 more"
    assert detail(WorkloadState.SUCCEEDED, finished_at_ms=1) == ""


def test_history_says_where_an_attempt_was_placed():
    entry = views.history_view(HistoryEntry(event="ADMITTED", ranks=(Ranks(("a",)), Ranks(("b",)))))
    assert views.HISTORY_COLUMNS["DETAIL"](entry) == "a, b"
