"""A golden set's numbers, with either decimal mark."""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.quality.scoring import AmbiguousNumberError, build_test, infer_decimal_mark, parse_decimal
from trilemma.records.record import QualityCheck


@pytest.mark.parametrize(
    ("cells", "separator", "mark"),
    [
        (["0,375"], ";", "comma"),
        (["1,250", "1250,5"], ";", "comma"),
        (["1.250", "0,5%"], ";", "comma"),
        (["1,250", "0.5"], ";", "point"),
        (["0,375"], "", "comma"),
        (["1,250", "3.142"], ",", "point"),
        (["3.142"], "\t", "point"),
    ],
)
def test_one_number_settles_the_mark_of_all(cells, separator, mark):
    assert infer_decimal_mark(enumerate(cells, 2), separator) == mark


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["7", "1,250"], ";"), (["7", "1.250"], ";"), (["7", "1,250"], "\t"), (["0,5", "0.5"], ",")],
)
def test_a_mark_in_doubt_names_the_line_and_the_flag(cells, separator):
    with pytest.raises(AmbiguousNumberError, match="--decimal") as raised:
        infer_decimal_mark(enumerate(cells, 2), separator)
    assert raised.value.line == 3


@pytest.mark.parametrize(
    ("expected", "tolerance", "mark", "right", "wrong"),
    [
        ("0,375", None, "comma", ["It is 0.375.", "Es sind 0,375."], ["375"]),
        ("1.250,5", None, "comma", ["1250.5", "1,250.5", "1.250,5 €", "1 250,5"], ["5", "250,5"]),
        ("10", "0,5", "comma", ["10,4"], ["11"]),
        (2.5, "2,5%", "comma", ["2,55"], ["25"]),
        ("0.375", None, "point", ["0,375"], ["375"]),
        ("375", None, "point", ["375"], ["0,375", "1,375"]),
    ],
)
def test_answers_are_scored_by_value(expected, tolerance, mark, right, wrong):
    test = build_test(QualityCheck.NUMBER, expected, tolerance=tolerance, decimal=mark)
    assert [answer for answer in right + wrong if test(answer)] == right


@given(st.decimals(-(10**9), 10**9, places=3))
def test_a_number_reads_back_in_either_style(number):
    english = f"{number:,f}"
    german = english.translate(str.maketrans(",.", ".,"))
    assert parse_decimal(english, "point") == parse_decimal(german, "comma") == Decimal(number)


def test_the_flag_settles_a_golden_set_before_anything_is_sent(serve, bench):
    Path("golden.csv").write_text("question;number\nHow much?;1,250\n")
    server = serve()
    refused = bench(server.url, "--golden golden.csv --requests 1")
    assert refused.code == 2
    assert "line 2: '1,250' can be read in two ways" in refused.err
    assert not server.calls
    assert bench(server.url, "--golden golden.csv --requests 1 --decimal comma").at("requests.ok") == 1
