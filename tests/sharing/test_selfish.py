"""A few seeds of the selfish team's weeks. `python -m tests.sharing.selfish` runs any number."""

import pytest

from tests.sharing.selfish import result_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1, 1_004, 2_010, 2_067])
def test_an_honest_team_gets_what_it_would_if_all_were_honest_and_no_promise_is_broken(seed):
    result = result_of(seed)
    assert result.is_fair, result
