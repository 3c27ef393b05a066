"""The times in events, which the core formats without `datetime`."""

from datetime import UTC, datetime

from hypothesis import example, given
from hypothesis import strategies as st

from moorage_k8s.core.reconcile.owner_events import stamp


@given(st.integers(0, 253_402_300_799_999))
@example(951_868_799_999)  # The end of 29 February 2000.
@example(4_107_542_400_000)  # 1 March 2100, which follows no leap day.
def test_a_time_is_written_as_the_standard_library_writes_it(at_ms):
    assert stamp(at_ms) == datetime.fromtimestamp(at_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
