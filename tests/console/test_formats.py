"""The words that the console has for the API's values."""

from moorage.model.workload import WaitCause
from moorage_console.formats import CAUSES


def test_every_reason_for_waiting_has_a_label():
    assert set(CAUSES) == set(WaitCause) - {WaitCause.UNSPECIFIED}
