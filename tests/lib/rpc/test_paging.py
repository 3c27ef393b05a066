import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.model.errors import MoorageError
from moorage.rpc.paging import page_size, position_in, token_for


def test_a_page_size_has_a_default_and_a_cap():
    assert [page_size(asked) for asked in (0, 1, 5_000, 2**31 - 1)] == [500, 1, 5_000, 5_000]
    with pytest.raises(MoorageError, match=r"^page_size: -1 is negative"):
        page_size(-1)


@given(st.tuples(st.text(), st.binary(), st.integers(-(2**63), 2**63 - 1)))
def test_a_token_holds_any_position(position):
    assert position_in(token_for(position), tuple[str, bytes, int]) == position


@pytest.mark.parametrize("token", ["nonsense", "日本", "=", token_for(7), token_for("name")[:-4], "of8="])
def test_a_token_that_the_call_did_not_make_is_refused(token):
    with pytest.raises(MoorageError) as refused:
        position_in(token, str)
    assert (refused.value.reason, refused.value.field) == ("INVALID_FIELD", "page_token")
