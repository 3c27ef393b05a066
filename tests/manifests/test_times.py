"""Times as people type them."""

import pytest

from moorage.manifests.parsing.times import parse_time


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2027-01-05", "2027-01-05T00:00:00"),
        ("2027-1-5 8:30", "2027-01-05T08:30:00"),
        (" 2027-01-05 08:30 utc", "2027-01-05T08:30:00+00:00"),
        ("2027-01-05t08z", "2027-01-05T08:00:00+00:00"),
        ("2027-01-05 08:30 +0100", "2027-01-05T08:30:00+01:00"),
        ("2027-01-05T08:30:15.123456789-08:00", "2027-01-05T08:30:15.123456-08:00"),
        ("20270105T083015Z", "2027-01-05T08:30:15+00:00"),
    ],
)
def test_a_time_is_read_as_it_is_meant(text, meant):
    assert parse_time(text).isoformat() == meant


@pytest.mark.parametrize("rest", [" 08.30", " 08,30", " 08:30.15", " 08-10", "+01:00", "-08:00", " 08:30 PST"])
def test_a_time_that_could_be_misread_is_refused(rest):
    with pytest.raises(ValueError):
        parse_time(f"2027-01-05{rest}")
