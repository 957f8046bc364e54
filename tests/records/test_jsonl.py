"""Reading the JSON Lines files of a run."""

import codecs
import json
import shutil
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.contract.test_stored_formats import SAMPLES
from tests.made_up import record
from trilemma.errors import InputError
from trilemma.records.reading import read_table
from trilemma.records.table import Table


@pytest.mark.slow
@given(
    st.lists(st.lists(st.integers(0, 10**9), max_size=4), max_size=12),
    st.sampled_from([(",", ":"), (", ", ": "), (",\t", ":")]),
)
def test_the_quick_reader_gives_the_table_that_the_records_do(tmp_path_factory, gap_lists, separators):
    records = [
        record(n, gaps_us=gaps, start_s=n * 7 % 5, cached_tokens=n % 3 or None) for n, gaps in enumerate(gap_lists)
    ]
    file = tmp_path_factory.mktemp("run") / "requests.jsonl"
    file.write_text("".join(json.dumps(msgspec.to_builtins(r), separators=separators) + "\r\n" for r in records))
    with mock.patch("trilemma.records.reading._BLOCK_BYTES", 1500):
        read = read_table(file)
    built = Table.from_records(records)
    np.testing.assert_equal((read.columns, read.gaps_us), (built.columns, built.gaps_us))


def test_a_damaged_line_in_a_later_block_is_named_by_its_number(monkeypatch):
    lines = [msgspec.json.encode(record(index)) for index in range(30)]
    lines[24] = lines[24].replace(b"measure", b"m\xe9asure")
    Path("requests.jsonl").write_bytes(b"\n".join(lines) + b"\n")
    monkeypatch.setattr("trilemma.records.reading._BLOCK_BYTES", 1500)
    with pytest.raises(InputError, match="line 25, is not a request record in UTF-8"):
        read_table(Path("requests.jsonl"))


@pytest.mark.parametrize(
    ("command", "sample"),
    [("report", "run-v1-traffic"), ("explain", "run-v1-traffic"), ("compare", "comparison-v1")],
)
def test_stored_files_that_an_editor_saved_with_a_bom_give_the_same_result(cli, command, sample):
    shutil.copytree(SAMPLES / sample, "stored")
    before = cli(f"{command} stored --json")
    for file in Path("stored").rglob("*.json*"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    after = cli(f"{command} stored --json")
    assert before.code != 2
    assert after.json == before.json


def test_damaged_records_without_line_feeds_are_not_taken_for_a_torn_line():
    lines = [msgspec.json.encode(record(index)) for index in range(3)]
    Path("requests.jsonl").write_bytes(b"\r".join(lines)[:-40])
    with pytest.raises(InputError, match="line 1, is not a request record"):
        read_table(Path("requests.jsonl"))
