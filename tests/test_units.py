"""Parsing of times as people type them."""

import pytest

from trilemma.errors import InputError
from trilemma.units import parse_seconds


@pytest.mark.parametrize(("text", "seconds"), [("1e3ms", 1), ("1e-3s", 0.001), ("1m30s", 90), ("0", 0), ("0ms", 0)])
def test_a_time_is_read_in_seconds(text, seconds):
    assert parse_seconds(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["500", "0banana", "5banana"])
def test_a_time_needs_a_known_unit(text):
    with pytest.raises(InputError, match="a time with a unit"):
        parse_seconds(text)
